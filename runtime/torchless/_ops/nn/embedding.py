"""Embeddings, embedding bags and one-hot encoding."""

import math

from torchless._core.dtypes import FLOAT64, INT64
from torchless._ops.indexing.scatter import replace_rows
from torchless._ops.indexing.scatter_reduce import scatter_slices
from torchless._ops.reduction.vector_norms import vector_norm
from torchless._ops.shape.rearranging import run_numbers
from torchless._ops.support.arguments import checked_indices
from torchless._ops.support.promotion import compute_dtype
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, arange, check, concat, full, larger, op, recorded_shapes, where

_SUM, _MEAN, _MAX = range(3)


@lowers("aten.embedding")
def embedding(
    weight: Tensor, indices: Tensor, padding_idx: Size = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    """All but the first two arguments concern only gradients."""
    return weight.take(0, checked_indices(indices, weight.shape[0]))


@lowers("aten.embedding_renorm")
def embedding_renorm(self: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    used = checked_indices(indices.flatten(), self.shape[0], negative=True)
    rows = self.take(0, used)
    norms = vector_norm(rows, norm_type, [1], keepdim=True).to(FLOAT64)
    scales = where(norms > max_norm, max_norm / (norms + 1e-7), 1.0)
    dtype = compute_dtype(self.dtype)
    return replace_rows(self, 0, used, rows.to(dtype) * scales.to(dtype))


@lowers("aten.one_hot")
def one_hot(self: Tensor, num_classes: Size = -1) -> Tensor:
    if num_classes == -1:
        check(self.numel > 0, "the number of classes cannot be inferred from an empty tensor")
        num_classes = larger(op.ReduceMax(self, keepdims=False).item(), 0) + 1
    return checked_indices(self, num_classes).unsqueeze(-1).eq(arange(num_classes)).to(INT64)


@lowers("aten.embedding_bag", "aten.embedding_bag.padding_idx")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[Tensor]:
    padding: Size = -1
    if padding_idx is not None:
        padding = padding_idx + weight.shape[0] if padding_idx < 0 else padding_idx
    return pool_bags(
        weight, indices, offsets, scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, padding
    )


@lowers("aten._embedding_bag", "aten._embedding_bag_forward_only")
def pool_bags(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: Size = -1,
) -> list[Tensor]:
    """The pooled rows; then, for the backward pass, each index's bag, each bag's size and each maximum's row."""
    index_dtype = INT64 if INT64 in (indices.dtype, offsets.dtype) else indices.dtype
    indices = checked_indices(indices.flatten(), weight.shape[0])
    count = offsets.numel - int(include_last_offset)
    bag_of_index = run_numbers(_checked_offsets(offsets, indices.numel), indices.numel)
    # Padding, like whatever follows the last offset, goes to a spare bag at the end.
    bags = where(indices.eq(padding_idx) | (bag_of_index < 0), count, bag_of_index)
    rows = weight.take(0, indices).to(compute_dtype(weight.dtype))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape([indices.numel, 1]).to(rows.dtype)
    sizes = _pooled(full(bags.shape, 1, INT64), bags, count, "sum")
    if mode == _MAX:
        pooled, max_indices = _maxima(rows, indices, bags, count)
    else:
        pooled = _pooled(rows, bags, count, "sum")
        max_indices = sizes
    if mode == _MEAN:
        pooled = pooled / op.Max(sizes, 1).to(pooled.dtype).unsqueeze(1)
    results = [pooled.narrow(0, 0, count).to(weight.dtype)]
    extras = [(bag_of_index, indices.numel), (sizes, count), (max_indices, count)]
    # The lengths of these depend on which kernel PyTorch picked, so the file's are used where it has them.
    for (extra, full_length), recorded in zip(extras, recorded_shapes()[1:] or [[None]] * 3, strict=False):
        length = recorded[0] if isinstance(recorded[0], int) else full_length
        results.append(extra.narrow(0, 0, length).to(index_dtype))
    return results


def _checked_offsets(offsets: Tensor, total: Size) -> Tensor:
    offsets = offsets.to(INT64)
    ends = concat([offsets, full([1], total, INT64)], 0).narrow(0, 1, offsets.numel)
    valid = (offsets <= ends) & (offsets.eq(0) | (arange(offsets.numel) > 0))
    check(valid, "the offsets must start at 0, and rise no further than the number of indices")
    return op.Max(offsets, 0)


def _pooled(values: Tensor, bags: Tensor, count: Size, reduce: str) -> Tensor:
    """Reduces the values of each bag, including the spare one at the end. An empty bag gives 0."""
    zeros = full([count + 1, *values.shape[1:]], 0, values.dtype)
    return scatter_slices(zeros, 0, bags, values, reduce, include_self=reduce == "sum")


def _maxima(rows: Tensor, indices: Tensor, bags: Tensor, count: Size) -> tuple[Tensor, Tensor]:
    """Each bag's maximum, and the index of the row that it came from.

    PyTorch takes a row only if it is greater than what the bag has, so a NaN counts only in a bag's first row.
    """
    order = arange(indices.numel)
    is_later = (order > _pooled(order, bags, count, "amin").take(0, bags)).unsqueeze(1)
    rows = where(op.IsNaN(rows) & is_later, -math.inf, rows)
    maxima = _pooled(rows, bags, count, "amax")
    candidates = where(rows < maxima.take(0, bags), indices.numel, order.unsqueeze(1) + 1)
    # The candidates count from 1, so that the 0 of an empty bag picks the 0 that is put in front here.
    shifted_indices = concat([full([1], 0, INT64), indices], 0)
    return maxima, shifted_indices.take(0, _pooled(candidates, bags, count, "amin"))
