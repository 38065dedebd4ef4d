"""Writing to the elements or slices that indices name. Where an index repeats, the last write wins."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torchless._core.dtypes import BOOL, INT64
from torchless._ops.indexing.gather import Indices, Selection, clamped, is_mask
from torchless._ops.indexing.scatter_reduce import scatter_elements, scatter_slices
from torchless._ops.shape.copies import convert, copy
from torchless._ops.shape.slicing import slice_extent, strided_positions
from torchless._ops.shape.views import along, atleast_1d, resized
from torchless._ops.support.arguments import axis_of, checked_indices, checked_position
from torchless._ops.support.registry import lowers
from torchless._trace import (
    Rows,
    Scalar,
    Size,
    Tensor,
    arange,
    as_tensor,
    check,
    concat,
    full,
    larger,
    op,
    same_size,
    smaller,
    where,
)


def replace_rows(self: Tensor, dim: int, indices: Tensor, values: Tensor, start: Size | None = None) -> Tensor:
    """`self` with `values` in place of the slices at `indices` (1-d int64, in range) along `dim`.

    `start` says that the indices are consecutive from there.
    """
    dim = axis_of(dim, self.ndim)
    count = indices.numel
    if 0 in (count, self.numel):
        return self
    values = values.to(self.dtype).expand(resized(self.shape, dim, count))
    size = self.shape[dim]
    outer = math.prod(self.shape[:dim])
    inner = math.prod(self.shape[dim + 1 :])
    if start is not None and (isinstance(start, int) or inner == 1):
        stop = start + count
        result = concat([self.narrow(dim, 0, start), values, self.narrow(dim, stop, size - stop)], dim)
    elif inner == 1:
        result = scatter_slices(self, dim, indices, values)
    else:
        # ScatterND writes rows from several threads, so rows that share an index must also share their values.
        are_distinct = start is not None or _are_distinct(indices)
        rows = values if are_distinct else values.take(dim, _last_uses(indices, size))
        targets = indices if outer == 1 else (arange(outer) * size).unsqueeze(1) + indices
        result = op.ScatterND(
            self.reshape([outer * size, inner]),
            targets.reshape([outer * count, 1]),
            rows.reshape([outer * count, inner]),
        ).reshape(self.shape)
    return replace(result, rows=Rows(self, dim, indices, values, start)).with_shape(result.shape)


@lowers("aten.select_scatter")
def select_scatter(self: Tensor, src: Tensor, dim: int, index: Size) -> Tensor:
    dim = axis_of(dim, self.ndim)
    position = checked_position(index, self.shape[dim])
    values = copy(self.take(dim, position), src).unsqueeze(dim)
    return replace_rows(self, dim, as_tensor(position, INT64).unsqueeze(0), values, position)


@lowers("aten.slice_scatter")
def slice_scatter(
    self: Tensor, src: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Tensor:
    dim = axis_of(dim, self.ndim)
    size = self.shape[dim]
    count = src.shape[dim]
    first, length = slice_extent(size, start, end, step)
    check(same_size(length, count), "the slice and its new values differ in length")
    if step != 1:
        return replace_rows(self, dim, checked_indices(arange(count) * step + first, size), src)
    if first != 0 and length != count:
        first = larger(smaller(first, size - count), 0)
    return replace_rows(self, dim, arange(count, first), src, first)


@lowers("aten.as_strided_scatter")
def as_strided_scatter(
    self: Tensor, src: Tensor, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None = None
) -> Tensor:
    offset = 0 if storage_offset is None else storage_offset
    return put(self, strided_positions(self.numel, size, stride, offset), src)


@lowers("aten.index_copy")
def index_copy(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    target = atleast_1d(self)
    dim = axis_of(dim, self.ndim)
    indices = checked_indices(index.flatten(), target.shape[dim])
    return replace_rows(target, dim, indices, source).reshape(self.shape)


@lowers("aten.index_fill.int_Scalar", "aten.index_fill.int_Tensor")
def index_fill(self: Tensor, dim: int, index: Tensor, value: Scalar) -> Tensor:
    target = atleast_1d(self)
    dim = axis_of(dim, self.ndim)
    chosen = put(full([target.shape[dim]], False, BOOL), index, full(index.shape, True, BOOL))
    return where(along(chosen, dim, target.ndim), convert(value, self.dtype), target).reshape(self.shape)


@lowers("aten.index_put", "aten.index_put.hacked_twin", "aten._unsafe_index_put", "aten._unsafe_index_put.hacked_twin")
def index_put(self: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]) and values.numel == 1 and not accumulate:
        axis, mask = given[0]
        mask = mask.to(BOOL).reshape([*self.shape[axis : axis + mask.ndim], *[1] * (self.ndim - axis - mask.ndim)])
        return where(mask, convert(values, self.dtype).reshape([]), self)
    selection = Selection.of(self, indices)
    merged = selection.merged
    dim = selection.dim
    positions = selection.positions.flatten()
    selected = selection.read()
    for size, selected_size in zip(reversed(values.shape), reversed(selected.shape), strict=False):
        if size != selected_size:  # Expand would broadcast a selection of one to the values
            check(size <= larger(selected_size, 1), "there are more values than the indices select")
    rows = copy(selected, values).reshape(resized(merged.shape, dim, positions.numel))
    if accumulate:
        return selection.unmerge(scatter_slices(merged, dim, positions, rows, "sum"), self.shape)
    return selection.unmerge(replace_rows(merged, dim, positions, rows), self.shape)


@lowers("aten._index_put_impl", "aten._index_put_impl.hacked_twin")
def index_put_impl(
    self: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    return index_put(self, indices, values, accumulate)


@lowers("aten._unsafe_masked_index_put_accumulate")
def masked_index_put_accumulate(self: Tensor, mask: Tensor, indices: Indices, values: Tensor) -> Tensor:
    return index_put(self, clamped(indices, self.shape), where(mask, values, 0), accumulate=True)


@lowers("aten.put")
def put(self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    positions = checked_indices(index.flatten(), self.numel, negative=True)
    flat = scatter_elements(self.flatten(), 0, positions, source.flatten(), "sum" if accumulate else None)
    return flat.reshape(self.shape)


def _are_distinct(indices: Tensor) -> bool:
    return indices.numel == 1 or (indices.data is not None and len(np.unique(indices.data)) == indices.numel)


def _last_uses(indices: Tensor, size: Size) -> Tensor:
    """For each index, where in `indices` it occurs for the last time."""
    return scatter_elements(full([size], 0, INT64), 0, indices, arange(indices.numel)).take(0, indices)
