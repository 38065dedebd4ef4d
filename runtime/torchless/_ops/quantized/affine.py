"""Quantising and dequantising.

onnxruntime turns DequantizeLinear -> operator -> QuantizeLinear into an integer kernel. But QuantizeLinear divides by
the scale where PyTorch multiplies by its reciprocal, and can be one step off. So integers that anyone gets to see
are computed PyTorch's way, and QuantizeLinear is used when they are only dequantised again.
"""

from dataclasses import dataclass

import numpy as np

from torchless._core.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, Array, DType, limits
from torchless._core.machine import int8_products_saturate
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Tensor, as_tensor, made_by, notes, op


@dataclass(frozen=True)
class _Quantized:
    """The note on a quantised tensor: what it was made from, its scale and zero point, and its range."""

    source: Tensor
    parameters: tuple[float, int]
    range: tuple[int, int]


def without_saturation(weight: Tensor, zero_points: int | Array) -> tuple[Tensor, Tensor]:
    """A weight and its zero points, shifted to uint8 on a processor whose int8 products saturate."""
    if weight.dtype == INT8 and weight.data is not None and int8_products_saturate():
        return as_tensor(weight.data.view(np.uint8) ^ 128, UINT8), as_tensor(zero_points + 128, UINT8)
    return weight, as_tensor(zero_points, weight.dtype)


def _quantize(
    input: Tensor, scale: Tensor, zero_point: Tensor, quant_min: Scalar, quant_max: Scalar, dtype: DType
) -> Tensor:
    steps = op.Round(input.to(FLOAT32) * (1.0 / scale.to(FLOAT32)))
    wide = FLOAT64 if dtype.itemsize > 2 else FLOAT32
    levels = steps.to(wide) + zero_point.to(wide)
    return op.Clip(levels, as_tensor(quant_min, wide), as_tensor(quant_max, wide)).to(dtype)


def _dequantize(input: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DType | None) -> Tensor:
    centred = input if zero_point is None else input.to(INT64) - zero_point.to(INT64)
    return (centred.to(FLOAT32) * scale.to(FLOAT32)).to(dtype or FLOAT32)


def _product_behind(source: Tensor, drops_negatives: bool) -> Tensor:
    """The Gemm result that `source` is a reshape of, or else `source` itself.

    A linear layer reshapes its product, and gets an integer kernel only if that is quantised before the reshape. A Relu
    is skipped too if the quantisation `drops_negatives` anyway.
    """
    rectified = made_by(source, "Relu") if drops_negatives else []
    reshaped = made_by(rectified[0] if rectified else source, "Reshape")
    return reshaped[0] if reshaped and made_by(reshaped[0], "Gemm") else source


def _by_channel(parameter: Tensor, axis: int, rank: int) -> Tensor:
    return parameter.reshape([-1, *[1] * (rank - 1 - axis % rank)])


def _zero_point_range(dtype: DType) -> tuple[float, float]:
    """The lowest and highest zero point that DequantizeLinear takes. The range is empty if it lacks the dtype."""
    if dtype in (INT8, UINT8):
        return limits(dtype)
    return (0, 0) if dtype == INT32 else (0, -1)


def _by_token(parameter: Tensor, input: Tensor) -> Tensor:
    return parameter.reshape([*input.shape[:-1], 1])


_PER_TENSOR_OVERLOADS = ("default", "tensor", "tensor2", "Tensor")


@lowers(*(f"quantized_decomposed.quantize_per_tensor.{overload}" for overload in _PER_TENSOR_OVERLOADS))
def quantize_per_tensor(
    input: Tensor, scale: Scalar, zero_point: Scalar, quant_min: int, quant_max: int, dtype: DType
) -> Tensor:
    parameters = as_tensor(scale, FLOAT32).reshape([]), as_tensor(zero_point, INT64).reshape([])
    result = _quantize(input, *parameters, quant_min, quant_max, dtype)
    if isinstance(scale, float) and isinstance(zero_point, int):
        notes()[result.value] = _Quantized(
            input.to(FLOAT32), (float(np.float32(scale)), zero_point), (quant_min, quant_max)
        )
    return result


@lowers(*(f"quantized_decomposed.dequantize_per_tensor.{overload}" for overload in _PER_TENSOR_OVERLOADS))
def dequantize_per_tensor(
    input: Tensor,
    scale: Scalar,
    zero_point: Scalar,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    out_dtype: DType | None = None,
) -> Tensor:
    scale_tensor = as_tensor(scale, FLOAT32).reshape([])
    low, high = _zero_point_range(input.dtype)
    if not isinstance(zero_point, int) or not low <= zero_point <= high:
        return _dequantize(input, scale_tensor, as_tensor(zero_point, INT64).reshape([]), out_dtype)
    if input.data is not None or input.dtype == INT32:
        weight, zero = without_saturation(input, zero_point)
        return op.DequantizeLinear(weight, scale_tensor, zero).to(out_dtype or FLOAT32)
    zero = as_tensor(zero_point - low, UINT8)  # the fast kernels take unsigned activations
    origin = notes().get(input.value)
    if (
        isinstance(origin, _Quantized)
        and isinstance(scale, float)
        and origin.parameters == (float(np.float32(scale)), zero_point)
    ):
        source = _product_behind(origin.source, drops_negatives=zero_point == low)
        levels = op.QuantizeLinear(source, scale_tensor, zero).reshape(input.shape)
        if origin.range != (low, high):
            levels = op.Clip(levels, origin.range[0] - low, origin.range[1] - low)
    else:
        levels = input.to(UINT8) ^ 128 if input.dtype == INT8 else input
    return op.DequantizeLinear(levels, scale_tensor, zero).to(out_dtype or FLOAT32)


@lowers("quantized_decomposed.quantize_per_channel")
def quantize_per_channel(
    input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, quant_min: int, quant_max: int, dtype: DType
) -> Tensor:
    scales = _by_channel(scales, axis, input.ndim)
    zero_points = _by_channel(zero_points, axis, input.ndim)
    return _quantize(input, scales, zero_points, quant_min, quant_max, dtype)


@lowers("quantized_decomposed.dequantize_per_channel")
def dequantize_per_channel(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    out_dtype: DType | None = None,
) -> Tensor:
    symmetric = zero_points is None or (zero_points.data is not None and not zero_points.data.any())
    if symmetric and input.dtype in (INT8, INT32) and scales.data is not None:
        steps = as_tensor(scales.data.reshape(-1), FLOAT32)
        weight, zeros = without_saturation(input, np.zeros(scales.data.size))
        return op.DequantizeLinear(weight, steps, zeros, axis=axis % input.ndim).to(out_dtype or FLOAT32)
    offsets = None if zero_points is None else _by_channel(zero_points, axis, input.ndim)
    return _dequantize(input, _by_channel(scales, axis, input.ndim), offsets, out_dtype)


@lowers("quantized_decomposed.quantize_per_token")
def quantize_per_token(
    input: Tensor, scales: Tensor, zero_points: Tensor, quant_min: int, quant_max: int, dtype: DType
) -> Tensor:
    return _quantize(input, _by_token(scales, input), _by_token(zero_points, input), quant_min, quant_max, dtype)


@lowers("quantized_decomposed.dequantize_per_token")
def dequantize_per_token(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    output_dtype: DType = FLOAT32,
) -> Tensor:
    return _dequantize(input, _by_token(scales, input), _by_token(zero_points, input), output_dtype)


@lowers("quantized_decomposed.quantize_per_channel_group")
def quantize_groups(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    group_size: int = 128,
) -> Tensor:
    wide = FLOAT64 if FLOAT64 in (input.dtype, scales.dtype) else FLOAT32
    steps = input.reshape([scales.numel, -1]).to(wide) * (1.0 / scales.reshape([-1, 1])).to(wide)
    levels = op.Round(steps + zero_points.reshape([-1, 1]).to(steps.dtype))
    return op.Clip(levels, quant_min, quant_max).to(dtype).reshape(input.shape)


@lowers("quantized_decomposed.dequantize_per_channel_group")
def dequantize_groups(
    w_int8: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    group_size: int = 128,
    output_dtype: DType = FLOAT32,
) -> Tensor:
    """Groups lie along the last dimension. The scales have one value for each group, or one for the whole row."""
    rows = w_int8.shape[:-1]
    groups = scales.shape[-1] if scales.ndim == w_int8.ndim else 1
    real = w_int8.to(FLOAT32).reshape([*rows, groups, w_int8.shape[-1] // groups])
    if zero_points is not None:
        real -= zero_points.to(FLOAT32).reshape([*rows, groups, 1])
    return (real * scales.to(FLOAT32).reshape([*rows, groups, 1])).reshape(w_int8.shape).to(output_dtype)


@lowers("quantized_decomposed.add")
def add(
    a: Tensor,
    a_scale: float,
    a_zero_point: int,
    a_quant_min: int,
    a_quant_max: int,
    b: Tensor,
    b_scale: float,
    b_zero_point: int,
    b_quant_min: int,
    b_quant_max: int,
    out_scale: float,
    out_zero_point: int,
    out_quant_min: int,
    out_quant_max: int,
) -> Tensor:
    total = (a.to(FLOAT32) - a_zero_point) * a_scale + (b.to(FLOAT32) - b_zero_point) * b_scale
    return quantize_per_tensor(total, out_scale, out_zero_point, out_quant_min, out_quant_max, a.dtype)
