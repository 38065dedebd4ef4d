"""Evenly spaced values: `arange`, `range`, `linspace` and `logspace`."""

import math

from torchless._core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType
from torchless._ops.shape.copies import convert
from torchless._ops.support.promotion import scalar_dtype
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, SymInt, Tensor, as_tensor, check, larger, op, where
from torchless._trace import arange as positions

_WRONG_WAY = "the step must lead from the start to the end"


@lowers("aten.arange.start_step")
def arange(start: Scalar, end: Scalar, step: Scalar = 1, dtype: DType | None = None, *_placement: object) -> Tensor:
    integral = all(scalar_dtype(scalar) not in FLOATS for scalar in (start, end, step))
    dtype = dtype or (INT64 if integral else FLOAT32)
    if dtype == INT64:  # for this dtype alone, the length too comes from the truncated arguments
        start, end, step = map(_truncated, (start, end, step))
    if isinstance(start, int | SymInt) and isinstance(end, int | SymInt) and isinstance(step, int):
        distance = end - start if step > 0 else start - end
        check(distance >= 0, _WRONG_WAY)
        return positions(larger((distance + abs(step) - 1) // abs(step), 0), start, step).to(dtype)
    wide = FLOAT64 if dtype in FLOATS else INT64
    index = positions(_count(start, end, step)).to(wide)
    return (index * as_tensor(step, wide) + as_tensor(start, wide)).to(dtype)


@lowers("aten.arange.start")
def arange_start(start: Scalar, end: Scalar, dtype: DType | None = None, *_placement: object) -> Tensor:
    return arange(start, end, 1, dtype)


@lowers("aten.arange")
def arange_end(end: Scalar, dtype: DType | None = None, *_placement: object) -> Tensor:
    return arange(0, end, 1, dtype)


@lowers("aten.range.step")
def range_to_end(start: float, end: float, step: float = 1, dtype: DType | None = None, *_placement: object) -> Tensor:
    count = math.floor((end - start) / step) + 1
    return (positions(count).to(FLOAT64) * step + start).to(dtype or FLOAT32)


@lowers("aten.linspace", "aten.linspace.Tensor_Tensor", "aten.linspace.Tensor_Scalar", "aten.linspace.Scalar_Tensor")
def linspace(start: Scalar, end: Scalar, steps: Size, dtype: DType | None = None, *_placement: object) -> Tensor:
    dtype = dtype or FLOAT32
    first = convert(start, dtype)
    last = convert(end, dtype)
    return convert(_spaced(first, last, steps, FLOAT32 if dtype == FLOAT32 else FLOAT64), dtype)


@lowers("aten.logspace", "aten.logspace.Tensor_Tensor", "aten.logspace.Tensor_Scalar", "aten.logspace.Scalar_Tensor")
def logspace(
    start: Scalar, end: Scalar, steps: Size, base: float = 10.0, dtype: DType | None = None, *_placement: object
) -> Tensor:
    dtype = dtype or FLOAT32
    exponents = _spaced(convert(start, dtype), convert(end, dtype), steps, FLOAT64)
    return convert(op.Pow(base, exponents), dtype)


def _truncated(scalar: Scalar) -> Size:
    return scalar if isinstance(scalar, SymInt) else as_tensor(scalar, INT64).item()


def _count(start: Scalar, end: Scalar, step: Scalar) -> Size:
    if isinstance(start, int | float) and isinstance(end, int | float) and isinstance(step, int | float):
        return math.ceil((end - start) / step)
    count = (as_tensor(end, FLOAT64) - as_tensor(start, FLOAT64)) / as_tensor(step, FLOAT64)
    valid = (count >= 0) & (count < 2**63)
    check(valid, _WRONG_WAY)
    return op.Ceil(where(valid, count, 0)).to(INT64).item(low=0)


def _spaced(first: Tensor, last: Tensor, steps: Size, step_dtype: DType) -> Tensor:
    """Float64 values, each counted from the nearer end.

    Models truncate these to indices, so the last bit matters: the step is rounded as PyTorch rounds it.
    """
    step = ((last.to(step_dtype) - first.to(step_dtype)) / larger(steps - 1, 1)).to(FLOAT64)
    index = positions(steps).to(FLOAT64)
    from_first = first.to(FLOAT64) + step * index
    from_last = last.to(FLOAT64) + step * (index - (steps - 1))
    return where(index < larger(steps // 2, 1), from_first, from_last)
