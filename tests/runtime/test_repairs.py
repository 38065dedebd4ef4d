"""Programs that onnxruntime gets wrong when it is left to itself. scripts/make_onnx_fixtures.py has their source."""

import re
import subprocess
import sys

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
