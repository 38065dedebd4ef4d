"""Finite differences and the trapezoidal rule."""

from collections.abc import Sequence

from torchless._core.dtypes import BOOL, FLOAT32, FLOATS
from torchless._ops.pointwise.arithmetic import add, mul
from torchless._ops.reduction import reductions
from torchless._ops.reduction.cumulative import cumsum
from torchless._ops.support.arguments import axis_of, per_axis
from torchless._ops.support.lanes import Dims, neighbours, reduced_shape
from torchless._ops.support.promotion import compute_dtype, exact, result_type
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, Tensor, as_tensor, check, concat, full, smaller


@lowers("aten.diff", promote=exact("self", "prepend", "append"))
def diff(
    self: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    if n == 0:
        return self
    result = concat([part for part in (prepend, self, append) if part is not None], dim)
    for _ in range(n):
        earlier, later = _pairs(result, dim)
        result = later ^ earlier if self.dtype == BOOL else later - earlier
    return result


@lowers("aten.trapezoid.x", "aten.trapz.x")
def trapezoid(y: Tensor, x: Tensor, dim: int = -1) -> Tensor:
    axis = axis_of(dim, y.ndim)
    if y.shape[axis] == 0:
        return full(reduced_shape(y, [axis], False), 0, y.dtype)
    return _times(reductions.sum(_doubled_areas(y, x, axis), axis), 0.5)


@lowers("aten.trapezoid.dx", "aten.trapz.dx")
def even_trapezoid(y: Tensor, dx: Scalar = 1, dim: int = -1) -> Tensor:
    axis = axis_of(dim, y.ndim)
    if y.shape[axis] == 0:
        return full(reduced_shape(y, [axis], False), 0, y.dtype)
    ends = add(y.narrow(axis, 0, 1), y.narrow(axis, y.shape[axis] - 1, 1))
    return _times(add(reductions.sum(y, axis), _times(reductions.sum(ends, axis), -0.5)), dx)


@lowers("aten.cumulative_trapezoid.x")
def cumulative_trapezoid(y: Tensor, x: Tensor, dim: int = -1) -> Tensor:
    axis = axis_of(dim, y.ndim)
    return _times(cumsum(_doubled_areas(y, x, axis), axis), 0.5)


@lowers("aten.cumulative_trapezoid.dx")
def even_cumulative_trapezoid(y: Tensor, dx: Scalar = 1, dim: int = -1) -> Tensor:
    return cumsum(_times(_times(add(*_pairs(y, dim)), 0.5), dx), dim)


@lowers(
    "aten.gradient.scalarint", "aten.gradient.scalararray", "aten.gradient.scalarrayint",
    "aten.gradient.scalarrayarray", "aten.gradient.tensorarrayint", "aten.gradient.tensorarray",
)  # fmt: skip
def gradient(
    self: Tensor, spacing: Scalar | Sequence[Scalar] | None = None, dim: Dims = None, edge_order: int = 1
) -> list[Tensor]:
    dims = range(self.ndim) if dim is None else per_axis(dim, 1)
    steps = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(dims)
    return [_derivative(self, step, axis_of(dim, self.ndim), edge_order) for step, dim in zip(steps, dims, strict=True)]


@lowers("aten.gradient.array")
def unit_gradient(self: Tensor, dim: Dims, edge_order: int = 1) -> list[Tensor]:
    return gradient(self, None, dim, edge_order)


def _pairs(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each element along `dim` but the last, and each but the first."""
    return neighbours(tensor, dim, smaller(tensor.shape[dim], 1))


def _times(tensor: Tensor, factor: Scalar) -> Tensor:
    """`tensor * factor` as a float."""
    dtype = tensor.dtype if tensor.is_float else FLOAT32
    return (tensor.to(compute_dtype(dtype)) * as_tensor(factor, compute_dtype(dtype))).to(dtype)


def _lined_up(coordinates: Tensor, axis: int, rank: int) -> Tensor:
    """A vector turned to lie along `axis`, or any other tensor given at least `rank` dimensions."""
    if coordinates.ndim == 1:
        return coordinates.reshape([coordinates.numel if index == axis else 1 for index in range(rank)])
    return coordinates.reshape([*[1] * (rank - coordinates.ndim), *coordinates.shape])


def _doubled_areas(y: Tensor, x: Tensor, axis: int) -> Tensor:
    """Twice the area of each trapezoid."""
    return mul(add(*_pairs(y, axis)), diff(_lined_up(x, axis, y.ndim), 1, axis))


def _derivative(samples: Tensor, spacing: Scalar, axis: int, edge_order: int) -> Tensor:
    """The derivative along `axis`. `spacing` is the distance between samples, or a vector of their coordinates."""
    promoted = result_type(samples, spacing)
    dtype = promoted if promoted in FLOATS else FLOAT32
    y = samples.to(compute_dtype(dtype))
    x = as_tensor(spacing, compute_dtype(dtype))
    length = y.shape[axis]
    check(length > edge_order, f"needs at least {edge_order + 1} samples along each dimension")
    gaps = diff(_lined_up(x, axis, y.ndim), 1, axis) if x.ndim else x

    def gap(start: Size, count: Size = 1) -> Tensor:
        return gaps.narrow(axis, start, count) if x.ndim else x

    def secant(start: Size, count: Size, span: int) -> Tensor:
        return (y.narrow(axis, start + span, count) - y.narrow(axis, start, count)) / (gap(start) * span)

    def parabola(start: Size, count: Size, node: int) -> Tensor:
        """The slope, at one of its three nodes, of the parabola through three consecutive samples."""
        before = gap(start, count)
        after = gap(start + 1, count)
        shift = (before * -2, as_tensor(0, y.dtype), after * 2)[node]
        first, middle, last = (y.narrow(axis, start + index, count) for index in range(3))
        return (
            first * ((shift - after) / (before * (before + after)))
            + middle * ((after - before - shift) / (before * after))
            + last * ((shift + before) / (after * (before + after)))
        )

    inner = parabola(0, length - 2, 1) if x.ndim else secant(0, length - 2, 2)
    if edge_order == 1:
        return concat([secant(0, 1, 1), inner, secant(length - 2, 1, 1)], axis).to(dtype)
    return concat([parabola(0, 1, 0), inner, parabola(length - 3, 1, 2)], axis).to(dtype)
