"""Scattering element by element, and combining the values that land on the same element.

All of it is ScatterElements, which applies its updates in order. ScatterND's reductions race between threads.
"""

import math

from torchless._core.dtypes import BOOL, INT32, INT64, UINT8, DType, limits
from torchless._core.errors import InvalidProgramError
from torchless._ops.shape.copies import convert
from torchless._ops.shape.views import along, atleast_1d, resized
from torchless._ops.support.arguments import axis_of, checked_indices
from torchless._ops.support.promotion import compute_dtype
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Tensor, as_tensor, full, op, where

_ALIASES = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}
_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


@lowers("aten.scatter.src", "aten.scatter.reduce")
def scatter(self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str | None = None) -> Tensor:
    return scatter_reduce(self, dim, index, src, reduce)


@lowers("aten.scatter.value", "aten.scatter.value_reduce")
def scatter_value(self: Tensor, dim: int, index: Tensor, value: Scalar, reduce: str | None = None) -> Tensor:
    return scatter_reduce(self, dim, index, convert(value, self.dtype).expand(index.shape), reduce)


@lowers("aten.scatter_add")
def scatter_add(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter_reduce(self, dim, index, src, "sum")


@lowers("aten.scatter_reduce.two")
def scatter_reduce(
    self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str | None, include_self: bool = True
) -> Tensor:
    if index.numel == 0:  # then the ranks need not agree
        return self
    target = atleast_1d(self)
    index = atleast_1d(index)
    src = atleast_1d(src)
    dim = axis_of(dim, self.ndim)
    for axis, size in enumerate(index.shape):
        src = src.narrow(axis, 0, size)
    positions = checked_indices(index, target.shape[dim])
    return scatter_elements(target, dim, positions, src, reduce, include_self).reshape(self.shape)


@lowers("aten.index_add")
def index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Scalar = 1) -> Tensor:
    if alpha != 1:
        dtype = _working_dtype(self.dtype)
        source = source.to(dtype) * as_tensor(alpha, self.dtype).to(dtype)
    return index_reduce(self, dim, index, source, "sum")


@lowers("aten.index_reduce")
def index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    target = atleast_1d(self)
    dim = axis_of(dim, self.ndim)
    indices = checked_indices(index.flatten(), target.shape[dim])
    return scatter_slices(target, dim, indices, atleast_1d(source), reduce, include_self).reshape(self.shape)


def scatter_slices(
    self: Tensor, dim: int, indices: Tensor, values: Tensor, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    """Like `scatter_elements`, for whole slices at 1-d `indices`."""
    positions = along(indices, dim, self.ndim).expand(resized(self.shape, dim, indices.numel))
    return scatter_elements(self, dim, positions, values, reduce, include_self)


def scatter_elements(
    self: Tensor, dim: int, positions: Tensor, values: Tensor, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    """Scatters `values` to `positions`, which are in range and of one shape. Without `reduce`, the last value wins."""

    def scattered(target: Tensor, updates: Tensor, reduction: str | None = None) -> Tensor:
        return op.ScatterElements(target, positions, updates.to(target.dtype), axis=dim, reduction=reduction)

    if 0 in (positions.numel, self.numel):
        return self
    if reduce is None:
        return scattered(self, values)
    reduce = _ALIASES.get(reduce, reduce)
    if reduce not in _REDUCTIONS:
        raise InvalidProgramError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
    dtype = _working_dtype(self.dtype)
    start = self.to(dtype)
    values = values.to(dtype)
    if not include_self:
        start = scattered(start, full(positions.shape, _identity(reduce, start), dtype))
    result = scattered(start, values, _REDUCTIONS[reduce])
    if reduce in ("amax", "amin") and self.is_float:  # onnxruntime's comparisons lose NaN
        has_nan = scattered(op.IsNaN(start).to(UINT8), op.IsNaN(values), "max")
        result = where(has_nan.to(BOOL), math.nan, result)
    if reduce == "mean":
        counts = scattered(full(self.shape, include_self, INT64), full(positions.shape, 1, INT64), "add")
        result = _divided(result, op.Max(counts, 1))
    return result.to(self.dtype)


def _working_dtype(dtype: DType) -> DType:
    """onnxruntime lists ScatterElements for every dtype, but its reductions fail on bool and half precision."""
    return INT32 if dtype == BOOL else compute_dtype(dtype)


def _identity(reduce: str, like: Tensor) -> float:
    lowest, highest = (-math.inf, math.inf) if like.is_float else limits(like.dtype)
    return {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0)


def _divided(totals: Tensor, counts: Tensor) -> Tensor:
    """The mean of integers is rounded down."""
    if totals.is_float:
        return totals / counts.to(totals.dtype)
    totals = totals.to(INT64)
    return (totals - op.Mod(totals, counts)).truncated_div(counts)
