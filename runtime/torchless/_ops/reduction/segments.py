"""`segment_reduce`: reductions over consecutive segments of a dimension."""

import math

from torchless._core.dtypes import INT64
from torchless._core.errors import UnsupportedError
from torchless._ops.indexing.searching import searchsorted
from torchless._ops.reduction.calculus import diff
from torchless._ops.reduction.cumulative import cumsum
from torchless._ops.support.arguments import axis_of
from torchless._ops.support.promotion import floating
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, Tensor, arange, check, concat, full, op, where

_REDUCTIONS = {
    "sum": ("add", 0.0),
    "mean": ("add", 0.0),
    "prod": ("mul", 1.0),
    "max": ("max", -math.inf),
    "amax": ("max", -math.inf),
    "min": ("min", math.inf),
    "amin": ("min", math.inf),
}
"""For each of ATen's reductions, its name in ScatterElements and its identity element."""


@lowers("aten.segment_reduce", promote=floating("data"))
def segment_reduce(
    data: Tensor,
    reduce: str,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Scalar | None = None,
) -> Tensor:
    if indices is not None:
        raise UnsupportedError("indices is not supported, nor is it in PyTorch")
    axis = axis_of(axis, data.ndim)
    size = data.shape[axis]
    offsets = _checked_offsets(lengths, offsets, size, unsafe)
    count = offsets.shape[-1] - 1
    trailing = [1] * (data.ndim - 1 - axis)
    # Segments are numbered from 1. What lies before or after them all goes to a spare slot at that end.
    slots = searchsorted(offsets, arange(size).expand(data.shape[: axis + 1]), right=True)
    slots = slots.reshape([*slots.shape, *trailing]).expand(data.shape)

    def reduce_segments(values: Tensor, reduction: str, start: Scalar) -> Tensor:
        totals = full([*data.shape[:axis], count + 2, *data.shape[axis + 1 :]], start, data.dtype)
        return op.ScatterElements(totals, slots, values, axis=axis, reduction=reduction).narrow(axis, 1, count)

    reduction, identity = _REDUCTIONS[reduce]
    result = reduce_segments(data, reduction, identity if initial is None else initial)
    if reduction in ("max", "min"):  # onnxruntime's max and min skip NaN.
        return where(reduce_segments(op.IsNaN(data).to(data.dtype), "add", 0) > 0, math.nan, result)
    if reduce == "mean":
        divisors = diff(offsets).to(data.dtype).reshape([*offsets.shape[:-1], count, *trailing])
        return result / (divisors if initial is None else op.Max(divisors, 1))
    return result


def _checked_offsets(lengths: Tensor | None, offsets: Tensor | None, size: Size, unsafe: bool) -> Tensor:
    if offsets is None:
        if lengths is None:
            raise UnsupportedError("needs lengths or offsets")
        offsets = concat([full([*lengths.shape[:-1], 1], 0, INT64), cumsum(lengths, -1)], -1)
        if not unsafe:
            check(offsets.take(-1, lengths.shape[-1]).eq(size), "the lengths must add up to the size of the axis")
    offsets = offsets.to(INT64)
    check(diff(offsets) >= 0, "a segment's length is negative")
    check((offsets >= 0) & (offsets <= size), "a segment reaches outside the data")
    return offsets
