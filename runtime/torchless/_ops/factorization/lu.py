"""Gaussian elimination with LAPACK's partial pivoting."""

import functools
import operator
from dataclasses import dataclass
from typing import Generic

from torchless._core.dtypes import FLOAT64, INT32, INT64, DType, real_dtype
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._ops.factorization.matrices import (
    column,
    column_numbers,
    diagonal,
    first_failure,
    identity,
    iterate,
    lower_triangle,
    require_same,
    row,
    row_numbers,
    rows_in_order,
    square,
    upper_triangle,
    widened,
)
from torchless._ops.factorization.triangular import substitute
from torchless._ops.support import numbers
from torchless._ops.support.arguments import checked_indices
from torchless._ops.support.numbers import (
    N,
    Number,
    adjoint,
    choose,
    in_precision,
    like,
    magnitude,
    masked,
    padded,
    parts,
    product,
    total,
)
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, arange, as_tensor, broadcast_shapes, check, full, op, smaller, where

_WRONG_PIVOTS = "the pivots do not fit the factors"

_ROUNDING = 1e-14
"""A pivot that is this small beside the terms that cancelled in it is only float64's rounding error."""
SINGULAR = "the matrix is singular"


@dataclass(frozen=True)
class Factors(Generic[N]):
    """A matrix with its rows in `order` is L @ U."""

    packed: N
    """U, and below the diagonal L, whose own diagonal is ones."""
    pivots: Tensor
    """The row that each step exchanged with its own, counted from 0."""
    order: Tensor
    """A column of row numbers."""

    @property
    def info(self) -> Tensor:
        return first_failure(diagonal(self.packed).eq(0))

    @property
    def lapack_pivots(self) -> Tensor:
        return (self.pivots + 1).to(INT32)

    def solve(self, right: N) -> N:
        require_same(self.packed.shape[-1], right.shape[-2], "the matrix and the right-hand side do not fit")
        batch: list[Size] = broadcast_shapes(self.packed.shape[:-2], right.shape[:-2])
        ordered = rows_in_order(right.expand([*batch, *right.shape[-2:]]), self.order)
        return substitute(self.packed, substitute(self.packed, ordered, upper=False, unit=True), upper=True)

    def solve_adjoint(self, right: N) -> N:
        flipped = adjoint(self.packed)
        ordered = substitute(flipped, substitute(flipped, right, upper=False), upper=True, unit=True)
        return product(like(self.permutation(), ordered), ordered)

    def permutation(self) -> Tensor:
        """P of P @ L @ U, as bools."""
        return row_numbers(self.packed).eq(self.order.transpose(-1, -2))

    def signed_diagonal(self) -> N:
        """The factors of the determinant."""
        stays = self.pivots.eq(arange(self.pivots.shape[-1]))
        return diagonal(self.packed) * where(stays, as_tensor(1, FLOAT64), -1)


def factorize(argument: N) -> Factors[N]:
    matrix: N = widened(argument)
    steps = smaller(*matrix.shape[-2:])
    rows = row_numbers(matrix)
    columns = column_numbers(matrix)

    def eliminate(index: Tensor, packed: N, pivots: Tensor, order: Tensor) -> list[Number]:
        sizes = functools.reduce(operator.add, map(abs, parts(column(packed, index))))
        best = op.Max(op.ArgMax(where(rows >= index, sizes, -1), axis=-2), index)
        exchange = _exchange(rows, index, best)
        packed = rows_in_order(packed, exchange)
        pivot_row = row(packed, index)
        pivot = column(pivot_row, index)
        factors = masked(column(packed, index) / pivot, (rows > index) & ~pivot.eq(0))
        packed = packed - factors * masked(pivot_row, columns > index)
        packed = choose((rows > index) & columns.eq(index), factors, packed)
        return [packed, where(arange(steps).eq(index), best.squeeze(-1), pivots), rows_in_order(order, exchange)]

    no_pivots = full([*matrix.shape[:-2], steps], 0, INT64)
    packed, pivots, order = iterate(steps, [matrix, no_pivots, rows.expand([*matrix.shape[:-1], 1])], eliminate)
    is_narrow = real_dtype(argument.dtype) != FLOAT64
    return Factors(_without_rounding(packed) if is_narrow else packed, pivots, order)


def _exchange(rows: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return where(rows.eq(first), second, where(rows.eq(second), first, rows))


def _without_rounding(packed: N) -> N:
    """Sets the pivots of a singular matrix to 0, so that it fails where PyTorch's float32 would."""
    steps = smaller(*packed.shape[-2:])
    corner = magnitude(packed.narrow(-2, 0, steps).narrow(-1, 0, steps))
    cancelled = total(lower_triangle(corner, -1) * corner.transpose(-1, -2), -1, keepdim=True)
    cancelled = padded(cancelled, -2, 0, packed.shape[-2] - steps)
    is_noise = row_numbers(packed).eq(column_numbers(packed)) & (magnitude(packed) < cancelled * _ROUNDING)
    return masked(packed, ~is_noise)


def _given(packed: N, lapack_pivots: Tensor) -> Factors[N]:
    """The factors that an earlier operator gave."""
    matrix = widened(packed)
    pivots: Tensor = checked_indices(lapack_pivots.to(INT64) - 1, matrix.shape[-2])
    rows = row_numbers(matrix)

    def exchange(index: Tensor, order: Tensor) -> list[Tensor]:
        return [rows_in_order(order, _exchange(rows, index, column(pivots.unsqueeze(-2), index)))]

    (order,) = iterate(pivots.shape[-1], [rows.expand([*pivots.shape[:-1], matrix.shape[-2], 1])], exchange)
    return Factors(matrix, pivots, order)


def _fitting(pivots: Tensor, packed: Number) -> Tensor:
    """The pivots, which must be as many as the factorisation of a matrix of this shape has."""
    wanted = [*packed.shape[:-2], smaller(*packed.shape[-2:])]
    if pivots.ndim != len(wanted):
        raise InvalidProgramError(_WRONG_PIVOTS)
    for size, expected in zip(pivots.shape, wanted, strict=True):
        require_same(size, expected, _WRONG_PIVOTS)
    return pivots


def _unpacked(factors: Factors[N], dtype: DType) -> list[N]:
    packed = in_precision(factors.packed, dtype)
    steps = smaller(*packed.shape[-2:])
    lower = lower_triangle(packed.narrow(-1, 0, steps), -1) + identity(packed.shape[-2], steps, packed)
    return [like(factors.permutation(), packed), lower, upper_triangle(packed.narrow(-2, 0, steps))]


def _require_pivoting(pivot: bool) -> None:
    if not pivot:
        raise UnsupportedError("pivot=False is not supported")


@lowers("aten.linalg_lu_factor_ex", takes_complex=True)
def lu_factor_ex(A: N, pivot: bool = True, check_errors: bool = False) -> tuple[N, Tensor, Tensor]:
    _require_pivoting(pivot)
    factors = factorize(A)
    if check_errors:
        check(factors.info.eq(0), SINGULAR)
    return in_precision(factors.packed, A.dtype), factors.lapack_pivots, factors.info


@lowers("aten.linalg_lu_factor", takes_complex=True)
def lu_factor(A: N, pivot: bool = True) -> tuple[N, Tensor]:
    return lu_factor_ex(A, pivot, check_errors=True)[:2]


@lowers("aten._lu_with_info", takes_complex=True)
def lu_with_info(self: N, pivot: bool = True, check_errors: bool = True) -> tuple[N, Tensor, Tensor]:
    return lu_factor_ex(self, pivot)  # PyTorch ignores `check_errors` here


@lowers("aten.linalg_lu", takes_complex=True)
def lu(A: N, pivot: bool = True) -> list[N]:
    _require_pivoting(pivot)
    return _unpacked(factorize(A), A.dtype)


@lowers("aten.lu_unpack", takes_complex=True)
def lu_unpack(LU_data: N, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> list[N]:
    nothing: N = like(full([0], 0, FLOAT64), LU_data)
    pivots = _fitting(LU_pivots, LU_data) if unpack_pivots else full([*LU_data.shape[:-2], 0], 0, INT32)
    permutation, *triangles = _unpacked(_given(LU_data, pivots), LU_data.dtype)
    return [permutation if unpack_pivots else nothing, *(triangles if unpack_data else [nothing, nothing])]


@lowers("aten.linalg_lu_solve", takes_complex=True)
def linalg_lu_solve(LU: N, pivots: Tensor, B: N, left: bool = True, adjoint: bool = False) -> N:
    factors = _given(square(LU), _fitting(pivots, LU))
    solve = factors.solve_adjoint if adjoint == left else factors.solve
    solution = solve(widened(B)) if left else numbers.adjoint(solve(numbers.adjoint(widened(B))))
    return in_precision(solution, B.dtype)


@lowers("aten.lu_solve", takes_complex=True)
def lu_solve(self: N, LU_data: N, LU_pivots: Tensor) -> N:
    return linalg_lu_solve(LU_data, LU_pivots, self)
