"""Programs that onnxruntime gets wrong when it is left to itself. scripts/make_onnx_fixtures.py has their source."""

import re
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest

import torchless
from tests.compiled import operator_counts
from tests.onnx_faults import ONNX_FAULTS, stored_calls
from tests.programs import assert_same
from torchless._engine import optimizers

NAMES = sorted(path.stem for path in ONNX_FAULTS.glob("*.onnx"))


def load(name):
    return torchless.load(ONNX_FAULTS / f"{name}.onnx", threads=2)


@pytest.mark.parametrize("name", NAMES)
def test_a_known_fault_is_avoided_without_the_checks_help(name):
    module = load(name)
    assert "warnings" not in module.method_meta()
    for inputs, outputs in stored_calls(ONNX_FAULTS / f"{name}.npz"):
        assert_same(module.forward(*inputs), outputs)


def test_true_norms_are_fused():
    counts = operator_counts(load("true-norms"))
    assert (counts["SimplifiedLayerNormalization"], counts["LayerNormalization"], counts["Sqrt"]) == (2, 2, 0)


@pytest.mark.parametrize(("name", "count"), [("quantized-layer", 4), ("bias-past-int32", 3), ("float-weight", 2)])
def test_a_bias_is_quantized_only_where_it_fits(name, count):
    assert operator_counts(load(name))["DequantizeLinear"] == count


def test_a_scatter_out_of_range_is_still_refused():
    (x, rows, columns, values), _ = stored_calls(ONNX_FAULTS / "scatter-by-pairs.npz")[0]
    columns[0] = 4
    with pytest.raises(torchless.InvalidArgumentError):
        load("scatter-by-pairs").forward(x, rows * 0, columns, values)


POOL = "MaxPool<kernel_shape = [2, 2], strides = [3, 3], ceil_mode = 1>"


def written(folder, text, opset=13):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "local": 1]>'
    onnx.save(onnx.parser.parse_model(f"{header} g {text}"), folder / "m.onnx")
    return torchless.load(folder / "m.onnx")


def test_a_pools_indices_count_in_the_whole_image(tmp_path):
    module = written(
        tmp_path, f"(float[1, 2, 6, 6] x) => (float[1, 2, h, w] y, int64[1, 2, h, w] i) {{ y, i = {POOL}(x) }}"
    )
    x = np.arange(72, dtype="f").reshape(1, 2, 6, 6)
    largest = x[..., 1::3, 1::3]
    assert_same(module.forward(x), [largest, largest.astype(np.int64)])


def test_a_stale_shape_is_not_built_into_the_graph(tmp_path):
    text = f"(float[1, 1, a, b] x) => (float[1, 1, h, w] y) <float[1, 1, 6, 6] z> {{ z = Relu(x) y = {POOL}(z) }}"
    x = np.arange(144, dtype="f").reshape(1, 1, 12, 12)
    assert_same(written(tmp_path, text).forward(x), [x[..., 1::3, 1::3]])


def test_a_sum_inside_a_function_of_another_opset_is_precise(tmp_path):
    text = """(float[1, 1, h, w] x) => (float[1, 1, 1, 1] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 14]> F (a) => (b) { b = GlobalAveragePool(a) }"""
    x = np.full((1, 1, 1024, 1024), 0.7, "f")
    assert_same(written(tmp_path, text).forward(x), [x[..., :1, :1]])


@pytest.mark.parametrize("batch", [0, 2])
def test_a_global_pool_of_unknown_rank_takes_any_batch(batch, tmp_path):
    text = "(float[n, 3, 5, 4] x, int64[r] s) => (float[n, 3, 1, 1] y) { z = Reshape(x, s) y = GlobalAveragePool(z) }"
    x = np.random.default_rng(0).standard_normal((batch, 3, 5, 4), "f")
    assert_same(written(tmp_path, text).forward(x, np.array(x.shape)), [x.mean((2, 3), keepdims=True)])


def test_an_opset_too_old_to_repair_still_loads(tmp_path):
    module = written(tmp_path, "(float[n, 3] x) => (float[1, 1] y) { y = ReduceSum(x) }", opset=5)
    assert_same(module.forward(np.ones((2, 3), "f")), [np.full((1, 1), 6, "f")])


def test_every_optimiser_that_onnxruntime_runs_has_been_judged():
    code = f"""
import onnxruntime
options = onnxruntime.SessionOptions()
options.log_severity_level = 1
onnxruntime.InferenceSession({str(ONNX_FAULTS / "true-norms.onnx")!r}, options)
"""
    log = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    found = set(re.findall(r"GraphTransformer (\w+) modified", log))
    # These hold other optimisers, or make the graph runnable, and cannot be turned off.
    required = """Level1_RuleBasedTransformer Level2_RuleBasedTransformer EnsureUniqueDQForNodeUnit MemcpyTransformer
        FreeDimensionOverrideTransformer RemoveDuplicateCastTransformer CastFloat16Transformer""".split()
    assert len(found) > 30
    assert found - {*required, *optimizers.NEVER_USED, *optimizers.FOLDING, *optimizers.REWRITING} == set()


def test_a_value_that_is_both_returned_and_multiplied_needs_no_search_for_the_faulty_optimiser(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21]>
        multiplied (float[1, 2] x, float[2, 2] y) => (float[1, 2] returned, float[1, 2] product) {
            negated = Neg(x)
            turned = Transpose(y)
            product = Gemm<transB = 1>(negated, turned)
            returned = Identity(negated)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    module = torchless.load(tmp_path / "model.onnx")
    assert "warnings" not in module.method_meta()
    assert module.forward(np.float32([[1, 2]]), np.float32([[1, 2], [3, 4]]))[1].tolist() == [[-7, -10]]


def test_a_value_that_is_both_returned_and_padded_needs_no_search_for_the_faulty_optimiser(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21]>
        padded (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] returned, float[1, 1, 3, 2] convolved)
        <int64[8] pads = {0, 0, 1, 0, 0, 0, 0, 0}, float[1, 1, 1, 1] weight = {2}> {
            negated = Neg(x)
            taller = Pad(negated, pads)
            convolved = Conv(taller, weight)
            returned = Identity(negated)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    module = torchless.load(tmp_path / "model.onnx")
    assert "warnings" not in module.method_meta()
    assert module.forward(np.ones((1, 1, 2, 2), np.float32))[1].ravel().tolist() == [0, 0, -2, -2, -2, -2]
