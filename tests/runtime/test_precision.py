import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import helper, numpy_helper

import torchless
from tests.programs import FIXTURES, calls, load, program
from torchless._compiler.tuning.sensitivity import sensitive_layers
from torchless._engine import target
from torchless._engine.session import Session

pytestmark = pytest.mark.usefixtures("empty_cache")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def cosine(got, want):
    return np.vdot(got, want) / np.linalg.norm(got) / np.linalg.norm(want)


def chain(path, weights, opset=21, last="Identity", result=onnx.TensorProto.FLOAT, **attributes):
    """An .onnx file that multiplies `x` by each weight in turn."""
    names = ["x", *(f"h{index}" for index in range(len(weights)))]
    nodes = [helper.make_node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(len(weights))]
    graph = helper.make_graph(
        [*nodes, helper.make_node(last, names[-1:], ["y"], **attributes)],
        "chain",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", "rows", len(weights[0])])],
        [helper.make_tensor_value_info("y", result, ["batch", "rows", "width"])],
        [numpy_helper.from_array(weight, f"w{index}") for index, weight in enumerate(weights)],
    )
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), path)
    return path


def fragile():
    """A layer whose first input is tiny and whose weights for it are huge, so that 8 bits lose all the rest."""
    before, weight = noise(64, 64, seed=1), noise(64, 64, seed=2)
    before[:, 0] *= 1e-4
    weight[0] *= 1e4
    return [before, weight]


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("mlp-pt2", "bundled"), ("mlp-pte", "made up"), ("mlp-xnnpack", "made up"), ("mlp-onnx", "made up")],
)
def test_int8_is_close_to_pytorch_and_says_how_close(name, inputs):
    module = load(name, precision="int8")
    report = module.method_meta()["precision"]
    assert (report["name"], report["inputs"], report["float_layers"]) == ("int8", inputs, [])
    assert report["num_layers"] > 0
    assert 0.999 < report["cosine_similarity"] < 1
    for method, given, (want,) in calls(name):
        assert cosine(module.run(method, *given)[0], want) > 0.999
    assert "precision" not in load(name).method_meta()


def test_the_report_is_of_the_supplied_samples():
    _, given, (want,) = calls("mlp-pt2")[0]
    module = load("mlp-pt2", precision="int8", samples={"forward": [torchless.Bundle(given)]})
    report, (got,) = module.method_meta()["precision"], module.forward(*given)
    assert (report["inputs"], report["num_samples"]) == ("supplied", 1)
    assert report["largest_error"] == pytest.approx(np.abs(got - want).max(), abs=1e-6)
    assert report["cosine_similarity"] == pytest.approx(cosine(got, want), abs=1e-6)


def test_samples_are_found_beside_the_program(tmp_path):
    path, folder = shutil.copy(program("mlp-pt2"), tmp_path), tmp_path / "model.samples"
    folder.mkdir()
    for count, name in enumerate(("forward.safetensors", "forward.night.safetensors"), 1):
        safetensors.numpy.save_file({"x": noise(count, 3)}, folder / name)
        assert torchless.load(path, precision="int8").method_meta()["precision"]["num_samples"] == count
    assert torchless.companions(path) == sorted(folder.iterdir())
    for content, message in (({"y": noise(1, 3)}, "lacks the inputs"), ({"x": noise(1, 4)}, "does not fit")):
        safetensors.numpy.save_file(content, folder / "forward.safetensors")
        with pytest.raises(torchless.InvalidArgumentError, match=message):
            torchless.load(path, precision="int8")


def test_a_higher_threshold_is_not_answered_from_the_cache():
    load("mlp-pt2", precision="int8")
    with pytest.raises(torchless.LoadError, match=r"cosine similarity of 0\.99.* under the least allowed, 1"):
        load("mlp-pt2", precision="int8", min_similarity=1)


def test_a_sensitive_layer_stays_in_float(tmp_path):
    weights = [noise(64, 64, seed=3), *fragile(), noise(64, 64, seed=4)]
    module, x = torchless.load(chain(tmp_path / "m.onnx", weights), precision="int8"), noise(2, 5, 64, seed=9)
    assert module.method_meta()["precision"]["float_layers"] == [{"index": 2, "shape": [64, 64]}]
    assert cosine(module.forward(x)[0], x @ np.linalg.multi_dot(weights)) > 0.99


def test_it_is_refused_rather_than_left_mostly_in_float(tmp_path):
    before, weight = fragile()
    with pytest.raises(torchless.LoadError, match=r"on made up inputs.*m\.samples/forward\.safetensors"):
        torchless.load(chain(tmp_path / "m.onnx", [before, np.tile(weight, 4)]), precision="int8")


def test_the_search_takes_a_bounded_number_of_runs():
    runs = []

    def error_of(in_int8, _):
        runs.append(in_int8)
        return float(in_int8[700])

    kept = sensitive_layers([1] * 1000, error_of, 0.1, max_share=0.5)
    assert 700 in kept
    assert len(kept) <= 21
    assert len(runs) <= 54


def test_one_large_harmful_layer_is_not_crowded_out_by_small_ones():
    harms = np.array([0.01] * 10 + [0.04])
    assert sensitive_layers([1] * 10 + [9], lambda in_int8, _: float(np.sqrt(harms**2 @ in_int8)), 0.033, 0.5) == [10]


@pytest.mark.parametrize("opset", [11, 13, 18, 21, 23])
def test_no_row_changes_another(opset, tmp_path):
    weight, x = noise(65, 40), noise(2, 4, 65, seed=1)
    module = torchless.load(chain(tmp_path / "m.onnx", [weight], opset), precision="int8")
    x[1, 0] *= 1e6
    x[1, 1, 3], x[1, 2], x[1, 3, 5] = np.nan, 0, np.inf
    (got,) = module.forward(x)
    np.testing.assert_array_equal(got[:1], module.forward(x[:1])[0])
    assert min(cosine(got[0], x[0] @ weight), cosine(got[1, 0], x[1, 0] @ weight)) > 0.999
    assert not np.isfinite(got[1, [1, 3]]).any()
    assert not got[1, 2].any()
    assert module.forward(x[:0])[0].shape == (0, 4, 40)


@pytest.mark.parametrize("rows", [1, 7])
def test_the_largest_products_do_not_saturate(rows, tmp_path):
    # Columns whose large weights lie side by side, two apart and so on: only neighbours may share 16 bits.
    masks = [np.arange(515) // run % 2 == phase for run in (1, 2, 4, 1000) for phase in (0, 1)]
    masks += [np.arange(515) % 4 % 3 == 0, np.arange(515) % 4 % 3 != 0]
    weight = np.concatenate([masks, -np.array(masks, np.float32)]).T.astype(np.float32)
    x = np.ones((1, rows, 515), np.float32)
    (got,) = torchless.load(chain(tmp_path / "m.onnx", [weight]), precision="int8").forward(x)
    np.testing.assert_allclose(got, x @ weight, rtol=0.01)


def test_integer_outputs_are_held_to_the_threshold_when_they_are_all_there_is(tmp_path):
    before, weight = fragile()
    path = chain(tmp_path / "m.onnx", [before, np.tile(weight, 4)], 21, "ArgMax", onnx.TensorProto.INT64, axis=2)
    with pytest.raises(torchless.LoadError, match="share of equal outputs"):
        torchless.load(path, precision="int8")


@pytest.mark.parametrize(
    "other", [("Identity", onnx.TensorProto.FLOAT, {}), ("Cast", onnx.TensorProto.INT64, {"to": 7})]
)
def test_an_output_that_int8_does_not_reach_excuses_no_other(other, tmp_path):
    before, weight = fragile()
    path = chain(tmp_path / "m.onnx", [before, np.tile(weight, 4)], 21, "ArgMax", onnx.TensorProto.INT64, axis=2)
    model, (operator, dtype, attributes) = onnx.load(path), other
    model.graph.node.append(helper.make_node(operator, ["x"], ["same"], **attributes))
    model.graph.output.append(helper.make_tensor_value_info("same", dtype, ["batch", "rows", 64]))
    onnx.save(model, path)
    with pytest.raises(torchless.LoadError, match="share of equal outputs"):
        torchless.load(path, precision="int8", min_similarity=0.95)


def scorer(path, offset):
    """One score for each row. It is `offset` plus a small difference of two large, nearly equal products."""
    hidden = noise(64, 32, seed=1)
    weights = [
        np.hstack([hidden, hidden + noise(64, 32, seed=2) / 100]),
        np.repeat([[1], [-1]], 32, axis=0).astype("f"),
    ]
    model = onnx.load(chain(path, weights))
    model.graph.node[-1].CopyFrom(helper.make_node("Add", ["h1", "offset"], ["y"]))
    model.graph.initializer.append(numpy_helper.from_array(np.array(offset, "f"), "offset"))
    onnx.save(model, path)
    return path


def one_row_samples(count):
    return {"forward": [torchless.Bundle([noise(1, 1, 64, seed=10 + seed)]) for seed in range(count)]}


@pytest.mark.parametrize("offset", [0, 100, [100, -70], np.arange(100, 116)])
@pytest.mark.parametrize("samples", [None, one_row_samples(16)], ids=["made-up", "supplied"])
def test_no_offset_flatters_a_score(offset, samples, tmp_path):
    with pytest.raises(torchless.LoadError, match=r"cosine similarity of (-|0 |0\.[0-8])"):
        torchless.load(scorer(tmp_path / "m.onnx", offset), precision="int8", samples=samples)


def test_the_report_says_how_often_a_decision_stays_the_same(tmp_path):
    path, samples = scorer(tmp_path / "m.onnx", 0), one_row_samples(64)
    exact = torchless.load(path)
    rounded = torchless.load(path, precision="int8", samples=samples, min_similarity=0)
    scores = np.array([[m.forward(*b.inputs)[0].item() for b in samples["forward"]] for m in (rounded, exact)])
    report = rounded.method_meta()["precision"]
    assert report["same_top_choice"] == np.mean((scores[0] > 0) == (scores[1] > 0)) < 0.95
    assert report["centered_similarity"] == pytest.approx(cosine(*(scores - scores[1].mean())), abs=1e-5)


def test_the_report_says_how_often_the_top_class_stays_the_same(tmp_path):
    weight, x = noise(64, 200), noise(4, 100, 64, seed=1)
    samples = {"forward": [torchless.Bundle([x])]}
    module = torchless.load(chain(tmp_path / "m.onnx", [weight]), precision="int8", samples=samples)
    share = np.mean(module.forward(x)[0].argmax(-1) == (x @ weight).argmax(-1))
    assert 0.9 < module.method_meta()["precision"]["same_top_choice"] == share < 1


def test_one_number_is_too_few_to_judge_by(tmp_path):
    with pytest.raises(torchless.LoadError, match="one number, too few"):
        torchless.load(scorer(tmp_path / "m.onnx", 100), precision="int8", samples=one_row_samples(1))


def test_a_method_that_no_made_up_input_suits_asks_for_samples(tmp_path):
    path = chain(tmp_path / "m.onnx", [np.zeros((64, 64), np.float32), noise(64, 64)])
    model = onnx.load(path)
    model.graph.node[-1].CopyFrom(helper.make_node("Div", ["h1", "h1"], ["y"]))
    onnx.save(model, path)
    with pytest.raises(torchless.LoadError, match="takes no made-up inputs"):
        torchless.load(path, precision="int8")


def test_a_method_with_no_layer_is_left_as_it_is():
    module = load("counter-pt2", precision="int8")
    assert module.method_meta()["precision"]["num_layers"] == 0
    for method, given, want in calls("counter-pt2"):
        np.testing.assert_allclose(module.run(method, *given)[0], want[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (program("mlp-pt2"), {"precision": "int2"}, "float32, int8, int4 or bf16"),
        (program("mlp-pt2"), {"precision": "int8", "min_similarity": float("nan")}, "from 0 to 1"),
        (program("mlp-pt2"), {"precision": "int8", "samples": {"froward": []}}, "the methods are"),
        (program("mlp-pt2"), {"precision": "bf16"}, "cpu has no bf16; choose openvino"),
        (min(FIXTURES.glob("mobile/**/*.ptl")), {"precision": "int8"}, "compiled as it runs"),
    ],
)
def test_what_cannot_be_had_is_refused(path, options, message):
    with pytest.raises(torchless.Error, match=message):
        torchless.load(path, **options)


class TestBf16:
    """The CPU provider stands in for one that claims to have bf16."""

    @pytest.fixture(autouse=True)
    def _claimed(self, monkeypatch):
        monkeypatch.setattr(target, "require_bf16", lambda *_: None)

    def test_a_provider_that_ignores_it_is_refused(self):
        with pytest.raises(torchless.LoadError, match="its answers are those of float32"):
            load("mlp-pt2", precision="bf16")

    def test_one_that_uses_it_is_measured(self, monkeypatch):
        start, run = Session.__init__, Session.run

        def started(self, model, target, *rest, **named):
            start(self, model, target, *rest, **named)
            self.dtype = ml_dtypes.bfloat16 if target.bf16 else np.float32

        def rounded(self, *arguments):
            return [x.astype(self.dtype).astype("f") if x.dtype == "f" else x for x in run(self, *arguments)]

        monkeypatch.setattr(Session, "__init__", started)
        monkeypatch.setattr(Session, "run", rounded)
        report = load("mlp-pt2", precision="bf16").method_meta()["precision"]
        assert report["name"] == "bf16"
        assert 0 < report["largest_error"] < 0.01
        with pytest.raises(torchless.LoadError, match="under the least allowed"):
            load("mlp-pt2", precision="bf16", min_similarity=1)
