"""Quantised programs, delegated to XNNPACK or not, and the integer kernels that they must run on."""

from collections import Counter

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401  (registers the operators and their kernels)
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torch import nn
from torch.export import Dim
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, IntxWeightOnlyConfig, quantize_
from torchao.quantization.granularity import PerAxis, PerGroup
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from conformance.case import floats, ints, uniform
from conformance.exporting import export, save_pt2, save_pte
from conformance.runtime import Model, assert_runs_like, each, on_executorch, within_steps
from tests.compiled import operator_counts

QUANTIZED = torch.ops.quantized_decomposed
FLOAT_KERNELS = {"Conv", "FusedConv", "NhwcFusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}


def pt2e(model, calls, **config):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**config))
    observed = prepare_pt2e(export(model, calls[0]).module(), quantizer)
    for inputs in calls:
        observed(*inputs)
    return torch.export.export(convert_pt2e(observed), calls[0])


def output_steps(program):
    """The scale of each output. Pooling may follow the last dequantisation, and keeps it."""

    def step(node):
        return node.args[1] if "dequantize" in str(node.target) else step(node.args[0])

    return [step(node) for node in program.graph.output_node().args[0]]


def kernels(module, folder):
    """The operators that are left once onnxruntime has optimised the method."""
    executable, options = module._executable, onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimised.onnx"), 3
    onnxruntime.InferenceSession(executable.folder / executable.manifest.methods["forward"].graph.file, options)
    optimised = onnx.load(options.optimized_model_filepath, load_external_data=False)
    return Counter(node.op_type for node in optimised.graph.node)


def weighted():
    return each(
        nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1), nn.ReLU()),
        nn.Conv2d(4, 6, 2, groups=2, bias=False),
        nn.Sequential(nn.Conv2d(4, 8, 3, groups=4), nn.ReLU6()),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 3)),
        nn.Sequential(nn.Linear(8, 5), nn.ReLU()),
        nn.Linear(8, 5, bias=False),
        nn.Sequential(nn.Flatten(), nn.Linear(256, 7)),
    )


@pytest.mark.parametrize(
    ("kind", "per_channel"), [("xnnpack", False), ("xnnpack", True), ("portable", True), ("pt2", True)]
)
def test_static_weights_run_on_integer_kernels(kind, per_channel, tmp_path):
    calls = [(floats(3, 4, 8, 8),)]
    program = pt2e(weighted(), calls, is_per_channel=per_channel)
    compare, oracle = within_steps(output_steps(program)), program.module()
    if kind == "pt2":
        path = save_pt2(program, tmp_path / "model.pt2")
    else:
        path = save_pte(program, tmp_path / "model.pte", XnnpackPartitioner() if kind == "xnnpack" else None)
        oracle = on_executorch(path)
    found = kernels(assert_runs_like(oracle, path, calls, compare=compare), tmp_path)
    assert found["QLinearConv"] == 4, found
    assert not FLOAT_KERNELS & found.keys(), found


def test_a_convolution_after_a_permutation_stays_on_integers(tmp_path):
    def block(self, x):
        return self.conv(self.norm(x).permute(0, 3, 1, 2))

    calls = [(floats(1, 6, 6, 4),)]
    program = pt2e(Model(block, norm=nn.LayerNorm(4), conv=nn.Conv2d(4, 4, 3, groups=4)), calls)
    compare = within_steps(output_steps(program))
    path = save_pte(program, tmp_path / "model.pte", XnnpackPartitioner())
    assert kernels(assert_runs_like(on_executorch(path), path, calls, compare=compare), tmp_path)["QLinearConv"] == 1


def test_static_operators_without_weights(tmp_path):
    def net(self, x, y):
        total = x + y
        pools = F.max_pool2d(total, 2, 2), F.adaptive_avg_pool2d(total, 1), F.avg_pool2d(total, 2, 2)
        return (
            total,
            (x + y).relu(),
            x * y,
            torch.cat([x, x * x], 1),
            F.hardtanh(total),
            total.sigmoid() * y,
            *pools,
            self.deconv(x),
        )

    calls = [(floats(2, 4, 6, 6), floats(4, 1, 6))]
    program = pt2e(Model(net, deconv=nn.ConvTranspose2d(4, 6, 3, 2)), calls, is_per_channel=True)
    compare = within_steps(output_steps(program))
    path = save_pte(program, tmp_path / "model.pte", XnnpackPartitioner())
    assert_runs_like(on_executorch(path), path, calls, compare=compare)


def test_int8_inputs_and_outputs(tmp_path):
    from executorch import exir
    from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs

    program = pt2e(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), [(floats(2, 3, 8, 8),)])
    edge = exir.to_edge(program)
    edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])]).to_backend(XnnpackPartitioner())
    (path := tmp_path / "model.pte").write_bytes(edge.to_executorch().buffer)
    calls = [(ints(2, 3, 8, 8, low=-128, high=128, dtype=torch.int8),)]
    module = assert_runs_like(on_executorch(path), path, calls, compare=within_steps([1]))
    assert kernels(module, tmp_path)["QLinearConv"] == 1


def test_dynamic_int8(tmp_path):
    linears = each(nn.Linear(8, 5), nn.Sequential(nn.Linear(8, 3, bias=False), nn.ReLU()))
    model = Model(lambda self, x, y: (self.linears(x), self.conv(y)), linears=linears, conv=nn.Conv2d(4, 6, 3, 1, 1))
    calls = [(x[0].clone(), x) for x in (floats(2, 4, 3, 8), torch.zeros(2, 4, 3, 8), uniform(2, 4, 3, 8) + 1)]
    program = pt2e(model, calls, is_per_channel=True, is_dynamic=True)
    path = save_pte(program, tmp_path / "model.pte", XnnpackPartitioner())
    found = kernels(assert_runs_like(on_executorch(path), path, calls), tmp_path)
    assert found["MatMulInteger"] + found["MatMulIntegerToFloat"] == 2, found


def within_rounding(got, want):
    """MatMulNBits rounds its input to 8 bits again, block by block, which adds noise of about 0.5%."""
    for found, wanted in zip(got, want, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)


def test_four_bit_weights(tmp_path):
    model = each(*(nn.Linear(384, 64, bias=bias) for bias in (True, False, True, True)))
    for layer, granularity in zip(model.layers, [PerGroup(32), PerGroup(96), PerGroup(128), PerAxis(0)], strict=True):
        quantize_(layer, Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=granularity))
    calls = [(floats(1, length, 384),) for length in (5, 1)]
    path = save_pte(export(model, calls[0], [{1: Dim.AUTO(max=5)}]), tmp_path / "model.pte", XnnpackPartitioner())
    found = kernels(assert_runs_like(on_executorch(path), path, calls, compare=within_rounding), tmp_path)
    assert (found["MatMulNBits"], found["Split"]) == (3, 1), found  # two of them are merged


def four_bit(*widths, ignored=0):
    layer = nn.Linear(*widths)
    layer.weight.data[:, :ignored] = 0
    quantize_(layer, Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32)))
    return layer


def test_one_row_is_rounded_as_a_whole_tensor(tmp_path):
    """The outlier has no weight. It only makes the steps so coarse that any other rounding would show."""
    spiked = floats(1, 64).index_fill(1, torch.tensor([7]), 200)
    calls = [(row,) for row in (spiked, spiked.abs() + 3, -spiked.abs(), torch.zeros(1, 64))]
    path = save_pte(export(four_bit(64, 32, ignored=32), calls[0]), tmp_path / "model.pte", XnnpackPartitioner())
    found = kernels(assert_runs_like(on_executorch(path), path, calls, compare=within_rounding), tmp_path)
    assert (found["DynamicQuantizeLinear"], found["Round"]) == (1, 0)


def test_a_decoder_has_a_branch_for_one_token(tmp_path):
    def decode(self, x, position):
        start, heads = position[0].item(), x.unflatten(-1, (4, 16))
        torch.ops.llama.update_cache(heads.sin(), self.keys, start)
        torch.ops.llama.update_cache(heads, self.values, start)
        attended = torch.ops.llama.custom_sdpa(heads, self.keys, self.values, start, None, 0.0, True)
        return self.project(attended.flatten(2)), self.by_half(x.unflatten(-1, (2, 32)))

    caches = {name: torch.zeros(1, 8, 4, 16) for name in ("keys", "values")}
    model = Model(decode, project=four_bit(64, 32), by_half=four_bit(32, 8), **caches)
    loudness = torch.tensor([1, 0.01]).repeat_interleave(32)
    calls = [(floats(1, n, 64) * loudness, torch.tensor([start])) for start, n in [(0, 3), (3, 1), (4, 2), (6, 1)]]
    program = export(model, calls[0], [{1: Dim("tokens", max=7)}, None])
    path = save_pte(program, tmp_path / "model.pte", XnnpackPartitioner())
    module = assert_runs_like(on_executorch(path), path, calls, compare=within_rounding)
    found = operator_counts(module)
    assert (found["If"], found["DynamicQuantizeLinear"], found["Round"]) == (1, 1, 3)


def test_embeddings(tmp_path):
    kinds = [(dtype, groups) for dtype in (torch.int8, torch.int4, torch.int2) for groups in (PerAxis(0), PerGroup(8))]
    model = each(*(nn.Embedding(9, 32) for _ in kinds))
    for layer, (dtype, granularity) in zip(model.layers, kinds, strict=True):
        quantize_(layer, IntxWeightOnlyConfig(weight_dtype=dtype, granularity=granularity), lambda *_: True)
    calls = [(ints(2, length, low=0, high=9),) for length in (5, 1)]
    program = export(model, calls[0], [{1: Dim.AUTO(max=5)}])
    path = save_pte(program, tmp_path / "model.pte", do_quant_fusion_and_const_prop=True)
    operators = assert_runs_like(on_executorch(path), path, calls).method_meta("forward")["operators"]
    assert operators == {f"quantized_decomposed::embedding_{bits}": 2 for bits in ("byte", "4bit", "2bit")}


@pytest.mark.parametrize("kind", ["pte", "pt2"])
def test_quantized_decomposed(kind, tmp_path):
    def operators(x, scales, zero_points):
        int8, results = (-128, 127, torch.int8), []
        for limits in (int8, (0, 255, torch.uint8), (-8, 7, torch.int8), (-32768, 32767, torch.int16)):
            levels = QUANTIZED.quantize_per_tensor(x, 0.02, 3, *limits)
            results += [levels, QUANTIZED.dequantize_per_tensor(levels, 0.02, 3, *limits)]
        levels = QUANTIZED.quantize_per_channel(x, scales, zero_points, 1, *int8)
        results += [levels, QUANTIZED.dequantize_per_channel(levels, scales, zero_points, 1, *int8)]
        chosen = QUANTIZED.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        levels = QUANTIZED.quantize_per_tensor.tensor(x, *chosen, *int8)
        results += [levels, QUANTIZED.dequantize_per_tensor.tensor(levels, *chosen, *int8)]
        if kind == "pt2":  # ExecuTorch has no kernels for these
            results += QUANTIZED.choose_qparams_symmetric.tensor(x, -127, 127, 1e-7, torch.int8)
            groups = x[0, :, :2].abs() + 0.1, zero_points[:, None].expand(3, 2), -8, 7, torch.int8, 4
            levels = QUANTIZED.quantize_per_channel_group(x[0], *groups)
            results += [levels, QUANTIZED.dequantize_per_channel_group(levels, *groups, torch.float32)]
        chosen = QUANTIZED.choose_qparams_per_token_asymmetric(x, torch.int8)
        levels = QUANTIZED.quantize_per_token(x, *chosen, *int8)
        return *results, levels, QUANTIZED.dequantize_per_token(levels, *chosen, *int8, torch.float32)

    parameters = uniform(3, low=0.01, high=0.1, dtype=torch.float64), ints(3)
    calls = [(x, *parameters) for x in (floats(2, 3, 8), uniform(2, 3, 8), floats(2, 3, 8, scale=1e-4))]
    path = (save_pte if kind == "pte" else save_pt2)(export(operators, calls[0]), tmp_path / f"model.{kind}")
    assert_runs_like(on_executorch(path) if kind == "pte" else operators, path, calls)
