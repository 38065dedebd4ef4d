"""Views that reshape, permute or broadcast. No value is ever written to, so a view and its `_copy` form are one."""

import math
from collections.abc import Sequence

from torchless._core.dtypes import BOOL
from torchless._core.errors import InvalidProgramError
from torchless._ops.support.arguments import axes_of, axis_of
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, arange, as_tensor, bounds, broadcast, check, same_size


@lowers("aten.view", "aten.view_copy", "aten._unsafe_view", "aten._reshape_copy")
def view(self: Tensor, size: Sequence[Size]) -> Tensor:
    return self.reshape(size)


@lowers("aten.reshape")
def reshape(self: Tensor, shape: Sequence[Size]) -> Tensor:
    return self.reshape(shape)


@lowers("aten._reshape_alias", "aten._reshape_alias_copy")
def reshape_alias(self: Tensor, size: Sequence[Size], stride: Sequence[Size]) -> Tensor:
    return self.reshape(size)


@lowers("aten.reshape_as", "aten.view_as")
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    return self.reshape(other.shape)


@lowers("aten.flatten.using_ints", "aten.ravel")
def flatten(self: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first = axis_of(start_dim, self.ndim)
    stop = axis_of(end_dim, self.ndim) + 1
    return self.reshape([*self.shape[:first], math.prod(self.shape[first:stop]), *self.shape[stop:]])


@lowers("aten.unflatten.int")
def unflatten(self: Tensor, dim: int, sizes: Sequence[Size]) -> Tensor:
    dim = axis_of(dim, self.ndim)
    given = math.prod(size for size in sizes if size != -1)
    sizes = [self.shape[dim] // given if size == -1 else size for size in sizes]
    return self.reshape([*self.shape[:dim], *sizes, *self.shape[dim + 1 :]])


@lowers(
    "aten.squeeze", "aten.squeeze.dim", "aten.squeeze.dims",
    "aten.squeeze_copy", "aten.squeeze_copy.dim", "aten.squeeze_copy.dims",
)  # fmt: skip
def squeeze(self: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    for axis in reversed([] if dim == [] else axes_of(dim, self.ndim)):
        # Export assumes that a varying size is at least 2, so to it `x[:1]` has size 1 and `x` itself does not.
        if bounds(self.shape[axis])[1] == 1:
            self = self.squeeze(axis)
            continue
        is_one = same_size(self.shape[axis], 1)
        if is_one is not False:  # PyTorch would give another rank
            message = f"dimension {axis} is 1 in this call, but was not at export; squeeze only fixed dimensions"
            check(~as_tensor(is_one, BOOL), message)
    return self


@lowers("aten.unsqueeze", "aten.unsqueeze_copy")
def unsqueeze(self: Tensor, dim: int) -> Tensor:
    return self.unsqueeze(axis_of(dim, self.ndim + 1))


@lowers("aten.atleast_1d")
def atleast_1d(self: Tensor) -> Tensor:
    return with_rank(self, 1)


@lowers("aten.atleast_2d")
def atleast_2d(self: Tensor) -> Tensor:
    return with_rank(self, 2)


@lowers("aten.atleast_3d")
def atleast_3d(self: Tensor) -> Tensor:
    return self if self.ndim >= 3 else atleast_2d(self).unsqueeze(2)


@lowers("aten.atleast_1d.Sequence")
def each_atleast_1d(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [atleast_1d(tensor) for tensor in tensors]


@lowers("aten.atleast_2d.Sequence")
def each_atleast_2d(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [atleast_2d(tensor) for tensor in tensors]


@lowers("aten.atleast_3d.Sequence")
def each_atleast_3d(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [atleast_3d(tensor) for tensor in tensors]


@lowers("aten.permute", "aten.permute_copy")
def permute(self: Tensor, dims: Sequence[int]) -> Tensor:
    return self.permute([axis_of(dim, self.ndim) for dim in dims])


@lowers("aten.transpose.int", "aten.transpose_copy.int", "aten.swapdims")
def transpose(self: Tensor, dim0: int, dim1: int) -> Tensor:
    return self.transpose(dim0, dim1) if self.ndim else self


@lowers("aten.swapaxes")
def swapaxes(self: Tensor, axis0: int, axis1: int) -> Tensor:
    return transpose(self, axis0, axis1)


@lowers("aten.t", "aten.t_copy", "aten.numpy_T", "aten.numpy_T.a", "aten.matrix_H", "aten.matrix_H.a")
def reverse_dims(self: Tensor) -> Tensor:
    return self.permute(range(self.ndim)[::-1])


@lowers("aten.mT", "aten.mT.a", "aten.mH", "aten.mH.a", "aten.adjoint")
def transpose_matrices(self: Tensor) -> Tensor:
    return transpose(self, -2, -1)


@lowers("aten.movedim.int", "aten.movedim.intlist", "aten.moveaxis.int", "aten.moveaxis.intlist")
def movedim(self: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    def as_axes(dims: int | Sequence[int]) -> list[int]:
        return [axis_of(dim, self.ndim) for dim in ([dims] if isinstance(dims, int) else dims)]

    sources = as_axes(source)
    destinations = as_axes(destination)
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(self.ndim) if axis not in sources)
    return self.permute([moved[axis] if axis in moved else next(others) for axis in range(self.ndim)])


@lowers("aten.expand", "aten.expand_copy", "aten.broadcast_to")
def expand(self: Tensor, size: Sequence[Size], implicit: bool = False) -> Tensor:
    return self.expand([self.shape[axis] if new == -1 else new for axis, new in enumerate(size, -len(size))])


@lowers("aten.expand_as")
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    return self.expand(other.shape)


@lowers("aten.broadcast_tensors")
def broadcast_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    return broadcast(*tensors)


@lowers("aten.meshgrid", "aten.meshgrid.indexing")
def meshgrid(tensors: Sequence[Tensor], indexing: str = "ij") -> list[Tensor]:
    if indexing not in ("ij", "xy"):
        raise InvalidProgramError(f"indexing must be 'ij' or 'xy', not {indexing!r}")
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [tensors[axis].numel for axis in axes]
    return [along(tensor, axis, len(axes)).expand(shape) for tensor, axis in zip(tensors, axes, strict=True)]


@lowers("torchless.positions")
def positions(self: Tensor) -> Tensor:
    """The row-major position of each element."""
    return arange(self.numel).reshape(self.shape)


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Adds leading dimensions of size 1 until there are at least `rank`."""
    return tensor.reshape([*[1] * (rank - tensor.ndim), *tensor.shape])


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector` laid along one of `rank` dimensions, ready to broadcast over the others."""
    return vector.reshape([vector.numel if dim == axis else 1 for dim in range(rank)])


def resized(shape: Sequence[Size], axis: int, *sizes: Size) -> list[Size]:
    """`shape` with `sizes` in the place of one axis, which is not negative."""
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]
