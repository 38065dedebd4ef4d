"""Triangular systems, and Cholesky's factorisation."""

from torchless._core.dtypes import FLOAT64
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
    square,
    upper_triangle,
    widened,
)
from torchless._ops.support.numbers import N, adjoint, choose, in_precision, like, masked, product, real
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, broadcast_shapes, check, full, op


def substitute(matrix: N, right: N, *, upper: bool, unit: bool = False) -> N:
    """Solves `matrix @ x = right` row by row. Only one triangle is read, and with `unit`, its diagonal counts as 1."""
    size = matrix.shape[-1]
    require_same(size, right.shape[-2], "the matrix and the right-hand side differ in their number of rows")
    others = upper_triangle(matrix, 1) if upper else lower_triangle(matrix, -1)

    def solve_row(step: Tensor, solution: N) -> list[N]:
        index = (size - 1) - step if upper else step
        found = row(right, index) - product(row(others, index), solution)
        if not unit:
            found = found / column(row(matrix, index), index)
        return [choose(row_numbers(solution).eq(index), found, solution)]

    shape = [*broadcast_shapes(matrix.shape[:-2], right.shape[:-2]), *right.shape[-2:]]
    solution: N = iterate(size, [like(full(shape, 0, FLOAT64), right)], solve_row)[0]
    return solution


@lowers("aten.linalg_solve_triangular", takes_complex=True)
def solve_triangular(self: N, B: N, upper: bool, left: bool = True, unitriangular: bool = False) -> N:
    if not left:
        flipped = solve_triangular(self.transpose(-1, -2), B.transpose(-1, -2), not upper, True, unitriangular)
        return flipped.transpose(-1, -2)
    return in_precision(substitute(square(self), widened(B), upper=upper, unit=unitriangular), self.dtype)


@lowers("aten.triangular_solve", takes_complex=True)
def triangular_solve(
    self: N, A: N, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> list[N]:
    solution: N = solve_triangular(
        A.transpose(-1, -2) if transpose else A, self, upper != transpose, True, unitriangular
    )
    return [solution, A.expand([*solution.shape[:-2], *A.shape[-2:]])]


@lowers("aten.linalg_cholesky_ex", takes_complex=True)
def cholesky_ex(self: N, upper: bool = False, check_errors: bool = False) -> tuple[N, Tensor]:
    matrix = adjoint(square(self)) if upper else square(self)

    def add_column(index: Tensor, factor: N) -> list[N]:
        rest = column(matrix, index) - product(factor, adjoint(row(factor, index)))
        root = op.Sqrt(real(row(rest, index)))
        below = masked(rest / root, row_numbers(factor) > index)
        found = choose(row_numbers(factor).eq(index), like(root, below), below)
        return [choose(column_numbers(factor).eq(index), found, factor)]

    factor: N = iterate(matrix.shape[-1], [like(full(matrix.shape, 0, FLOAT64), matrix)], add_column)[0]
    info = first_failure(~(real(diagonal(factor)) > 0))
    if check_errors:
        check(info.eq(0), "the matrix is not positive-definite")
    return in_precision(adjoint(factor) if upper else factor, self.dtype), info


@lowers("aten.linalg_cholesky", "aten.cholesky", takes_complex=True)
def cholesky(self: N, upper: bool = False) -> N:
    return cholesky_ex(self, upper, check_errors=True)[0]


@lowers("aten.cholesky_solve", takes_complex=True)
def cholesky_solve(self: N, input2: N, upper: bool = False) -> N:
    factor = adjoint(square(input2)) if upper else square(input2)
    halfway = substitute(factor, widened(self), upper=False)
    return in_precision(substitute(adjoint(factor), halfway, upper=True), self.dtype)


@lowers("aten._cholesky_solve_helper", takes_complex=True)
def cholesky_solve_helper(self: N, A: N, upper: bool) -> N:
    return cholesky_solve(self, A, upper)


@lowers("aten.cholesky_inverse", takes_complex=True)
def cholesky_inverse(self: N, upper: bool = False) -> N:
    check(~diagonal(square(self)).eq(0), "the matrix is singular")
    return cholesky_solve(identity(self.shape[-1], self.shape[-1], self), self, upper)
