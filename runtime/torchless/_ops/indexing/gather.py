"""Advanced indexing, `gather`, `index_select` and `take`: reading the elements that indices name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torchless._core.dtypes import BOOL, INT64, UINT8
from torchless._core.errors import InvalidProgramError
from torchless._ops.indexing.masks import true_positions
from torchless._ops.shape.views import atleast_1d, resized
from torchless._ops.support.arguments import axis_of, checked_indices
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, Tensor, as_tensor, broadcast_shapes, check, full, op, same_size, where

Indices = Sequence[Tensor | None]
"""The subscripts of `tensor[...]`: integer tensors, masks, and None for a whole dimension."""


@dataclass(frozen=True)
class Selection:
    """Advanced indexing, restated as one index into one dimension: the result is `merged.take(dim, positions)`."""

    merged: Tensor
    dim: int
    positions: Tensor
    order: list[int]
    """How the dimensions were permuted before the indexed ones were merged."""

    @classmethod
    def of(cls, tensor: Tensor, indices: Indices) -> "Selection":
        axes: list[int] = []
        axis = 0
        positions = None
        for index in indices:
            covered = range(axis, axis + (index.ndim if index is not None and is_mask(index) else 1))
            axis = covered.stop
            if index is not None:
                sizes = [tensor.shape[dim] for dim in covered]
                found = _positions(index, sizes)
                positions = found if positions is None else positions * math.prod(sizes) + found
                axes += covered
        if positions is None or not axes:
            raise InvalidProgramError("at least one dimension must be indexed")
        # Indexed dimensions that are not neighbours go to the front of the result.
        dim = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        others = [axis for axis in range(tensor.ndim) if axis not in axes]
        order = [*others[:dim], *axes, *others[dim:]]
        shape = [tensor.shape[axis] for axis in others]
        shape.insert(dim, math.prod(tensor.shape[axis] for axis in axes))
        return cls(tensor.permute(order).reshape(shape), dim, positions, order)

    def read(self) -> Tensor:
        return self.merged.take(self.dim, self.positions)

    def unmerge(self, merged: Tensor, shape: Sequence[Size]) -> Tensor:
        """Gives a tensor that is laid out like `merged` the original `shape`."""
        permuted = merged.reshape([shape[axis] for axis in self.order])
        return permuted.permute([self.order.index(axis) for axis in range(len(shape))])


@lowers(
    "aten.index.Tensor", "aten.index.Tensor_hacked_twin",
    "aten._unsafe_index.Tensor", "aten._unsafe_index.Tensor_hacked_twin",
)  # fmt: skip
def index(self: Tensor, indices: Indices) -> Tensor:
    return Selection.of(self, indices).read()


@lowers("aten._unsafe_masked_index")
def masked_index(self: Tensor, mask: Tensor, indices: Indices, fill: Scalar) -> Tensor:
    if self.numel == 0:
        self = full([1 if size == 0 else size for size in self.shape], fill, self.dtype)
    return where(mask, index(self, clamped(indices, self.shape)), as_tensor(fill, self.dtype))


@lowers("aten.index_select")
def index_select(self: Tensor, dim: int, index: Tensor) -> Tensor:
    dim = axis_of(dim, self.ndim)
    if self.ndim == 0:
        return index_select(atleast_1d(self), 0, index).reshape([])
    return self.take(dim, checked_indices(index.flatten(), self.shape[dim]))


@lowers("aten.gather")
def gather(self: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if index.numel == 0:  # then the ranks need not agree
        return full(index.shape, 0, self.dtype)
    dim = axis_of(dim, self.ndim)
    self = atleast_1d(self)
    positions = checked_indices(atleast_1d(index), self.shape[dim])
    return op.GatherElements(self, positions, axis=dim, shape=positions.shape).reshape(index.shape)


@lowers("aten.take")
def take(self: Tensor, index: Tensor) -> Tensor:
    return self.flatten().take(0, checked_indices(index, self.numel, negative=True))


@lowers("aten.take_along_dim")
def take_along_dim(self: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return gather(self.flatten(), 0, indices.flatten())
    dim = axis_of(dim, self.ndim)
    if self.ndim == 0:
        return gather(self, dim, indices)
    size = self.shape[dim]
    shape = broadcast_shapes(resized(self.shape, dim, 1), indices.shape)
    if size == 0 and 0 not in shape:
        raise InvalidProgramError("cannot take elements along a dimension of size 0")
    positions = op.Mod(indices, size).expand(shape)  # PyTorch wraps every index here, however large
    return op.GatherElements(self.expand(resized(shape, dim, size)), positions, axis=dim, shape=shape)


def is_mask(index: Tensor) -> bool:
    return index.dtype in (BOOL, UINT8)


def clamped(indices: Indices, shape: Sequence[Size]) -> Indices:
    """Integer indices, with those that are out of range moved to the nearest end."""
    return [
        None if index is None else op.Min(op.Max(index.to(INT64), -size), size - 1)
        for index, size in zip(indices, shape, strict=False)
    ]


def _positions(index: Tensor, sizes: Sequence[Size]) -> Tensor:
    """The row-major positions that an index or a mask selects in dimensions of these `sizes`."""
    if not is_mask(index):
        return checked_indices(index, sizes[0], negative=True)
    for found, size in zip(index.shape, sizes, strict=True):
        check(same_size(found, size), "the mask does not have the shape of what it indexes")
    return true_positions(index)
