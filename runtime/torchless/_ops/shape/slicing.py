"""Views of part of a tensor: slices, windows and arbitrary strides."""

import math
from collections.abc import Sequence
from typing import NoReturn

from torchless._core.dtypes import INT64
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._ops.shape.views import along, atleast_1d, resized, unflatten
from torchless._ops.support.arguments import axis_of, checked_indices, checked_position, from_end
from torchless._ops.support.registry import lowers
from torchless._trace import Size, SymInt, Tensor, arange, bounds, check, full, larger, op, smaller

_END = 2**63 - 1
"""How both PyTorch and ONNX spell a slice that runs to the end."""


@lowers("aten.select.int", "aten.select_copy.int")
def select(self: Tensor, dim: int, index: Size) -> Tensor:
    dim = axis_of(dim, self.ndim)
    return self.take(dim, checked_position(index, self.shape[dim]))


@lowers("aten.slice.Tensor", "aten.slice_copy.Tensor")
def slice_(self: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1) -> Tensor:
    dim = axis_of(dim, self.ndim)
    first, length = slice_extent(self.shape[dim], start, end, step)
    if isinstance(first, int) and isinstance(step, int) and (isinstance(length, int) or length == self.shape[dim]):
        return self.narrow(dim, first, length, step)
    # ONNX clamps as Python does, so no size has to be computed at run time.
    limits = [0 if start is None else start, _END if end is None else end]
    shape: list[Size | None] = [*resized(self.shape, dim, length)]
    if any(bounds(limit)[0] == -math.inf for limit in limits):
        shape[dim] = None  # the limits come from data, about which only the file knows anything
    return op.Slice(self, limits[:1], limits[1:], [dim], [step], shape=shape)


def slice_extent(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """The first position and the length of `[start:end:step]`. An empty slice may start past the end."""
    if bounds(step)[1] < 1:
        raise InvalidProgramError(f"the step of a slice must be positive, not {step}")
    start = 0 if start is None else start
    end = None if end == _END else end
    first = larger(from_end(start, size), 0)
    stop = size if end is None else smaller(from_end(end, size), size)
    span = larger(stop - first, 0)
    # The bounds of `span` do not show that `[-1:]` or `[i:i + 1]` has one element at most.
    most = (0 if end is None else end) - start
    if isinstance(most, int) and most > 0:
        span = smaller(span, most)
    return first, (span + step - 1) // step


@lowers("aten.narrow", "aten.narrow.Tensor", "aten.narrow_copy")
def narrow(self: Tensor, dim: int, start: Size | Tensor, length: Size) -> Tensor:
    dim = axis_of(dim, self.ndim)
    size = self.shape[dim]
    first = from_end(start.item() if isinstance(start, Tensor) else start, size)
    for condition in (first >= 0, length >= 0, first + length <= size):
        check(condition, "the range does not lie within the dimension")
    return self.narrow(dim, larger(smaller(first, size - length), 0), length)


@lowers("aten.unfold", "aten.unfold_copy")
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if self.ndim == 0:
        return atleast_1d(self).narrow(0, 0, size)
    dim = axis_of(dimension, self.ndim)
    check(self.shape[dim] >= size, f"the dimension is shorter than a window of {size}")
    count = (self.shape[dim] - size) // step + 1
    if size == step:
        windows = unflatten(self.narrow(dim, 0, count * size), dim, [count, size])
    else:
        windows = self.take(dim, arange(count, step=step).unsqueeze(1) + arange(size))
    return windows.movedim(dim + 1, -1)


@lowers("aten.as_strided", "aten.as_strided_copy")
def as_strided(
    self: Tensor, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None = None
) -> Tensor:
    """Takes `self` in row-major order for the whole storage, which the functionalize pass ensures."""
    offset = 0 if storage_offset is None else storage_offset
    if all(count == 1 or stride[axis] == math.prod(size[axis + 1 :]) for axis, count in enumerate(size)):
        return narrow(self.flatten(), 0, offset, math.prod(size)).reshape(size)
    return self.flatten().take(0, strided_positions(self.numel, size, stride, offset))


@lowers("aten.sym_storage_offset")
def storage_offset_of(self: Tensor) -> Size:
    """Export asserts that a slice at a position from data has no negative offset. Any other use is refused."""

    def refuse() -> NoReturn:
        raise UnsupportedError("needs the storage offset of a view, which is not tracked")

    return SymInt.atom(("storage offset", self.value), refuse, low=0)


def strided_positions(storage: Size, size: Sequence[Size], stride: Sequence[Size], offset: Size) -> Tensor:
    """Where each element of a strided view lies in a storage of that many elements."""
    positions = full([], offset, INT64)
    for axis, (count, step) in enumerate(zip(size, stride, strict=True)):
        positions = positions + along(arange(count) * step, axis, len(size))
    return checked_indices(positions.with_shape(size), storage)
