"""Sum and max pooling for any dtype and for irregular windows, where onnxruntime's kernels do not apply.

Each of the input's last axes has a table of shape [members, windows], which lists the positions that each window
covers along that axis. A position that is out of range stands for no member.
"""

import math
from collections.abc import Sequence

from torchless._core.dtypes import INT64, limits
from torchless._ops.support.promotion import compute_dtype
from torchless._ops.support.sliding_windows import outside_at_end, take_or_fill
from torchless._trace import Tensor, as_tensor, full, matmul, op, where


def sum_over(input: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """The sum of each window."""
    for dim, table in enumerate(tables, input.ndim - len(tables)):
        members = take_or_fill(input, dim, table, 0)
        if input.is_float:
            input = op.ReduceSum(members, [dim], keepdims=False)
        else:  # ReduceSum would go through float64
            input = matmul(members.movedim(dim, -1), full([table.shape[0], 1], 1, input.dtype)).squeeze(-1)
    return input


def maximum_over(input: Tensor, tables: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and its index in the flattened axes: the first of equals, or the last NaN."""
    first = input.ndim - len(tables)
    lowest = -math.inf if input.is_float else limits(input.dtype)[0]
    members = input.to(compute_dtype(input.dtype))
    positions = as_tensor(0, INT64)
    for axis, (table, size) in enumerate(zip(tables, input.shape[first:], strict=True)):
        members = take_or_fill(members, first + 2 * axis, table, lowest)
        # The padding is numbered after the elements, so it loses a tie with them.
        positions = (positions * size).unsqueeze(-1).unsqueeze(-1) + outside_at_end(table, size)
    axes = list(range(first, members.ndim, 2))
    shape = [*input.shape[:first], *(table.shape[1] for table in tables)]
    largest = op.ReduceMax(members, axes)
    values = largest.reshape(shape)
    indices = op.ReduceMin(where(members.eq(largest), positions, limits(INT64)[1]), axes).reshape(shape)
    if input.is_float:
        last_nan = op.ReduceMax(where(op.IsNaN(members), positions, -1), axes).reshape(shape)
        values = where(last_nan >= 0, math.nan, values)
        indices = where(last_nan >= 0, last_nan, indices)
    return values.to(input.dtype), indices
