"""`searchsorted`, `bucketize` and `isin`, by binary search."""

from collections.abc import Callable

from torchless._core.dtypes import INT32, INT64
from torchless._ops.reduction import reductions
from torchless._ops.reduction.sorting import sort
from torchless._ops.support.arguments import checked_indices
from torchless._ops.support.lanes import pick
from torchless._ops.support.promotion import exact
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, any_true, concat, full, loop, op, where
from torchless._trace.control import Round

_MOST_COMPARED_DIRECTLY = 64
"""Up to this many candidates, comparing with each is quicker than sorting and searching them."""


@lowers("aten.searchsorted.Tensor", "aten.searchsorted.Scalar", promote=exact("sorted_sequence", "self"))
def searchsorted(
    sorted_sequence: Tensor,
    self: Tensor,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if sorter is not None and sorter.numel != 0:
        sorted_sequence = pick(sorted_sequence, -1, checked_indices(sorter, sorted_sequence.shape[-1]))
    values = self.flatten() if sorted_sequence.ndim == 1 else self
    # Negated comparisons send a NaN to the end.
    if right or side == "right":
        found = _bisect(sorted_sequence, values, lambda probe: ~(probe > values))
    else:
        found = _bisect(sorted_sequence, values, lambda probe: ~(probe >= values))
    return found.reshape(self.shape).to(INT32 if out_int32 else INT64)


@lowers("aten.bucketize.Tensor", "aten.bucketize.Scalar")
def bucketize(self: Tensor, boundaries: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    return searchsorted(boundaries, self, out_int32, right)


@lowers("aten.isin.Tensor_Tensor", promote=exact("elements", "test_elements"))
def isin(elements: Tensor, test_elements: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    candidates = test_elements.flatten()
    count = candidates.shape[0]
    if isinstance(count, int) and count <= _MOST_COMPARED_DIRECTLY:
        found = reductions.any(elements.unsqueeze(-1).eq(candidates), -1)
    else:
        ordered = sort(candidates)[0]
        values = elements.flatten()
        place = _bisect(ordered, values, lambda probe: probe < values)
        nearest = concat([ordered, full([1], 0, ordered.dtype)], 0).take(0, place)
        found = ((place < count) & nearest.eq(values)).reshape(elements.shape)
    return ~found if invert else found


@lowers("aten.isin.Tensor_Scalar")
def isin_scalar(elements: Tensor, test_element: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    return isin(elements, test_element, assume_unique, invert)


@lowers("aten.isin.Scalar_Tensor")
def scalar_isin(element: Tensor, test_elements: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    return isin(element, test_elements, assume_unique, invert)


def _bisect(sequence: Tensor, values: Tensor, precedes: Callable[[Tensor], Tensor]) -> Tensor:
    """For each value, how many elements at the start of its row of `sequence` precede it."""
    length = sequence.shape[-1]
    start = full(values.shape, 0, INT64)
    if length == 0 or values.numel == 0:
        return start

    def halve(_: Tensor, ends: list[Tensor]) -> Round:
        low, high = ends
        middle = (low + high).truncated_div(2)
        beyond = (low < high) & precedes(pick(sequence, -1, op.Min(middle, length - 1)))
        low = where(beyond, middle + 1, low)
        high = where(beyond, high, middle)
        return any_true(low < high), [low.with_shape(values.shape), high.with_shape(values.shape)], []

    (found, _), _ = loop(None, [start, start + length], halve, length > 0)
    return found.with_shape(values.shape)
