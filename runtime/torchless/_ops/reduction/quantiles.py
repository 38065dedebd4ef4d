"""Medians, quantiles and modes, which are all found by sorting."""

import math

from torchless._core.dtypes import BOOL, INT64
from torchless._core.errors import UnsupportedError
from torchless._ops.pointwise.arithmetic import lerp
from torchless._ops.reduction import reductions
from torchless._ops.reduction.cumulative import cummax
from torchless._ops.reduction.sorting import argmax, sort
from torchless._ops.support.arguments import axes_of
from torchless._ops.support.lanes import (
    as_rows,
    neighbours,
    pick,
    positions,
    reduced_shape,
    require_elements,
    with_axis,
)
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, as_tensor, check, concat, full, op, smaller, where

_ROUNDINGS = {"lower": op.Floor, "higher": op.Ceil, "nearest": op.Round}


@lowers("aten.median.dim")
def median(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _median(self, dim, keepdim, skip_nan=False)


@lowers("aten.nanmedian.dim")
def nanmedian(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _median(self, dim, keepdim, skip_nan=True)


@lowers("aten.median")
def median_whole(self: Tensor) -> Tensor:
    return median(_nan_if_empty(self), 0)[0]


@lowers("aten.nanmedian")
def nanmedian_whole(self: Tensor) -> Tensor:
    return nanmedian(_nan_if_empty(self), 0)[0]


@lowers("aten.nanquantile", "aten.nanquantile.scalar")
def nanquantile(
    self: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, interpolation: str = "linear"
) -> Tensor:
    axes = axes_of(dim, self.ndim)
    require_elements(self, axes)
    fractions = as_tensor(q, self.dtype)
    valid = (fractions >= 0) & (fractions <= 1)
    check(valid, "q must be in the range [0, 1]")
    ordered = sort(as_rows(self, axes))[0]
    last = op.Max(_count_not_nan(ordered, -1) - 1, 0)
    ranks = where(valid, fractions, 0).flatten() * last.to(self.dtype)
    result = _interpolate(ordered, ranks, last, interpolation)
    return result.movedim(-1, 0).reshape([*fractions.shape, *reduced_shape(self, axes, keepdim)])


@lowers("aten.quantile", "aten.quantile.scalar")
def quantile(
    self: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, interpolation: str = "linear"
) -> Tensor:
    has_nan = reductions.any(op.IsNaN(self), dim, keepdim)
    return where(has_nan, math.nan, nanquantile(self, q, dim, keepdim, interpolation))


@lowers("aten.mode")
def mode(self: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The least of the commonest values, and the last place where it occurs."""
    lanes, axis = with_axis(self, dim)
    require_elements(lanes, [axis])
    ordered, order = sort(lanes, axis)
    place = positions(ordered, axis)
    earlier, later = neighbours(ordered, axis)
    starts = concat([full(reduced_shape(lanes, [axis], True), True, BOOL), earlier.ne(later)], axis)
    run_starts, _ = cummax(where(starts, place, 0), axis)
    best = argmax(place - run_starts, axis, True)
    shape = reduced_shape(self, [axis], keepdim)
    return pick(ordered, axis, best).reshape(shape), pick(order, axis, best).reshape(shape)


def _count_not_nan(lanes: Tensor, axis: int) -> Tensor:
    """How many elements of each lane are not NaN. Sorting puts these first."""
    return reductions.sum(lanes.eq(lanes), axis, True)


def _median(tensor: Tensor, dim: int, keepdim: bool, skip_nan: bool) -> tuple[Tensor, Tensor]:
    lanes, axis = with_axis(tensor, dim)
    require_elements(lanes, [axis])
    ordered, order = sort(lanes, axis)
    numbers = _count_not_nan(lanes, axis)
    rank = (numbers - 1).truncated_div(2)
    if not skip_nan:
        rank = where(numbers < lanes.shape[axis], numbers, rank)
    shape = reduced_shape(tensor, [axis], keepdim)
    return pick(ordered, axis, rank).reshape(shape), pick(order, axis, rank).reshape(shape)


def _nan_if_empty(tensor: Tensor) -> Tensor:
    """The flattened tensor, or a single NaN if it is empty."""
    filler = as_tensor([math.nan], tensor.dtype)
    return concat([tensor.flatten(), filler.narrow(0, 0, 1 - smaller(tensor.numel, 1))], 0)


def _interpolate(ordered: Tensor, ranks: Tensor, last: Tensor, interpolation: str) -> Tensor:
    def at(whole: Tensor) -> Tensor:
        return pick(ordered, -1, op.Min(whole.to(INT64), last))  # a float32 rank can round up past the end

    if interpolation in _ROUNDINGS:
        return at(_ROUNDINGS[interpolation](ranks))
    if interpolation not in ("linear", "midpoint"):
        raise UnsupportedError(f"interpolation={interpolation!r} is not known")
    weight = ranks - op.Floor(ranks) if interpolation == "linear" else as_tensor(0.5, ranks.dtype)
    return lerp(at(op.Floor(ranks)), at(op.Ceil(ranks)), weight)
