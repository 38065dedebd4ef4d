"""Histograms and `bincount`."""

import math
from collections.abc import Sequence

from torchless._core.dtypes import FLOAT32, FLOAT64, INT64
from torchless._core.errors import InvalidProgramError
from torchless._ops.indexing.searching import searchsorted
from torchless._ops.reduction import reductions
from torchless._ops.reduction.calculus import diff
from torchless._ops.shape.ranges import linspace
from torchless._ops.support.promotion import compute_dtype
from torchless._ops.support.registry import lowers
from torchless._trace import (
    Scalar,
    Size,
    Tensor,
    as_tensor,
    check,
    concat,
    full,
    op,
    size_vector,
    smaller,
    static,
    where,
)


@lowers("aten.bincount")
def bincount(self: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Tensor:
    check(self.to(INT64) >= 0, "the values must not be negative")
    bins = op.Max(self.to(INT64), 0)
    length = reductions.amax(concat([bins + 1, size_vector([minlength])], 0)).item(low=0)
    if weights is None:
        return _sum_by_bin(bins, full(bins.shape, 1, INT64), length)
    return _sum_by_bin(bins, weights.to(FLOAT32 if weights.dtype == FLOAT32 else FLOAT64), length)


@lowers("aten.histc")
def histc(self: Tensor, bins: int = 100, min: Scalar = 0, max: Scalar = 0) -> Tensor:
    values = self.flatten().to(compute_dtype(self.dtype) if self.is_float else FLOAT64)
    low = as_tensor(min, values.dtype)
    high = as_tensor(max, values.dtype)
    if not (isinstance(min, int | float) and isinstance(max, int | float) and min != max):
        least, most = _extent(values, low, high)
        is_unset = low.eq(high)
        low = where(is_unset, least, low)
        high = where(is_unset, most, high)
    low, high = _nonempty_range(low, high, 1)
    inside = (values >= low) & (values <= high)
    index = op.Clip(((values - low) * bins / (high - low)).to(INT64), 0, bins - 1)
    return _sum_by_bin(index, inside.to(INT64), bins).to(self.dtype)


@lowers("aten.histogram.bin_ct")
def histogram(
    self: Tensor,
    bins: int = 100,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> list[Tensor]:
    return histogramdd(self.reshape([self.numel, 1]), bins, range, weight, density)


@lowers("aten.histogram.bins_tensor")
def histogram_by_edges(self: Tensor, bins: Tensor, weight: Tensor | None = None, density: bool = False) -> list[Tensor]:
    return histogramdd(self.reshape([self.numel, 1]), [bins], None, weight, density)


@lowers("aten.histogramdd", "aten.histogramdd.int_bins", "aten.histogramdd.TensorList_bins")
def histogramdd(
    self: Tensor,
    bins: int | Sequence[int | Tensor],
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> list[Tensor]:
    edges = bin_edges(self, [bins] * static(self.shape[-1]) if isinstance(bins, int) else bins, range)
    return [counts_between(self, edges, weight, density), *edges]


@lowers("aten._histogramdd_from_bin_cts")
def counts_in_even_bins(
    self: Tensor,
    bins: Sequence[int],
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Tensor:
    return histogramdd(self, bins, range, weight, density)[0]


@lowers("aten._histogramdd_bin_edges")
def bin_edges(
    self: Tensor,
    bins: Sequence[int | Tensor],
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> list[Tensor]:
    _require_coordinates(self, len(bins))

    def even_edges(axis: int, count: int) -> Tensor:
        ends = range[2 * axis : 2 * axis + 2] if range else (0, 1)
        low, high = (as_tensor(end, self.dtype) for end in ends)
        if not range:
            low, high = _extent(self.take(-1, axis).flatten(), low, high)
        return linspace(*_nonempty_range(low, high, 0.5), count + 1, self.dtype)

    return [given if isinstance(given, Tensor) else even_edges(axis, given) for axis, given in enumerate(bins)]


@lowers("aten._histogramdd_from_bin_tensors")
def counts_between(self: Tensor, bins: Sequence[Tensor], weight: Tensor | None = None, density: bool = False) -> Tensor:
    """A bin includes its left edge, and the last one its right edge too."""
    _require_coordinates(self, len(bins))
    dtype = compute_dtype(self.dtype)
    shape = [edges.numel - 1 for edges in bins]
    amounts = full([math.prod(self.shape[:-1])], 1, FLOAT64) if weight is None else weight.flatten().to(FLOAT64)
    cells = as_tensor(0, INT64)
    volumes = as_tensor(1, dtype)
    for axis, (edges, count) in enumerate(zip(bins, shape, strict=True)):
        values = self.take(-1, axis).flatten()
        amounts = where((values >= edges.take(0, 0)) & (values <= edges.take(0, count)), amounts, 0)
        cells = cells * count + op.Clip(searchsorted(edges, values, right=True) - 1, 0, count - 1)
        volumes = volumes.unsqueeze(-1) * diff(edges.to(dtype))
    counts = _sum_by_bin(cells, amounts, math.prod(shape)).reshape(shape).to(dtype)
    return (counts / reductions.sum(counts) / volumes if density else counts).to(self.dtype)


def _require_coordinates(points: Tensor, count: int) -> None:
    if isinstance(points.shape[-1], int) and points.shape[-1] != count:
        raise InvalidProgramError(f"there are bins for {count} dimensions, but the points have {points.shape[-1]}")


def _sum_by_bin(bins: Tensor, amounts: Tensor, length: Size) -> Tensor:
    zeros = full([length], 0, amounts.dtype)
    return zeros if bins.numel == 0 else op.ScatterElements(zeros, bins, amounts, axis=0, reduction="add")


def _extent(values: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest of a vector, or `low` and `high` if it is empty."""
    missing = 1 - smaller(values.numel, 1)
    least, most = (concat([values, end.unsqueeze(0).narrow(0, 0, missing)], 0) for end in (low, high))
    return reductions.amin(least), reductions.amax(most)


def _nonempty_range(low: Tensor, high: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """The range, with a margin on each side if it is a single point."""
    check((low > -math.inf) & (low <= high) & (high < math.inf), "the range must be finite and not reversed")
    slack = low.eq(high).to(low.dtype) * margin
    return low - slack, high + slack
