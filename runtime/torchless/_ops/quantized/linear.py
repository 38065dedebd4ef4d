"""Matrix products whose weights stay 8 or 4 bits wide."""

import math

import numpy as np

from torchless._core.dtypes import FLOAT32, INT32, UINT8, DType
from torchless._core.errors import UnsupportedError
from torchless._ops.quantized.affine import dequantize_groups, without_saturation
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, as_tensor, matmul, notes, op, static

ROUNDED_ROWS = object()
"""The note on `Round(input / step) * step`, with XNNPACK's step for each row of `input`."""

# MatMulNBits' accuracy levels.
_INT8_COMPUTE = 4
_FLOAT32_COMPUTE = 1
_SMALLEST_RANGE = 1e-30  # so that a row of zeros has a step to divide by


def _token_quantization(input: Tensor, dims: int) -> tuple[Tensor, Tensor]:
    """The lowest value and the scale of XNNPACK's 8-bit quantisation, for each row of the last `dims` dimensions."""
    axes = list(range(-dims, 0))
    low = op.Min(op.ReduceMin(input, axes), 0.0)
    return low, (op.Max(op.ReduceMax(input, axes), _SMALLEST_RANGE) - low) * (1 / 255)


@lowers("xnnpack.round_per_token")
def round_per_token(input: Tensor, dims: int) -> Tensor:
    """Quantises `input` and dequantises it again. The zero point is an integer, so it does not affect the result."""
    # For a single token, a node's overhead outweighs its arithmetic, so one ReduceMax finds both ends of the range.
    rows = input if input.ndim > dims and input.shape[0] == 1 else input.unsqueeze(0)
    ends = rows * as_tensor([1 / 255, -1 / 255], input.dtype).reshape([2, *[1] * (rows.ndim - 1)])
    reaches = op.Max(op.ReduceMax(ends, list(range(-dims, 0))), _SMALLEST_RANGE)
    step = op.ReduceSum(reaches, [0], keepdims=rows is input)
    result = op.Round(input / step) * step
    if dims == 1 and input.dtype == FLOAT32 and input.data is None:
        notes()[result.value] = ROUNDED_ROWS
    return result


@lowers("xnnpack.linear_dynamic")
def linear_dynamic(input: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """int8 weights of `[out, in]`, with a scale for each output, times activations quantised token by token."""
    rows = input.reshape([-1, weight.shape[1]])
    low, scale = (column.flatten() for column in _token_quantization(rows, 1))
    zero_point = op.QuantizeLinear(-low, scale, axis=0)
    levels = op.QuantizeLinear(rows, scale, zero_point, axis=0)
    # MatMulInteger takes no zero point for each row, so the zero points' share is subtracted afterwards.
    weight_sums = as_tensor(np.asarray(weight.data).sum(axis=1, dtype=np.int32), INT32)
    matrix, weight_zero_point = without_saturation(weight.transpose(0, 1), 0)
    product = op.MatMulInteger(levels, matrix, None, weight_zero_point)
    product = product - zero_point.to(INT32).reshape([-1, 1]) * weight_sums
    result = product.to(FLOAT32) * scale.reshape([-1, 1]) * scales
    return (result if bias is None else result + bias).reshape([*input.shape[:-1], weight.shape[0]])


@lowers("xnnpack.linear_4bit")
def linear_4bit(
    input: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, width: int, is_rounded: bool
) -> Tensor:
    """A linear layer of 4-bit weights, which XNNPACK packs as MatMulNBits does.

    An input that `is_rounded` to 8 bits already is multiplied in int8.
    """
    outputs = static(scales.shape[0])
    groups = static(scales.shape[1])
    block = math.gcd(width // groups, 128) if groups > 1 else 32
    if block < 16:
        raise UnsupportedError(f"4-bit groups of {width // groups} are not supported")
    blocks = (width + block - 1) // block
    data = np.asarray(packed.data)
    padding = blocks * block // 2 - data.shape[1]
    if padding:
        data = np.pad(data, [(0, 0), (0, padding)], constant_values=0x88)
    block_scales = np.repeat(np.asarray(scales.data), blocks // groups, axis=1)
    return op.microsoft(
        "MatMulNBits",
        input,
        as_tensor(data.reshape(outputs, blocks, block // 2), UINT8),
        as_tensor(block_scales, FLOAT32),
        None,
        None,
        bias,
        dtype=FLOAT32,
        shape=[*input.shape[:-1], outputs],
        K=width,
        N=outputs,
        bits=4,
        block_size=block,
        accuracy_level=_INT8_COMPUTE if is_rounded else _FLOAT32_COMPUTE,
    )


@lowers("quantized_decomposed.mixed_mm")
def mixed_mm(input: Tensor, weight: Tensor, weight_scales: Tensor, weight_zero_points: Tensor | None) -> Tensor:
    """The weight is `[in, out]`, with a scale for each input."""
    real = dequantize_groups(weight, weight_scales, weight_zero_points, 0, 0, weight.dtype)
    return matmul(input.to(FLOAT32), real).to(input.dtype)


@lowers("quantized_decomposed.mixed_linear")
def mixed_linear(
    input: Tensor, weight: Tensor, weight_scales: Tensor, weight_zero_points: Tensor | None, dtype: DType | None = None
) -> Tensor:
    real = dequantize_groups(weight, weight_scales, weight_zero_points, 0, 0, weight.dtype)
    return matmul(input.to(FLOAT32), real.transpose(0, 1)).to(dtype or input.dtype)
