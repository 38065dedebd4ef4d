"""Cutting a tensor into several. Export fixes the number of pieces, even where their sizes vary."""

import itertools
from collections.abc import Sequence

from torchless._ops.shape.slicing import slice_
from torchless._ops.shape.views import resized
from torchless._ops.support.arguments import axis_of
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, check, larger, op, recorded_shapes, same_size, smaller


@lowers("aten.split_with_sizes", "aten.split_with_sizes_copy", "aten.unsafe_split_with_sizes", "aten.split")
def split_with_sizes(self: Tensor, split_sizes: Sequence[Size], dim: int = 0) -> list[Tensor]:
    dim = axis_of(dim, self.ndim)
    if self.data is None and len(split_sizes) > 1:  # Split rejects sizes that are negative or do not add up
        shapes = [resized(self.shape, dim, size) for size in split_sizes]
        return op.several("Split", self, split_sizes, axis=dim, shapes=shapes)
    for condition in (same_size(sum(split_sizes), self.shape[dim]), *(size >= 0 for size in split_sizes)):
        check(condition, "the sizes of the pieces do not add up to that of the dimension")
    starts = itertools.accumulate(split_sizes, initial=0)
    return [self.narrow(dim, start, size) for start, size in zip(starts, split_sizes, strict=False)]


@lowers("aten.split.Tensor", "aten.split_copy.Tensor", "aten.unsafe_split.Tensor", "aten.split.sizes")
def split(self: Tensor, split_size: Size | Sequence[Size], dim: int = 0) -> list[Tensor]:
    if isinstance(split_size, Sequence):
        return split_with_sizes(self, split_size, dim)
    size = self.shape[axis_of(dim, self.ndim)]
    needed = larger((size + split_size - 1) // larger(split_size, 1), 1)
    count = _fixed_count(needed)
    return split_with_sizes(self, _even_sizes(size, split_size, count), dim)


@lowers("aten.chunk", "aten.unsafe_chunk")
def chunk(self: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    size = self.shape[axis_of(dim, self.ndim)]
    piece_size = (size + chunks - 1) // chunks
    # An empty dimension gives every chunk that was asked for.
    has_elements = smaller(size, 1)
    count = _fixed_count((size + piece_size - 1) // larger(piece_size, 1) * has_elements + chunks * (1 - has_elements))
    return split_with_sizes(self, _even_sizes(size, piece_size, count), dim)


@lowers("aten.unbind.int", "aten.unbind_copy.int")
def unbind(self: Tensor, dim: int = 0) -> list[Tensor]:
    dim = axis_of(dim, self.ndim)
    return [piece.squeeze(dim) for piece in split_with_sizes(self, [1] * _fixed_count(self.shape[dim]), dim)]


@lowers("aten.tensor_split.sections")
def split_into(self: Tensor, sections: Size, dim: int = 0) -> list[Tensor]:
    size = self.shape[axis_of(dim, self.ndim)]
    count = _fixed_count(sections)
    return split_with_sizes(self, [(size + count - 1 - piece) // count for piece in range(count)], dim)


@lowers("aten.tensor_split.indices")
def split_at(self: Tensor, indices: Sequence[Size], dim: int = 0) -> list[Tensor]:
    return [slice_(self, dim, start, end) for start, end in itertools.pairwise([None, *indices, None])]


@lowers("aten.tensor_split.tensor_indices_or_sections")
def tensor_split(self: Tensor, tensor_indices_or_sections: Tensor, dim: int = 0) -> list[Tensor]:
    cuts = tensor_indices_or_sections
    if cuts.ndim == 0:
        return split_into(self, cuts.item(), dim)
    return split_at(self, [cuts.take(0, index).item() for index in range(_fixed_count(cuts.numel + 1) - 1)], dim)


@lowers("aten.hsplit.int")
def hsplit_into(self: Tensor, sections: int) -> list[Tensor]:
    return split_into(self, sections, min(self.ndim - 1, 1))


@lowers("aten.hsplit.array")
def hsplit_at(self: Tensor, indices: Sequence[int]) -> list[Tensor]:
    return split_at(self, indices, min(self.ndim - 1, 1))


@lowers("aten.vsplit.int")
def vsplit_into(self: Tensor, sections: int) -> list[Tensor]:
    return split_into(self, sections, 0)


@lowers("aten.vsplit.array")
def vsplit_at(self: Tensor, indices: Sequence[int]) -> list[Tensor]:
    return split_at(self, indices, 0)


@lowers("aten.dsplit.int")
def dsplit_into(self: Tensor, sections: int) -> list[Tensor]:
    return split_into(self, sections, 2)


@lowers("aten.dsplit.array")
def dsplit_at(self: Tensor, indices: Sequence[int]) -> list[Tensor]:
    return split_at(self, indices, 2)


def _fixed_count(needed: Size) -> int:
    """The number of pieces. If `needed` varies, the file's number is used, and a call that needs another fails."""
    if isinstance(needed, int):
        return needed
    count = len(recorded_shapes())
    check(same_size(needed, count), f"the program was exported for {count} pieces, and these sizes give another number")
    return count


def _even_sizes(total: Size, piece_size: Size, count: int) -> list[Size]:
    return [*[piece_size] * (count - 1), total - piece_size * (count - 1)]
