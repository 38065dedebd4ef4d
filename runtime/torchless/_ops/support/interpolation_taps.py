"""Resampling along one axis, as a weighted sum of the elements near each new position.

Coordinates are rounded step by step as PyTorch's CPU kernels round them, since that decides which elements are read.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torchless._core.dtypes import FLOAT32, FLOAT64, INT64, UINT8, DType
from torchless._ops.support.sliding_windows import extended, take_or_fill
from torchless._trace import Size, Tensor, arange, as_tensor, larger, op, same_size, where


@dataclass(frozen=True)
class Filter:
    """An interpolation kernel, which is zero beyond `radius` elements."""

    radius: int
    weight: Callable[[Tensor], Tensor]
    """The weight of an element at a given distance, which is never negative."""
    antialias: bool = False


def _triangle(distance: Tensor) -> Tensor:
    return op.Max(1 - distance, 0)


def _cubic(a: float) -> Callable[[Tensor], Tensor]:
    """Keys's cubic convolution kernel, with the coefficient `a`."""

    def weight(x: Tensor) -> Tensor:
        near = (x * (a + 2) - (a + 3)) * x * x + 1
        far = (((x - 5) * x + 8) * x - 4) * a
        return where(x < 1, near, where(x < 2, far, 0))

    return weight


def _lanczos(distance: Tensor) -> Tensor:
    angle = distance * math.pi
    lobes = op.Sin(angle) * op.Sin(angle / 3) * 3 / (angle * angle)
    return where(distance.eq(0), 1, where(distance < 3, lobes, 0))


LINEAR = Filter(1, _triangle)
CUBIC = Filter(2, _cubic(-0.75))
ANTIALIASED_LINEAR = Filter(1, _triangle, antialias=True)
ANTIALIASED_CUBIC = Filter(2, _cubic(-0.5), antialias=True)
LANCZOS = Filter(3, _lanczos, antialias=True)


@dataclass(frozen=True)
class Axis:
    """An axis of `size` elements that becomes one of `count`. A `scale` takes the place of their ratio."""

    size: Size
    count: Size
    scale: float | None
    align_corners: bool = False

    def step(self, dtype: DType) -> Tensor:
        """The distance between new positions, measured in old elements."""
        if self.align_corners:
            return where(same_size(self.count, 1), 0, as_tensor(self.size - 1, dtype) / larger(self.count - 1, 1))
        return as_tensor(1 / self.scale, dtype) if self.scale else as_tensor(self.size, dtype) / self.count


def resample(input: Tensor, dim: int, axis: Axis, filter: Filter) -> Tensor:
    """Resizes dimension `dim` of a float32, float64 or uint8 input."""
    dtype = FLOAT64 if input.dtype == UINT8 else input.dtype
    # All but the cubic filter on floats leave an axis alone if its size stays, whatever the scale.
    unchanged = same_size(axis.size, axis.count) if filter != CUBIC or input.dtype == UINT8 else False
    if unchanged is True:
        return input
    taps = _antialiased_taps if filter.antialias else _plain_taps
    positions, weights = taps(axis, filter, dtype)
    # Spare taps read a zero past the end, since no weight would cancel an infinity.
    padded = extended(input, dim, 0) if filter.antialias else input
    sum_taps = _fixed_point_sum if input.dtype == UINT8 else _weighted_sum
    result = sum_taps(padded, dim, positions, weights)
    if unchanged is False or axis.scale is None or axis.align_corners:
        return result
    return where(unchanged, take_or_fill(input, dim, arange(axis.count), 0), result)


def _plain_taps(axis: Axis, filter: Filter, dtype: DType) -> tuple[Tensor, Tensor]:
    """The positions that each new element reads and their weights, both [taps, count]. The ends are repeated."""
    index = arange(axis.count).to(dtype)
    step = axis.step(dtype)
    centre = index * step if axis.align_corners else (index + 0.5) * step - 0.5
    if filter.radius == 1:
        centre = op.Max(centre, 0)
    left = op.Min(op.Floor(centre.to(FLOAT32)).to(dtype), axis.size - 1)
    offsets = arange(2 * filter.radius, 1 - filter.radius).unsqueeze(1)
    weights = filter.weight(abs(offsets.to(dtype) - op.Clip(centre - left, 0, 1)))
    return op.Clip(left.to(INT64) + offsets, 0, axis.size - 1), weights


def _antialiased_taps(axis: Axis, filter: Filter, dtype: DType) -> tuple[Tensor, Tensor]:
    """Like `_plain_taps`, antialiased as in Pillow: shrinking widens the filter, and taps outside are left out."""
    step = axis.step(dtype)
    filter_scale = op.Max(step, 1)
    centre = (arange(axis.count).to(dtype) + 0.5) * step
    reach = filter_scale * filter.radius
    first = op.Max((centre - reach + 0.5).to(INT64), 0)
    end = op.Min((centre + reach + 0.5).to(INT64), axis.size)
    positions = first + arange(_most_taps(axis, filter)).unsqueeze(1)
    weights = where(positions < end, filter.weight(abs(positions.to(dtype) - centre + 0.5) / filter_scale), 0)
    total = op.ReduceSum(weights, [0])
    return where(positions < end, positions, axis.size), weights / where(total.eq(0), 1, total)


def _most_taps(axis: Axis, filter: Filter) -> Size:
    if axis.scale and not axis.align_corners:
        return math.ceil(2 * filter.radius * max(1 / axis.scale, 1)) + 1
    return larger(2 * filter.radius * axis.size // larger(axis.count - 1, 1), 2 * filter.radius) + 2


def _weighted_sum(input: Tensor, dim: int, positions: Tensor, weights: Tensor) -> Tensor:
    weights = weights.reshape([*weights.shape, *[1] * (input.ndim - dim - 1)])
    return op.ReduceSum(input.take(dim, positions) * weights, [dim], keepdims=False)


def _fixed_point_sum(input: Tensor, dim: int, positions: Tensor, weights: Tensor) -> Tensor:
    """PyTorch resamples bytes with one int16 weight for each element, given as many fractional bits as fit."""
    shared = op.ReduceSum(where(positions.unsqueeze(1).eq(positions), weights, 0), [1], keepdims=False)
    repeated = positions.eq(take_or_fill(positions, 0, arange(positions.shape[0], -1), -1))
    weights = where(repeated, 0, shared)
    units = as_tensor([2.0**bits for bits in range(23)], FLOAT64)
    fits_int16 = op.ReduceMax(weights, keepdims=False) * units + 0.5 < 2**15
    unit = op.ReduceMax(where(fits_int16, units, 1), keepdims=False)
    rounded = op.Sign(weights) * op.Floor(abs(weights) * unit + 0.5)
    total = _weighted_sum(input.to(FLOAT64), dim, positions, rounded)
    return op.Clip(op.Floor(total / unit + 0.5), 0, 255).to(UINT8)
