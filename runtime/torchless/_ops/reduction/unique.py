"""`unique` and `unique_consecutive`, over elements or slices. No NaN equals another, so each is kept."""

import math

from torchless._core.dtypes import BOOL
from torchless._ops.reduction import reductions
from torchless._ops.reduction.calculus import diff
from torchless._ops.reduction.cumulative import cumsum
from torchless._ops.reduction.sorting import argsort, sort
from torchless._ops.support.arguments import axis_of
from torchless._ops.support.lanes import neighbours
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, arange, concat, full, loop, op, size_vector, smaller
from torchless._trace.control import Round


@lowers("aten._unique", "aten._unique2")
def unique(
    self: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch sorts the result on the CPU whatever `sorted` says."""
    ordered, order = sort(self.flatten())
    values, runs, counts = unique_dim_consecutive(ordered, 0)
    inverse = _unsorted(runs, order).reshape(self.shape)
    return values, _if_wanted(inverse, return_inverse), _if_wanted(counts, return_counts)


@lowers("aten.unique_dim")
def unique_dim(
    self: Tensor, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    rows = _slices_as_rows(self, dim)

    def refine(index: Tensor, carried: list[Tensor]) -> Round:
        """Stable sorts by each column, from the last to the first, leave the rows in lexicographic order."""
        column = rows.take(1, rows.shape[1] - 1 - index)
        (order,) = carried
        return True, [order.take(0, argsort(column.take(0, order)))], []

    order = arange(rows.shape[0])
    if rows.numel != 0:
        (order,), _ = loop(rows.shape[1], [order], refine)
    values, runs, counts = unique_dim_consecutive(self.take(dim, order), dim)
    return values, _unsorted(runs, order), counts


@lowers("aten.unique_consecutive")
def unique_consecutive(
    self: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if dim is not None and self.ndim:
        return unique_dim_consecutive(self, dim)
    values, runs, counts = unique_dim_consecutive(self.flatten(), 0)
    return values, _if_wanted(runs.reshape(self.shape), return_inverse), _if_wanted(counts, return_counts)


@lowers("aten.unique_dim_consecutive")
def unique_dim_consecutive(
    self: Tensor, dim: int, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """With a `dim`, PyTorch gives all three results on the CPU whichever were asked for."""
    rows = _slices_as_rows(self, dim)
    count = rows.shape[0]
    if count == 0:
        return self, arange(0), arange(0)
    earlier, later = neighbours(rows, 0, smaller(count, 1))
    is_start = concat([full([smaller(count, 1)], True, BOOL), reductions.any(earlier.ne(later), 1)], 0)
    starts = op.Compress(arange(count), is_start, axis=0)
    return self.take(dim, starts), cumsum(is_start, 0) - 1, diff(starts, append=size_vector([count]))


def _slices_as_rows(tensor: Tensor, dim: int) -> Tensor:
    slices = tensor.movedim(axis_of(dim, tensor.ndim), 0)
    return slices.reshape([slices.shape[0], math.prod(slices.shape[1:])])


def _unsorted(values: Tensor, order: Tensor) -> Tensor:
    """Undoes a sort: moves each value back to the position that `order` took it from."""
    return op.ScatterElements(values, order, values, axis=0)


def _if_wanted(result: Tensor, wanted: bool) -> Tensor:
    return result if wanted else arange(0)
