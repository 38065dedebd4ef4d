import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import torchless
from tests.programs import FIXTURES, RUNNABLE, assert_same, calls, load


@pytest.mark.parametrize("name", RUNNABLE)
def test_gives_pytorchs_answers(name):
    module = load(name)
    for method, inputs, outputs in calls(name):
        assert module.num_outputs(method) == len(outputs)
        assert_same(module.run(method, *inputs), outputs)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("releases/*.pt2")), ids=lambda path: path.stem)
def test_reads_what_other_releases_of_torch_saved(path):
    stored = json.loads(path.with_suffix(".json").read_text())
    inputs = [np.array(value, np.float32) if isinstance(value, list) else value for value in stored["inputs"]]
    outputs = [np.array(value, np.float32) for value in stored["outputs"]]
    assert_same(torchless.load(path).forward(*inputs), outputs)


@pytest.mark.parametrize("name", sorted(set(RUNNABLE) - {"bundled-bpte"}))
def test_example_inputs_are_accepted(name):
    module = load(name)
    for method in module.method_names:
        assert len(module.run(method, *module.example_inputs(method))) == module.num_outputs(method)


def test_example_inputs_have_the_sample_size_or_else_the_bound():
    shapes = [load(name).example_inputs()[0].shape for name in ("mlp-pt2", "mlp-pte", "mlp-onnx")]
    assert shapes == [(2, 3), (8, 3), (1, 3)]
    assert load("sizes-pt2").example_inputs()[1] == 4


def test_memory_order_of_an_input_does_not_matter_and_it_is_not_written():
    _, (x,), outputs = calls("mlp-pt2")[2]
    strided = np.asfortranarray(x)
    strided.flags.writeable = False
    assert_same(load("mlp-pt2").forward(strided), outputs)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("mlp-pt2", [ones(2, 3, dtype=np.int64)], "input 0 (x): expected float32[-1, 3], got int64[2, 3]"),
        ("mlp-pt2", [ones(2, 4)], "got float32[2, 4]: dimension 1 must be 3"),
        ("mlp-pt2", [ones(9, 3)], "dimension 0 must be at most 8"),
        ("mlp-pt2", [ones(3)], "got float32[3]"),
        ("mlp-pt2", [[1.0, 2.0, 3.0]], "got a list"),
        ("mlp-pt2", [], "forward takes 1 input (x: float32[-1, 3]), got 0"),
        ("mlp-pte", [ones(2, 4)], "dimension 1 must be at most 3"),
        ("mlp-pte", [ones(2, 2)], "cannot run on these inputs"),
        ("mlp-xnnpack", [ones(3, 2)], "cannot run on these inputs"),
        ("mlp-xnnpack", [ones(3, 1)], "cannot run on these inputs"),
        ("pair-pt2", [ones(6, dtype=int), ones(8, dtype=int)], "input 1 (right): dimension 0 is 8"),
        ("pair-pt2", [ones(7, dtype=int)] * 2, "input 0 (left): dimension 0 is 7"),
        ("pair-pt2", [ones(4, dtype=int)] * 2, "input 0 (left): dimension 0 is 4"),
        ("pair-pt2", [ones(6, dtype=int), 0 * ones(6, dtype=int)], "division by zero"),
        ("scalars-pt2", [ones(2), 4, 0.75, True, None, "flip"], "(count): expected Int 3, got Int 4 (it was fixed"),
        ("scalars-pt2", [ones(2), 3, 0.75, 1, None, "flip"], "expected Bool True, got Int 1"),
        ("scalars-pt2", [ones(2), 3, 0.75001, True, None, "flip"], "expected Double 0.75"),
        ("scalars-pte", [ones(2), 3, 0.76, True, None, "flip"], "expected Double 0.75"),
        ("sizes-pt2", [ones(2), 2**63], "input 1 (n): expected Int"),
        ("transformer-pt2", [-ones(2, 2, dtype=int)], "aten.embedding: an index is out of range for size 20"),
        ("transformer-xnnpack", [20 * ones(2, 2, dtype=int)], "an index is out of range"),
    ],
)
def test_bad_inputs_are_refused_by_name(name, inputs, message):
    with pytest.raises(torchless.InvalidArgumentError) as caught:
        load(name).forward(*inputs)
    assert message in str(caught.value)


def test_lowest_integer_divided_by_minus_one_does_not_kill_the_process():
    lowest = np.full(6, np.iinfo(np.int64).min)
    _, quotient = load("pair-pt2").forward(lowest, np.full(6, -1))
    np.testing.assert_array_equal(quotient, lowest)


def test_metadata_of_a_pt2():
    meta = load("mlp-pt2").method_meta()
    assert meta["inputs"] == [
        {
            "name": "x",
            "tag": "Tensor",
            "dtype": "float32",
            "shape": [-1, 3],
            "max_shape": [8, 3],
            "dim_order": [0, 1],
            "nbytes": 96,
            "is_memory_planned": None,
        }
    ]
    assert meta["operators"] == {"aten::linear": 3, "aten::relu": 1, "aten::tanh": 1}
    assert (meta["providers"], meta["stateful"], meta["backends"]) == (["CPUExecutionProvider"], False, [])
    assert meta["memory_planned_buffer_sizes"] is None
    assert [spec["name"] for spec in load("pair-pt2").method_meta()["outputs"]] == ["sum", "quotient"]
    assert load("scalars-pt2").method_meta()["inputs"][1] == {"name": "count", "tag": "Int", "value": 3}
    assert load("sizes-pt2").method_meta()["inputs"][1] == {"name": "n", "tag": "Int"}


@pytest.mark.parametrize("name", ["counter-pt2", "counter-pte"])
class TestState:
    def test_a_failed_call_leaves_it_as_it_was(self, name):
        module = load(name)
        for _, (x, row), outputs in calls(name):
            with pytest.raises(torchless.InvalidArgumentError, match="out of range"):
                module.forward(x, np.array([4]))
            assert_same(module.forward(x, row), outputs)

    def test_reset_clone_and_a_second_load_all_start_afresh(self, name):
        module, (_, inputs, outputs) = load(name), calls(name)[0]
        module.forward(*inputs)
        assert_same(module.clone().forward(*inputs), outputs)
        assert_same(load(name).forward(*inputs), outputs)
        module.reset()
        assert_same(module.forward(*inputs), outputs)

    def test_an_attribute_is_a_copy_of_it_as_it_stands(self, name):
        module = load(name)
        module.forward(np.float32([1, 2]), np.array([0]))
        module.get_attribute("total")[:] = 0
        assert_same([module.get_attribute("total")], [np.float32([11, 12])])
        with pytest.raises(torchless.NotFoundError, match="total"):
            module.get_attribute("sum")

    def test_concurrent_calls_lose_no_update(self, name):
        module = load(name)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: module.forward(ones(2), np.array([0])), range(200)))
        assert module.get_attribute("total").tolist() == [210, 210]


def test_an_unknown_method_names_the_ones_there_are():
    with pytest.raises(torchless.NotFoundError, match="predict"):
        load("methods-pte").forward(ones(2, 3))


def test_closing_one_module_leaves_its_clone_working():
    with load("mlp-pt2") as module:
        clone = module.clone()
    with pytest.raises(torchless.InvalidStateError):
        module.forward(ones(2, 3))
    _, inputs, outputs = calls("mlp-pt2")[0]
    assert_same(clone.forward(*inputs), outputs)


@pytest.mark.parametrize("name", ["counter-pt2", "counter-pte", "decoder-pte", "mlp-pt2"])
def test_a_call_whose_check_raises_changes_nothing(name):
    module = load(name)

    def refuse(outputs):
        raise KeyError(outputs)

    for method, inputs, expected in calls(name):
        with pytest.raises(KeyError) as refused:
            module.run(method, *inputs, check=refuse)
        assert_same(refused.value.args[0], expected)
        assert_same(module.run(method, *inputs, check=len), expected)
