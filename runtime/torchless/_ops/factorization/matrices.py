"""What the routines share: their loop, and the parts of a matrix."""

from collections.abc import Callable, Sequence
from typing import Any

from torchless._core.dtypes import FLOAT32, FLOAT64, INT32, real_dtype
from torchless._core.errors import InvalidProgramError
from torchless._ops.support.lanes import reduce
from torchless._ops.support.numbers import N, Number, flattened, in_precision, like, masked, partwise, real, regrouped
from torchless._trace import Size, Tensor, arange, check, loop, op, same_size, smaller, where
from torchless._trace.control import Round


def widened(matrix: N) -> N:
    """An operator's argument in float64."""
    if real_dtype(matrix.dtype) not in (FLOAT32, FLOAT64) or matrix.ndim < 2:
        raise InvalidProgramError(f"it takes matrices of float32 or float64, not {matrix.dtype}{list(matrix.shape)}")
    return in_precision(matrix, FLOAT64)


def square(matrix: N) -> N:
    """As `widened`, for an operator that takes only square matrices."""
    wide = widened(matrix)
    require_same(matrix.shape[-2], matrix.shape[-1], "the matrices must be square")
    return wide


def require_same(first: Size, second: Size, message: str) -> None:
    is_same = same_size(first, second)
    if is_same is False:
        raise InvalidProgramError(message)
    check(is_same, message)


def iterate(count: Size, start: Sequence[Number], step: Callable[..., Sequence[Number]]) -> list[Any]:
    """Replaces the values with `step(index, *values)`, `count` times. Each keeps its shape."""
    return iterate_while(count, start, lambda index, *values: (True, step(index, *values)))


def iterate_while(
    count: Size, start: Sequence[Number], step: Callable[..., tuple[Tensor | bool, Sequence[Number]]]
) -> list[Any]:
    """As `iterate`, but `step` also says whether to go on."""

    def shaped(values: Sequence[Number]) -> list[Number]:
        return [value.with_shape(old.shape) for value, old in zip(values, start, strict=True)]

    def round_(index: Tensor, carried: list[Tensor]) -> Round:
        again, values = step(index, *shaped(regrouped(carried, start)))
        return again, flattened(shaped(values)), []

    # No kernel of the loop has to take an empty tensor.
    rounds = smaller(count, count * smaller(real(start[0]).numel, 1))
    if rounds == 0:
        return list(start)
    final, _ = loop(rounds, flattened(start), round_)
    return shaped(regrouped(final, start))


def row_numbers(matrix: Number) -> Tensor:
    return arange(matrix.shape[-2]).unsqueeze(1)


def column_numbers(matrix: Number) -> Tensor:
    return arange(matrix.shape[-1])


def row(matrix: N, index: Tensor) -> N:
    """One row, as a matrix."""
    return matrix.take(-2, index.unsqueeze(0))


def column(matrix: N, index: Tensor) -> N:
    return matrix.take(-1, index.unsqueeze(0))


def identity(rows: Size, columns: Size, model: N) -> N:
    """For each matrix of `model`'s batch, in its dtype."""
    return like(arange(rows).unsqueeze(1).eq(arange(columns)), model).expand([*model.shape[:-2], rows, columns])


def lower_triangle(matrix: N, offset: int = 0) -> N:
    return masked(matrix, column_numbers(matrix) <= row_numbers(matrix) + offset)


def upper_triangle(matrix: N, offset: int = 0) -> N:
    return masked(matrix, column_numbers(matrix) >= row_numbers(matrix) + offset)


def diagonal(matrix: N) -> N:
    *batch, rows, columns = matrix.shape
    return matrix.reshape([*batch, rows * columns]).take(-1, arange(smaller(rows, columns)) * (columns + 1))


def rows_in_order(matrix: N, order: Tensor) -> N:
    """Row `i` of each result is row `order[..., i, 0]` of its matrix."""
    positions = order.expand([*matrix.shape[:-2], order.shape[-2], matrix.shape[-1]])
    return partwise(lambda part: op.GatherElements(part, positions, axis=-2, shape=positions.shape), matrix)


def largest(values: Tensor, dims: Sequence[int]) -> Tensor:
    """The greatest of values that are not negative, or 0 if there are none. The dimensions are kept."""
    return op.Max(reduce("ReduceMax", values, [dim % values.ndim for dim in dims], True), 0)


def first_failure(has_failed: Tensor) -> Tensor:
    """LAPACK's `info`: the place, counted from 1, of the first true value in the last dimension, or else 0."""
    count = has_failed.shape[-1]
    from_end = largest(where(has_failed, count - arange(count), 0).to(FLOAT64), [-1]).squeeze(-1).to(INT32)
    return where(from_end.eq(0), 0, count + 1 - from_end)
