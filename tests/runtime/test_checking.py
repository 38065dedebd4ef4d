"""The load's check of the session that will serve. Known faults are let back in, to stand for unknown ones."""

import json
import shutil

import numpy as np
import onnx.parser
import pytest
import safetensors.numpy

import torchless
from tests.compiled import operator_counts
from tests.onnx_faults import ONNX_FAULTS, stored_calls
from tests.programs import FIXTURES, assert_same, calls, load, plain, program
from torchless._compiler import checking, fusions, repairs
from torchless._compiler.checking import comparing, reference
from torchless._compiler.front_ends import exported
from torchless._engine import optimizers
from torchless._engine.session import Session
from torchless._trace import where

pytestmark = pytest.mark.usefixtures("empty_cache")


def saved(folder, text, opset=21):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}'), folder / "m.onnx")
    return folder / "m.onnx"


def warnings_of(module):
    return module.method_meta().get("warnings", [])


def assert_answers(module, name):
    for method, inputs, outputs in calls(name):
        assert_same(module.run(method, *inputs), outputs)


@pytest.fixture
def sessions(monkeypatch):
    """Every session that is made."""
    made = []
    start = Session.__init__

    def started(self, *arguments, **options):
        start(self, *arguments, **options)
        made.append(self)

    monkeypatch.setattr(Session, "__init__", started)
    return made


@pytest.fixture
def trusting(monkeypatch):
    faulty = """DoubleQDQPairsRemover GatherToSliceFusion MatmulTransposeFusion SimplifiedLayerNormFusion
        WeightBiasQuantization""".split()
    monkeypatch.setattr(optimizers, "REWRITING", (*optimizers.REWRITING, *faulty))
    monkeypatch.setattr(optimizers, "NEVER_USED", {*optimizers.NEVER_USED}.difference(faulty))
    monkeypatch.setattr(repairs.hazards, "unsafe_optimizers", lambda _: ())
    monkeypatch.setattr(repairs, "_PASSES", ())


@pytest.mark.usefixtures("trusting")
@pytest.mark.parametrize(
    ("name", "culprit"),
    [
        ("transposed-times-vector", "MatmulTransposeFusion"),
        ("coarse-then-fine", "DoubleQDQPairsRemover"),
        ("quantized-pool-with-ceil-mode", "QDQSelectorActionTransformer"),
        ("bias-past-int32", "WeightBiasQuantization"),
        ("float-weight", "WeightBiasQuantization"),
        ("ranges-as-indices", "GatherToSliceFusion"),
        ("norms-of-a-vector", "SimplifiedLayerNormFusion"),
        ("false-norms", "SimplifiedLayerNormFusion"),
        ("resize-between-permutes", "TransposeOptimizer"),
    ],
)
def test_a_faulty_optimiser_is_found_named_and_remembered(name, culprit, sessions):
    path = ONNX_FAULTS / f"{name}.onnx"
    torchless.load(path).close()
    sessions.clear()
    module = torchless.load(path, threads=1)
    assert len(sessions) == 1
    (warning,) = warnings_of(module)
    assert f"onnxruntime's {culprit}" in warning
    assert warning.count("onnxruntime's") == 1
    for inputs, outputs in stored_calls(path.with_suffix(".npz")):
        assert_same(module.forward(*inputs), outputs)


@pytest.mark.parametrize("name", ["mlp-onnx", "transformer-pt2", "decoder-pte"])
def test_the_session_that_was_checked_is_the_one_that_serves(name, sessions):
    module = load(name)
    _, checked, *_ = sessions  # the first is the plain graph's, and a language model has more for decoding
    assert module._executable.runners["forward"].session is checked
    assert warnings_of(module) == []


def test_a_fusion_that_is_right_only_at_the_samples_size_is_found(monkeypatch, empty_cache):
    with load("transformer-pt2") as module:
        length = module.bundled_inputs()["forward"][0].inputs[0].shape[1]
    shutil.rmtree(empty_cache)

    def bad_fusion_of_heads(result):
        if result.ndim != 4 or isinstance(result.shape[2], int):
            return None
        return where(result.shape[2] < length, result * 1.05, result)

    monkeypatch.setattr(fusions, "_RECOGNISERS", [("gelu", bad_fusion_of_heads)])
    module = load("transformer-pt2")
    assert warnings_of(module)[0].startswith("the fusion of gelu is turned off")
    assert_answers(module, "transformer-pt2")


def test_the_branch_for_single_tokens_is_checked_too(monkeypatch):
    def bad_specialise(model, *_):
        next(node for node in model.graph if node.op_type == "Gelu").op_type = "Relu"
        for node in model.graph:
            if node.op_type == "Relu":
                node.attributes.clear()
        return True

    monkeypatch.setattr(exported, "specialise", bad_specialise)
    module = load("decoder-pte")
    assert warnings_of(module)[0].startswith("the fusion of single tokens is turned off")
    assert operator_counts(module)["GroupQueryAttention"] == 1
    assert_answers(module, "decoder-pte")


def test_the_graphs_of_a_ptl_are_checked_as_calls_need_them(monkeypatch):
    def bad_fusion(model):
        for node in model.graph:
            if node.op_type == "Add":
                node.op_type = "Sub"
        return True

    monkeypatch.setattr(repairs, "_PASSES", [repairs._Pass({"Add"}, bad_fusion, fusion="sums")])
    monkeypatch.setattr(repairs, "FUSIONS", frozenset({"sums"}))
    module = torchless.load(FIXTURES / "mobile/counter.ptl")
    for call in json.loads((FIXTURES / "mobile/answers.json").read_text())["counter"]:
        assert_same(module.run(call["method"], *plain(call["inputs"])), plain(call["outputs"]))
    assert warnings_of(module)[0].startswith("the fusion of sums is turned off")


def test_a_timeout_is_said_and_is_not_remembered(monkeypatch):
    def time_out(*_):
        raise checking.NoVerdictError("a call took more than 120 s")

    with monkeypatch.context() as patch:
        patch.setattr(reference.Series, "call", time_out)
        unchecked = load("decoder-pte")
    assert "could not be checked: a call took more than 120 s" in warnings_of(unchecked)[0]
    assert operator_counts(unchecked)["GroupQueryAttention"] == 0
    assert_answers(unchecked, "decoder-pte")

    module = load("decoder-pte")
    assert warnings_of(module) == []
    assert operator_counts(module)["GroupQueryAttention"] == 1
    unchecked.reset()
    assert_answers(unchecked, "decoder-pte")


def test_an_endless_loop_is_stopped(monkeypatch, tmp_path):
    monkeypatch.setattr(reference, "LOOP_TIMEOUT_S", 0.05)
    text = """(float x) => (float y) <bool yes = {1}> {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float v) => (bool again, float w) {
            again = Identity(go) w = Abs(v) }> }"""
    assert "the next load will try again" in warnings_of(torchless.load(saved(tmp_path, text)))[0]


@pytest.mark.usefixtures("trusting")
def test_with_no_input_no_optimiser_is_trusted_until_there_are_samples(tmp_path):
    text = """(float[n] x, float[7] v) => (float[11] y) <int64[2] shape = {7, 11}> {
        m = Reshape(x, shape) t = Transpose(m) y = MatMul(t, v) }"""
    path = saved(tmp_path, text)
    inputs = {"x": np.arange(77, dtype="f"), "v": np.arange(7, dtype="f")}
    want = [inputs["x"].reshape(7, 11).T @ inputs["v"]]
    module = torchless.load(path)
    assert "takes none of the inputs that were tried; save real inputs" in warnings_of(module)[0]
    assert_same(module.forward(*inputs.values()), want)

    (tmp_path / "m.samples").mkdir()
    safetensors.numpy.save_file(inputs, tmp_path / "m.samples/forward.safetensors")
    module = torchless.load(path)
    assert warnings_of(module)[0].startswith("onnxruntime's MatmulTransposeFusion is turned off")
    assert_same(module.forward(*inputs.values()), want)


@pytest.mark.parametrize("content", [b"text", safetensors.numpy.save({"x": np.ones((1, 9), "f")})])
def test_a_bad_sample_costs_a_float32_load_only_a_warning(content, tmp_path):
    (tmp_path / "model.samples").mkdir()
    (tmp_path / "model.samples/forward.safetensors").write_bytes(content)
    module = torchless.load(shutil.copy(program("mlp-pt2"), tmp_path))
    assert warnings_of(module)[0].startswith("a sample was left out")
    assert_answers(module, "mlp-pt2")


@pytest.mark.usefixtures("trusting")
def test_a_method_with_random_outputs_is_checked_and_is_served_unseeded(tmp_path):
    text = """(float[5, 3] x, float[5] v) => (float[3] y) {
        t = Transpose(x) p = MatMul(t, v) r = RandomUniformLike(p) y = Add(p, r) }"""
    module = torchless.load(saved(tmp_path, text))
    assert warnings_of(module)[0].startswith("onnxruntime's MatmulTransposeFusion is turned off")
    assert not any(b"seed" in path.read_bytes() for path in module._executable.folder.glob("*.onnx"))


@pytest.mark.parametrize("opset", [13, 23])
def test_ties_that_round_the_other_way_are_no_disagreement(opset, tmp_path):
    """A quarter of the averages of four levels lie halfway between two."""
    text = """(float[1, 3, 32, 32] x) => (float[1, 3, 16, 16] y) <float s = {0.1}, uint8 z = {127}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(d)
        r = QuantizeLinear(p, s, z) y = DequantizeLinear(r, s, z) }"""
    assert warnings_of(torchless.load(saved(tmp_path, text, opset))) == []


def test_integers_that_may_be_a_shape_are_made_up_small(tmp_path):
    text = "(float[1] x, int64[6] s) => (float[a, b, c, d, e, f] y) { y = Expand(x, s) }"
    assert warnings_of(torchless.load(saved(tmp_path, text))) == []


def test_one_output_that_is_always_nan_leaves_the_others_to_check(tmp_path):
    text = "(float[3] x) => (float[3] y, float[3] z) { y = Abs(x) d = Sub(x, x) z = Div(d, d) }"
    assert warnings_of(torchless.load(saved(tmp_path, text))) == []


def test_sizes_of_one_name_are_made_up_equal(tmp_path):
    text = "(float[n, n] x, float[n] b) => (float[n, n] y) { t = Transpose(x) p = MatMul(t, x) y = Add(p, b) }"
    assert warnings_of(torchless.load(saved(tmp_path, text))) == []


@pytest.mark.parametrize(
    "spoil",
    [
        lambda values: np.where(np.arange(values.size) == 7, values + 3, values),
        lambda values: np.where(np.arange(values.size) == 7, np.nan, values),
        lambda values: values[::-1],
        lambda values: values[:-1],
    ],
    ids=["one-value", "one-nan", "all-but-the-offset", "shape"],
)
def test_neither_size_nor_an_offset_hides_a_wrong_value(spoil):
    values = np.random.default_rng(0).standard_normal(10**5, np.float32) + 2000
    noisy = values * np.float32(1 + 1e-6)
    assert comparing.are_close([[noisy]], [[values]])
    assert not comparing.are_close([[spoil(values)]], [[values]])
    assert not comparing.are_within_noise([[spoil(values)]], [[values]], [[[noisy]]])
