"""torchao's affine quantisation, in which each block of a tensor has a scale and a zero point."""

from collections.abc import Sequence

import ml_dtypes

from torchless._core.dtypes import FLOAT32, INT32, DType, limits
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._ops.pointwise.arithmetic import add, mul
from torchless._ops.reduction.reductions import amax, amin
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, as_tensor, check, full, op, same_size


def _in_blocks(input: Tensor, block_size: Sequence[Size]) -> tuple[Tensor, list[int]]:
    """`input` with each dimension split into blocks where it has several, and the axes that lie within a block."""
    if len(block_size) != input.ndim or any(isinstance(block, int) and block < 1 for block in block_size):
        raise InvalidProgramError(f"blocks of {list(block_size)} do not fit a tensor of {input.ndim} dimensions")
    shape: list[Size] = []
    axes = []
    for size, block in zip(input.shape, block_size, strict=True):
        if block not in (1, size):
            check(same_size(size % block, 0), "a size is not a multiple of its block's")
            shape.append(size // block)
        if block != 1:
            axes.append(len(shape))
        shape.append(size if block == 1 else block)
    return input.reshape(shape), axes


def _by_block(parameter: Tensor, blocks: Tensor, axes: Sequence[int]) -> Tensor:
    return parameter.reshape([1 if axis in axes else size for axis, size in enumerate(blocks.shape)])


def _range(dtype: DType, quant_min: float | None, quant_max: float | None) -> tuple[float, float]:
    if dtype.kind not in "iu":
        raise UnsupportedError(f"quantising to {dtype} is not supported")
    low, high = limits(dtype)
    return low if quant_min is None else quant_min, high if quant_max is None else quant_max


@lowers("torchao.choose_qparams_affine")
def choose_qparams(
    input: Tensor,
    mapping_type: str,
    block_size: Sequence[Size],
    target_dtype: DType,
    quant_min: float | None = None,
    quant_max: float | None = None,
    eps: float | None = None,
    scale_dtype: DType | None = None,
    zero_point_dtype: DType | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    lowest, highest = _range(target_dtype, quant_min, quant_max)
    least_scale = float(ml_dtypes.finfo(input.dtype).smallest_normal) if eps is None else eps
    blocks, axes = _in_blocks(input, block_size)
    low = op.Min(amin(blocks, axes) if axes else blocks, 0.0)
    high = op.Max(amax(blocks, axes) if axes else blocks, 0.0)
    if mapping_type == "ASYMMETRIC":
        scale = op.Max((high - low) / (highest - lowest), least_scale)
        zero_point = op.Clip(lowest - op.Round(low / scale), lowest, highest).to(zero_point_dtype or INT32)
    else:
        scale = op.Max(_symmetric_scale(mapping_type, low, high, lowest, highest), least_scale)
        zero_point = full(scale.shape, int((highest + lowest + 1) / 2), zero_point_dtype or input.dtype)
    shape = [size // block for size, block in zip(input.shape, block_size, strict=True)] if keepdim else scale.shape
    return scale.to(scale_dtype or input.dtype).reshape(shape), zero_point.reshape(shape)


def _symmetric_scale(mapping_type: str, low: Tensor, high: Tensor, lowest: float, highest: float) -> Tensor:
    if mapping_type == "SYMMETRIC":
        return op.Max(-low, high) / ((highest - lowest) / 2)
    if mapping_type == "SYMMETRIC_NO_CLIPPING_ERR":
        return op.Max(low / lowest, high / highest)
    raise UnsupportedError(f"the mapping {mapping_type} is not supported")


@lowers("torchao.quantize_affine")
def quantize(
    input: Tensor,
    block_size: Sequence[Size],
    scale: Tensor,
    zero_point: Tensor,
    output_dtype: DType,
    quant_min: float | None = None,
    quant_max: float | None = None,
) -> Tensor:
    blocks, axes = _in_blocks(input, block_size)
    steps = op.Round(mul(blocks, 1.0 / _by_block(scale, blocks, axes)))
    levels = add(steps, _by_block(zero_point, blocks, axes))
    ends = (as_tensor(end, levels.dtype) for end in _range(output_dtype, quant_min, quant_max))
    return op.Clip(levels, *ends).reshape(input.shape).to(output_dtype)


@lowers("torchao.dequantize_affine")
def dequantize(
    input: Tensor,
    block_size: Sequence[Size],
    scale: Tensor,
    zero_point: Tensor | None,
    input_dtype: DType,
    quant_min: float | None = None,
    quant_max: float | None = None,
    output_dtype: DType = FLOAT32,
) -> Tensor:
    blocks, axes = _in_blocks(input, block_size)
    centred = blocks.to(output_dtype)
    if zero_point is not None:
        centred = centred - _by_block(zero_point, blocks, axes).to(output_dtype)
    return mul(centred, _by_block(scale, blocks, axes)).reshape(input.shape).to(output_dtype)
