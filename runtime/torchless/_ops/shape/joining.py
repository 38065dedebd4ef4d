"""Joining several tensors into one: `cat`, `stack` and their relatives."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from torchless._core.dtypes import INT64
from torchless._ops.shape.views import atleast_2d, each_atleast_1d, each_atleast_2d, each_atleast_3d, meshgrid, resized
from torchless._ops.support.arguments import axis_of
from torchless._ops.support.promotion import exact
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, as_tensor, concat, larger, pad, static
from torchless._trace import stack as stack_alike


@lowers("aten.cat", "aten.concat", "aten.concatenate", promote=exact("tensors"))
def cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    # A tensor of shape [0] joins tensors of any shape, and counts only towards the dtype.
    rank = max(tensor.ndim for tensor in tensors)
    kept = [tensor for tensor in tensors if tensor.ndim == rank and tensor.shape != (0,)]
    return concat(kept, axis_of(dim, rank)) if kept else tensors[0]


@lowers("aten.stack", "aten._stack", promote=exact("tensors"))
def stack(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return stack_alike(tensors, axis_of(dim, tensors[0].ndim + 1))


@lowers("aten.hstack")
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(each_atleast_1d(tensors), 1 if tensors[0].ndim > 1 else 0)


@lowers("aten.vstack", "aten.row_stack")
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(each_atleast_2d(tensors), 0)


@lowers("aten.dstack")
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(each_atleast_3d(tensors), 2)


@lowers("aten.column_stack")
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([tensor if tensor.ndim > 1 else tensor.reshape([tensor.numel, 1]) for tensor in tensors], 1)


@lowers("aten._chunk_cat")
def chunk_cat(tensors: Sequence[Tensor], dim: int, num_chunks: int) -> Tensor:
    dim = axis_of(dim, tensors[0].ndim)
    chunks = []
    for tensor in tensors:
        padded = _lengthened(tensor, dim, (tensor.shape[dim] + num_chunks - 1) // num_chunks * num_chunks)
        chunks.append(padded.reshape([*tensor.shape[:dim], num_chunks, -1]))
    return cat(chunks, dim + 1)


@lowers("aten.pad_sequence")
def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    longest = functools.reduce(larger, (sequence.shape[0] for sequence in sequences))
    padded = [
        _lengthened(sequence.to(sequences[0].dtype), 0, longest, padding_value, at_start=padding_side == "left")
        for sequence in sequences
    ]
    return stack_alike(padded, 0 if batch_first else 1)


@lowers("aten.block_diag")
def block_diag(tensors: Sequence[Tensor]) -> Tensor:
    blocks = [atleast_2d(tensor) for tensor in tensors]
    ends = list(itertools.accumulate(block.shape[1] for block in blocks))
    return cat(
        [pad(block, [0, end - block.shape[1]], [0, ends[-1] - end]) for block, end in zip(blocks, ends, strict=True)]
    )


@lowers("aten.cartesian_prod")
def cartesian_prod(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else stack_alike([grid.flatten() for grid in meshgrid(tensors)], 1)


@lowers("aten.combinations")
def combinations(self: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if r == 0:
        return self.narrow(0, 0, 0)
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    chosen = np.array(list(choose(range(static(self.numel)), r))).reshape(-1, r)
    return self.take(0, as_tensor(chosen, INT64))


def _lengthened(tensor: Tensor, dim: int, length: Size, value: float = 0, at_start: bool = False) -> Tensor:
    """The tensor padded with `value` to `length` along `dim`."""
    no_padding = [0] * tensor.ndim
    extra = resized(no_padding, dim, length - tensor.shape[dim])
    return pad(tensor, extra, no_padding, value) if at_start else pad(tensor, no_padding, extra, value)
