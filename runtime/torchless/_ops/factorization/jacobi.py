"""Jacobi's one-sided method, which gives both the singular values and the eigenvalues of Hermitian matrices."""

import functools
import math
import operator

from torchless._core.dtypes import BOOL, FLOAT64, INT64
from torchless._ops.factorization.matrices import identity, iterate, iterate_while, largest, rows_in_order
from torchless._ops.reduction.sorting import sort
from torchless._ops.support.numbers import (
    N,
    Number,
    conj,
    joined,
    magnitude,
    masked,
    padded,
    parts,
    squared_magnitude,
    total,
)
from torchless._trace import Size, Tensor, any_true, arange, as_tensor, check, larger, op, where

_MAX_SWEEPS = 60  # it converges quadratically, and takes about ten
_TOLERANCE = 1e-15
_NEGLIGIBLE = 1e-60  # for the square of a row's length, where the largest element is 1


def orthogonalized(matrix: N) -> tuple[N, Tensor, N]:
    """Finds the unitary matrix whose product with `matrix` has orthogonal rows.

    It returns that product, the lengths of its rows, and the unitary matrix. The longest row is first.
    """
    *_, count, width = matrix.shape
    is_finite = functools.reduce(operator.and_, (abs(part) < math.inf for part in parts(matrix)))
    check(is_finite, "the matrix has values that are not finite")
    matrix = masked(matrix, is_finite)
    peak = largest(magnitude(matrix), [-2, -1])
    scale = where(peak.eq(0), 1, peak)
    half = (count + 1) // 2
    # Each row carries its row of the unitary matrix. An odd one out is paired with zeros.
    rows = padded(joined([matrix / scale, identity(count, count, matrix)], -1), -2, 0, 2 * half - count)

    def sweep(_: Tensor, rows: N, _rotated: Tensor) -> tuple[Tensor, list[Number]]:
        def rotate(_: Tensor, rows: N, rotated: Tensor) -> list[Number]:
            rows, is_rotated = _rotated_pairs(rows, half, width)
            return [rows.take(-2, _next_pairing(half)), rotated | is_rotated]

        rows, rotated = iterate(larger(2 * half - 1, 0), [rows, as_tensor(False, BOOL)], rotate)
        return rotated, [rows, rotated]

    rows, is_unfinished = iterate_while(_MAX_SWEEPS, [rows, as_tensor(False, BOOL)], sweep)
    check(~is_unfinished, "the factorisation did not converge")
    rows = rows.narrow(-2, 0, count)
    lengths = op.Sqrt(total(squared_magnitude(rows.narrow(-1, 0, width)), -1))
    lengths, order = sort(lengths, -1, descending=True)
    rows = rows_in_order(rows, order.unsqueeze(-1))
    return rows.narrow(-1, 0, width) * scale, lengths * scale.squeeze(-1), rows.narrow(-1, width, count)


def _rotated_pairs(rows: N, half: Size, width: Size) -> tuple[N, Tensor]:
    """Makes each row of the upper half orthogonal to its row of the lower half, and says whether any was not."""
    upper = rows.narrow(-2, 0, half)
    lower = rows.narrow(-2, half, half)
    first = upper.narrow(-1, 0, width)
    second = lower.narrow(-1, 0, width)
    first_square = total(squared_magnitude(first), -1, keepdim=True)
    second_square = total(squared_magnitude(second), -1, keepdim=True)
    inner = total(first * conj(second), -1, keepdim=True)
    overlap = magnitude(inner)
    allowed = op.Sqrt(first_square * second_square * as_tensor(width, FLOAT64)) * _TOLERANCE
    is_needed = (overlap > allowed) & (op.Min(first_square, second_square) > _NEGLIGIBLE)
    overlap = where(is_needed, overlap, 1)
    gap = (second_square - first_square) / (overlap * 2)
    tangent = where(is_needed, where(gap < 0, as_tensor(-1, FLOAT64), 1) / (abs(gap) + op.Sqrt(gap * gap + 1)), 0)
    cosine = 1.0 / op.Sqrt(tangent * tangent + 1)
    sine = inner / overlap * (cosine * tangent)
    return joined([upper * cosine - lower * sine, upper * conj(sine) + lower * cosine], -2), any_true(is_needed)


def _next_pairing(half: Size) -> Tensor:
    """Where each row comes from, as in a round-robin tournament. Row 0 stays, and the others go round in a ring.

    After `2 * half - 1` rounds, each two rows have met, and all are back in their places.
    """
    places = arange(2 * half)
    last = 2 * half - 1
    upper = where(places.eq(1), as_tensor(half, INT64), op.Max(places - 1, 0))
    lower = where(places.eq(last), as_tensor(half - 1, INT64), places + 1)
    return where(as_tensor(half, INT64).eq(1), places, where(places < half, upper, lower))
