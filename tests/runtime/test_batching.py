import numpy as np
import pytest

import torchless
from tests.programs import ROOT, assert_same, calls, load
from tests.runtime.test_traits import model
from torchless._api.batching import run_batch
from torchless._core.expressions import Call, Size
from torchless._core.manifest import CompiledMethod, Graph, Traits
from torchless._core.signature import Signature, Spec
from torchless._engine.inputs import check_inputs
from torchless._engine.session import Session


@pytest.fixture
def runs(monkeypatch):
    """The number of rows of each run of a session."""
    rows, run = [], Session.run

    def counted(self, outputs, feed, options=None):
        rows.append(len(next(iter(feed.values()))))
        return run(self, outputs, feed, options)

    monkeypatch.setattr(Session, "run", counted)
    return rows


@pytest.mark.parametrize("name", ["mlp-pt2", "mlp-pte", "mlp-xnnpack", "mlp-onnx"])
def test_joined_calls_get_pytorchs_answers(name, runs):
    module, (_, (x,), (y,)) = load(name), max(calls(name), key=lambda call: len(call[1][0]))
    assert module.method_meta()["batchable"]
    runs.clear()
    outcomes = module.run_batch("forward", [[x[row : row + 1]] for row in range(len(x))], max_rows=64)
    assert runs == [len(x)]
    for row, outputs in enumerate(outcomes):
        assert_same(outputs, [y[row : row + 1]])


def test_a_bad_call_fails_alone_with_its_own_error(runs):
    module, (_, (x,), (y,)) = load("mlp-pt2"), calls("mlp-pt2")[0]
    bad = [[x.astype(np.float64)], [x[:, 1:]], [], [x, x], [x.tolist()], [np.ones((9999, x.shape[1]), np.float32)]]
    runs.clear()
    first, *errors, last = module.run_batch("forward", [[x[:1]], *bad, [x[:1]]], max_rows=10**6)
    assert runs == [2]
    assert_same([*first, *last], [y[:1], y[:1]])
    for call, error in zip(bad, errors, strict=True):
        with pytest.raises(type(error)) as alone:
            module.forward(*call)
        assert str(alone.value) == str(error)


def test_a_pte_that_flattens_is_joined_only_at_the_size_it_was_traced_with(runs):
    module = torchless.load(ROOT / "service/torchless_service/demo/digits.pte")
    whole, half = np.ones((1, 8, 8), np.float32), np.ones((1, 4, 8), np.float32)
    alone = module.forward(whole)
    runs.clear()
    first, *halves, last = module.run_batch("forward", [[whole], [half], [half], [whole]], max_rows=8)
    assert runs == [2, 1, 1]
    assert_same([*first, *last], alone * 2)
    assert [type(outcome) for outcome in halves] == [torchless.InvalidArgumentError] * 2


def test_calls_of_a_stateful_method_run_in_order():
    module, script = load("counter-pt2"), calls("counter-pt2")
    assert not module.method_meta()["batchable"]
    assert module.method_meta()["why_not_batchable"] == "it has state"
    outcomes = module.run_batch("forward", [inputs for _, inputs, _ in script], max_rows=64)
    for outputs, (_, _, expected) in zip(outcomes, script, strict=True):
        assert_same(outputs, expected)


def test_a_method_that_mixes_rows_is_never_joined(tmp_path):
    (tmp_path / "centred.onnx").write_bytes(model("m = ReduceMean(x, first) y = Sub(x, m)").SerializeToString())
    rows = [[np.full((1, 2, 2), value, np.float32)] for value in (1, 5)]
    for outputs in torchless.load(tmp_path / "centred.onnx").run_batch("forward", rows, max_rows=64):
        assert_same(outputs, [np.zeros((1, 2, 2), np.float32)])


def batched(calls, max_rows=64, most=None, guards=()):
    """Runs `x * k`, which fails on a negative element. Returns the outcomes, and the shape of each run."""
    inputs = Spec("x", "Tensor", "float64", (-1, -1), (most, None)), Spec("k", "Double")
    signature, shapes = Signature("forward", inputs, (), {}, 0, guards), []

    def run(call):
        check_inputs(signature, call)
        shapes.append(call[0].shape)
        if (call[0] < 0).any():
            raise torchless.InvalidArgumentError("negative")
        return [call[0] * call[1], None]

    method = CompiledMethod(signature, Graph(None, (), ()), traits=Traits(batchable=True))
    outcomes = run_batch(method, run, calls, max_rows)
    for (x, k), outcome in zip(calls, outcomes, strict=True):
        assert isinstance(outcome, torchless.Error) or repr(outcome) == repr([x * k, None])
    return [isinstance(outcome, list) for outcome in outcomes], shapes


def rows_of(*counts, width=3, k=2.0):
    return [[np.arange(count * width).reshape(count, width) + float(index), k] for index, count in enumerate(counts)]


def test_only_calls_with_equal_shapes_and_scalars_are_joined():
    mixed = [*rows_of(1), *rows_of(1, 3, width=4), *rows_of(1, k=0.0), *rows_of(1, k=-0.0), *rows_of(2, 0)]
    assert batched(mixed) == ([True] * 7, [(3, 3), (4, 4), (1, 3), (1, 3), (0, 3)])


def test_a_batch_keeps_to_the_limit_and_to_the_exports_bound():
    assert batched(rows_of(2, 2, 1, 9, 1), max_rows=4)[1] == [(4, 3), (1, 3), (9, 3), (1, 3)]
    assert batched(rows_of(2, 2, 1, 3), most=5)[1] == [(5, 3), (3, 3)]


def test_guards_hold_for_each_call_and_for_the_batch():
    even = Call("==", (Call("%", (Size(0, 0), 2)), 0))
    assert batched(rows_of(1, 2, 1, 2), guards=(even,)) == ([False, True, False, True], [(4, 3)])
    small = Call("<=", (Call("*", (Size(0, 0), Size(0, 1))), 12))
    assert batched(rows_of(*[1] * 8), guards=(small,)) == ([True] * 8, [(4, 3), (4, 3)])


def test_a_call_whose_data_is_bad_fails_alone():
    assert batched([*rows_of(1), [-np.ones((1, 3)), 2.0], *rows_of(2)])[0] == [True, False, True]
