"""The functions that programs use beside PyTorch's own.

Each exporter understands another spelling of quantisation, so these functions use that of the running one.
"""

import torch
import torch.ao.quantization.fx._decomposed  # registers the quantized_decomposed operators

_QUANTIZED = torch.ops.quantized_decomposed
_EAGER_DTYPES = {torch.int8: torch.qint8, torch.uint8: torch.quint8}


def values(
    seed: int,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    low: float | None = None,
    high: float | None = None,
    scale: float = 1.0,
) -> torch.Tensor:
    """Seeded random values from `low` up to `high`. Without bounds, floats are normal and integers are small."""
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if low is not None and high is not None:
        drawn = torch.rand(shape, generator=generator, dtype=torch.float64) * (high - low) + low
        return (drawn * scale).to(dtype) if dtype.is_floating_point else drawn.floor().to(dtype)
    if dtype.is_floating_point:
        return (torch.randn(shape, generator=generator, dtype=torch.float64) * scale).to(dtype)
    return torch.randint(-9 if dtype.is_signed else 0, 10, shape, generator=generator).to(dtype)


def rounded(x: torch.Tensor, scale: float, zero: int, dtype: torch.dtype, lowest: int | None = None) -> torch.Tensor:
    """Quantises and dequantises. `lowest` narrows the range of the dtype, as symmetric schemes do."""
    limits = torch.iinfo(dtype)
    low = limits.min if lowest is None else lowest
    if not torch.jit.is_tracing():
        levels = _QUANTIZED.quantize_per_tensor(x, scale, zero, low, limits.max, dtype)
        return _QUANTIZED.dequantize_per_tensor(levels, scale, zero, low, limits.max, dtype)
    if lowest is not None:
        x = x.clamp(min=(low - zero) * scale)
    if torch.onnx.is_in_onnx_export():
        return torch.fake_quantize_per_tensor_affine(x, scale, zero, limits.min, limits.max)
    return torch.quantize_per_tensor(x, scale, zero, _EAGER_DTYPES[dtype]).dequantize()


def rounded_channels(x: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, axis: int) -> torch.Tensor:
    """Quantises to int8 and dequantises, with a scale and a zero point for each position along `axis`."""
    if not torch.jit.is_tracing():
        levels = _QUANTIZED.quantize_per_channel(x, scales, zeros, axis, -128, 127, torch.int8)
        return _QUANTIZED.dequantize_per_channel(levels, scales, zeros, axis, -128, 127, torch.int8)
    if torch.onnx.is_in_onnx_export():
        return torch.fake_quantize_per_channel_affine(x, scales, zeros.int(), axis, -128, 127)
    along = [-1 if dim == axis else 1 for dim in range(x.ndim)]
    steps = scales.reshape(along)
    offsets = zeros.reshape(along)
    return (((x / steps).round() + offsets).clamp(-128, 127) - offsets) * steps


def dequantized(
    levels: torch.Tensor, scale: float | torch.Tensor, zero: int | torch.Tensor, axis: int = 0
) -> torch.Tensor:
    """The floats that stored integers stand for. Tensors give a scale and a zero point for each channel."""
    limits = torch.iinfo(levels.dtype)
    if not torch.jit.is_tracing():
        if isinstance(scale, float):
            return _QUANTIZED.dequantize_per_tensor(levels, scale, zero, limits.min, limits.max, levels.dtype)
        return _QUANTIZED.dequantize_per_channel(levels, scale, zero, axis, limits.min, limits.max, levels.dtype)
    if torch.onnx.is_in_onnx_export():
        if isinstance(scale, float):
            return _DequantizeLinear.apply(levels, torch.tensor(scale), torch.tensor(zero, dtype=levels.dtype), axis)
        return _DequantizeLinear.apply(levels, scale, zero.to(levels.dtype), axis)
    return _scaled(levels, torch.as_tensor(scale), torch.as_tensor(zero), axis)


def _scaled(levels: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, axis: int) -> torch.Tensor:
    along = [-1 if dim == axis else 1 for dim in range(levels.ndim)]
    return (levels.float() - zero.reshape(along)) * scale.reshape(along)


class _DequantizeLinear(torch.autograd.Function):
    """Exports as ONNX's operator, in the way that quantisation toolkits hook into the TorchScript exporter."""

    @staticmethod
    def forward(
        context: object, levels: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, axis: int
    ) -> torch.Tensor:
        return _scaled(levels, scale, zero, axis)

    @staticmethod
    def symbolic(
        graph: torch.Graph, levels: torch.Value, scale: torch.Value, zero: torch.Value, axis: int
    ) -> torch.Value:
        return graph.op("DequantizeLinear", levels, scale, zero, axis_i=axis)
