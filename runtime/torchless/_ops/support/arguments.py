"""Helpers that apply ATen's conventions for dims, indices and per-axis settings."""

from collections.abc import Sequence
from typing import TypeVar, overload

from torchless._core.dtypes import INT64
from torchless._core.errors import InvalidProgramError
from torchless._trace import Size, Tensor, as_tensor, bounds, check, where

_T = TypeVar("_T")


def axis_of(dim: int, rank: int) -> int:
    """`dim` counted from the front. A 0-d tensor accepts 0 and -1."""
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise InvalidProgramError(f"dim {dim} is out of range for {rank} dimensions")
    return dim % rank


def axes_of(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """The sorted axes that a reduction covers: all of them for None or an empty list, and none of a 0-d tensor."""
    chosen = [dims] if isinstance(dims, int) else (dims or range(rank))
    return sorted(axis_of(dim, rank) for dim in chosen) if rank else []


@overload
def per_axis(setting: Sequence[_T], count: int) -> list[_T]: ...
@overload
def per_axis(setting: _T | Sequence[_T], count: int) -> list[_T]: ...
def per_axis(setting: _T | Sequence[_T], count: int) -> list[_T]:
    """A stride, padding or the like as a list of `count` values. A single value stands for every axis."""
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    return values * count if len(values) == 1 else values


def from_end(index: Size, size: Size) -> Size:
    """`index`, with a negative one counted back from `size`."""
    negative = index < 0
    if isinstance(negative, bool):
        return index + size if negative else index
    return where(negative, as_tensor(index + size, INT64), index).item()


def checked_position(index: Size, size: Size) -> Size:
    """One index, which may be negative, as a position in `[0, size)`. Anything else fails the call."""
    position = from_end(index, size)
    if bounds(position)[0] >= 0 and bounds(size - position)[0] > 0:
        return position
    return checked_indices(as_tensor(position, INT64), size).item(low=0)


def checked_indices(indices: Tensor, size: Size, negative: bool = False) -> Tensor:
    """`indices` as int64 in `[0, size)`. One out of range fails the call, and is replaced by 0 meanwhile.

    With `negative`, those down to `-size` count from the end.
    """
    indices = indices.to(INT64)
    if indices.data is not None and isinstance(size, int):
        data = indices.data + size * (indices.data < 0) if negative else indices.data
        if ((data >= 0) & (data < size)).all():
            return as_tensor(data, INT64)
    elif indices.data is not None and indices.data.size and not indices.data.any():
        check(size > 0, "an index is out of range")
        return indices  # They stay a constant, which is how a KV cache's position is recognised.
    if negative:
        indices = where(indices < 0, indices + size, indices)
    valid = (indices >= 0) & (indices < size)
    check(valid, "an index is out of range" + (f" for size {size}" if isinstance(size, int) else ""))
    return where(valid, indices, 0)
