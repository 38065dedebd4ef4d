"""Attention over a static KV cache, as transformers exports it, that reads only the rows in use.

The program writes its rows into the whole cache and then masks most of it. Here both happen on the prefix that ends
with the last row that is written or admitted, so a token costs its position and not the cache's capacity.
"""

from torchless._compiler.fusions.patterns import attribute, either_way, number, unreshaped
from torchless._core.dtypes import BOOL, INT64
from torchless._ops.indexing.scatter import replace_rows
from torchless._trace import Rows, Size, Tensor, arange, check, made_by, op, where

_MASKED = -1e30
_SMALL_CACHE = 64


def attention_over_prefix(result: Tensor) -> Tensor | None:
    operands = made_by(result, "Attention")
    if len(operands) != 4 or result.ndim != 4 or attribute(result, "is_causal"):
        return None
    query, keys, values, mask = operands
    capacity = keys.shape[2]
    if keys.rows is None or values.rows is None or not isinstance(capacity, int) or capacity <= _SMALL_CACHE:
        return None
    updates = [keys.rows, values.rows]
    if any(update.dim != 2 or not update.base.value.is_graph_input() for update in updates):
        return None
    length = _rows_in_use(mask, updates, capacity)
    prefixes = [replace_rows(update.base.narrow(2, 0, length), 2, update.indices, update.values) for update in updates]
    scale = attribute(result, "scale")
    return op.Attention(query, *prefixes, mask.narrow(-1, 0, length), scale=scale, shape=result.shape)


def _rows_in_use(mask: Tensor, updates: list[Rows], capacity: int) -> Size:
    admitted = mask if mask.dtype == BOOL else ~(mask <= _MASKED)
    ends = op.ReduceMax(where(admitted, arange(capacity, 1), 0), [-1])
    # A query that is admitted to no key may mix all of them.
    ends = where(ends.eq(0), capacity, ends)
    written = [op.ReduceMax(update.indices, keepdims=False) + 1 for update in updates]
    return op.Max(op.ReduceMax(ends, keepdims=False), *written).item(1, capacity)


def slice_of_fixed_length(result: Tensor) -> Tensor | None:
    """`table[start : start + n]` as having `n` rows. Where it would have fewer, the call now fails.

    So this is only for decoding, whose context then ends there.
    """
    operands = made_by(result, "Slice")
    if len(operands) != 5 or number(operands[4]) != 1 or operands[3].data is None:
        return None
    axis = int(operands[3].data.item())
    size = operands[0].shape[axis]
    start = unreshaped(operands[1])
    if isinstance(result.shape[axis], int) or not isinstance(size, int) or start.dtype != INT64:
        return None
    for first, second in either_way(unreshaped(operands[2]), "Add"):
        length = int(number(second) or 0)
        if unreshaped(first).value is start.value and length > 0:
            check((start >= 0) & (start <= size - length), "the position is out of range")
            return result.with_shape([*result.shape[:axis], length, *result.shape[axis + 1 :]])
    return None
