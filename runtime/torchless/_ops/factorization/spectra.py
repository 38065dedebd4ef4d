"""Singular values and Hermitian eigenvalues, with their vectors, and what is found from them.

A vector is defined only up to its sign or phase, which need not be the one that PyTorch gives.
"""

from torchless._core.dtypes import FLOAT64, INT64, epsilon, real_dtype
from torchless._core.errors import InvalidProgramError
from torchless._ops.factorization.jacobi import orthogonalized
from torchless._ops.factorization.matrices import (
    diagonal,
    identity,
    largest,
    lower_triangle,
    require_same,
    rows_in_order,
    square,
    widened,
)
from torchless._ops.factorization.qr import orthonormal, reflectors
from torchless._ops.reduction.sorting import sort
from torchless._ops.support.numbers import (
    N,
    Number,
    adjoint,
    conj,
    in_precision,
    like,
    magnitude,
    masked,
    padded,
    product,
    real,
    squared_magnitude,
    total,
)
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, Tensor, arange, as_tensor, check, full, larger, op, smaller, where


def _decomposed(matrix: N, full_matrices: bool = False) -> tuple[N, Tensor, N]:
    """U, S and the adjoint of V."""
    rows, columns = matrix.shape[-2:]
    if (rows > columns) is True:
        right, values, left = _decomposed(adjoint(matrix), full_matrices)
        return adjoint(left), values, adjoint(right)
    # Where the sizes vary, there may still be more rows than columns. The rows beyond `count` then end as zeros.
    count = smaller(rows, columns)
    orthogonal, values, rotation = orthogonalized(matrix)
    # QR normalises the rows, and also gives directions for those of length 0.
    packed, factors = reflectors(adjoint(orthogonal.narrow(-2, 0, count)))
    width = columns if full_matrices else count
    signs = where(padded(real(diagonal(packed)), -1, 0, width - count) < 0, as_tensor(-1, FLOAT64), 1)
    right = orthonormal(packed, factors, width) * signs.unsqueeze(-2)
    left = adjoint(rotation if full_matrices else rotation.narrow(-2, 0, count))
    return left, values.narrow(-1, 0, count), adjoint(right)


def _hermitian(matrix: N, triangle: str = "L") -> N:
    """The Hermitian matrix that has this triangle of `matrix`."""
    if triangle.upper() not in ("L", "U"):
        raise InvalidProgramError(f"UPLO must be 'L' or 'U', not {triangle!r}")
    lower = square(matrix) if triangle.upper() == "L" else adjoint(square(matrix))
    size = matrix.shape[-1]
    below = lower_triangle(lower, -1)
    return below + adjoint(below) + masked(real(lower), arange(size).unsqueeze(1).eq(arange(size)))


@lowers("aten._linalg_svd", takes_complex=True)
def any_svd(
    A: N, full_matrices: bool = False, compute_uv: bool = True, driver: str | None = None
) -> tuple[N, Tensor, N]:
    left, values, right = _decomposed(widened(A), full_matrices)
    if not compute_uv:
        left = right = like(full([0], 0, FLOAT64), A)
    return in_precision(left, A.dtype), in_precision(values, A.dtype), in_precision(right, A.dtype)


@lowers("aten.linalg_svd", takes_complex=True)
def linalg_svd(A: N, full_matrices: bool = True, driver: str | None = None) -> tuple[N, Tensor, N]:
    return any_svd(A, full_matrices)


@lowers("aten.linalg_svdvals", takes_complex=True)
def svdvals(A: N, driver: str | None = None) -> Tensor:
    return any_svd(A)[1]


@lowers("aten.svd", takes_complex=True)
def svd(self: N, some: bool = True, compute_uv: bool = True) -> tuple[N, Tensor, N]:
    left, values, right = any_svd(self, not (some and compute_uv))
    if not compute_uv:
        return like(full(left.shape, 0, FLOAT64), self), values, like(full(right.shape, 0, FLOAT64), self)
    return left, values, adjoint(right)


@lowers("aten._linalg_eigh", takes_complex=True)
def any_eigh(A: N, UPLO: str = "L", compute_v: bool = True) -> tuple[Tensor, N]:
    matrix = _hermitian(A, UPLO)
    size = matrix.shape[-1]
    # With this shift, the matrix is positive-definite, so its singular vectors are its eigenvectors.
    shift = largest(total(magnitude(matrix), -1, keepdim=True), [-2]) * 2
    _, _, rotation = orthogonalized(-matrix + identity(size, size, real(matrix)) * shift)
    # An eigenvalue is more exact from its vector than from the shifted matrix.
    values = total(real(product(rotation, matrix) * conj(rotation)), -1)
    values, order = sort(values, -1)
    vectors = adjoint(rows_in_order(rotation, order.unsqueeze(-1))) if compute_v else like(full([0], 0, FLOAT64), A)
    return in_precision(values, A.dtype), in_precision(vectors, A.dtype)


@lowers("aten.linalg_eigh", takes_complex=True)
def eigh(self: N, UPLO: str = "L") -> tuple[Tensor, N]:
    return any_eigh(self, UPLO)


@lowers("aten.linalg_eigvalsh", takes_complex=True)
def eigvalsh(self: N, UPLO: str = "L") -> Tensor:
    return any_eigh(self, UPLO)[0]


def _significant(values: Tensor, matrix: Number, atol: Scalar | None, rtol: Scalar | None) -> Tensor:
    """Which singular values of `matrix` do not count as 0."""
    absolute = as_tensor(0 if atol is None else atol, FLOAT64)
    usual = as_tensor(larger(*matrix.shape[-2:]), FLOAT64) * epsilon(real_dtype(matrix.dtype))
    relative = where(absolute > 0, 0, usual) if rtol is None else as_tensor(rtol, FLOAT64)
    return values > op.Max(absolute.unsqueeze(-1), relative.unsqueeze(-1) * largest(values, [-1]))


def _pseudo_inverse(matrix: N, atol: Scalar | None, rtol: Scalar | None, hermitian: bool) -> tuple[N, Tensor, Tensor]:
    """In float64, with the singular values and the rank."""
    left, values, right = _decomposed(_hermitian(matrix) if hermitian else widened(matrix))
    is_kept = _significant(values, matrix, atol, rtol)
    inverse = product(adjoint(right) * where(is_kept, 1.0 / values, 0).unsqueeze(-2), adjoint(left))
    return inverse, values, total(is_kept.to(FLOAT64), -1).to(INT64)


@lowers("aten.linalg_pinv.atol_rtol_float", "aten.linalg_pinv.atol_rtol_tensor", takes_complex=True)
def pinv(self: N, atol: Scalar | None = None, rtol: Scalar | None = None, hermitian: bool = False) -> N:
    return in_precision(_pseudo_inverse(self, atol, rtol, hermitian)[0], self.dtype)


@lowers("aten.linalg_pinv", "aten.linalg_pinv.rcond_tensor", "aten.pinverse", takes_complex=True)
def pinverse(self: N, rcond: Scalar = 1e-15, hermitian: bool = False) -> N:
    return pinv(self, 0, rcond, hermitian)


@lowers("aten.linalg_matrix_rank.atol_rtol_tensor", takes_complex=True)
def matrix_rank(input: N, atol: Scalar | None = None, rtol: Scalar | None = None, hermitian: bool = False) -> Tensor:
    return _pseudo_inverse(input, atol, rtol, hermitian)[2]


@lowers("aten.linalg_matrix_rank.atol_rtol_float", takes_complex=True)
def rank_by_floats(self: N, atol: float | None = None, rtol: float | None = None, hermitian: bool = False) -> Tensor:
    return matrix_rank(self, atol, rtol, hermitian)


@lowers("aten.linalg_matrix_rank.tol_tensor", takes_complex=True)
def rank_above_tensor(input: N, tol: Tensor, hermitian: bool = False) -> Tensor:
    return matrix_rank(input, tol, 0, hermitian)


@lowers("aten.linalg_matrix_rank", takes_complex=True)
def rank_above(self: N, tol: float, hermitian: bool = False) -> Tensor:
    return matrix_rank(self, tol, 0, hermitian)


@lowers("aten.linalg_lstsq", takes_complex=True)
def lstsq(self: N, b: N, rcond: float | None = None, driver: str | None = None) -> tuple[N, Tensor, Tensor, Tensor]:
    """Each of LAPACK's drivers gives only some of the results, and the others are empty."""
    driver = (driver or "gelsy").lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise InvalidProgramError(f"there is no driver {driver!r}")
    is_vector = b.ndim == 1 or b.shape == self.shape[:-1]
    right = widened(b.unsqueeze(-1) if is_vector else b)
    rows, columns = self.shape[-2:]
    require_same(rows, right.shape[-2], "the matrix and the right-hand side differ in their number of rows")
    if rcond is not None and rcond < 0:
        rcond = epsilon(real_dtype(self.dtype))
    inverse, values, rank = _pseudo_inverse(self, 0, 1e-15 if driver == "gels" else rcond, False)
    if driver == "gels":
        check(rank.eq(smaller(rows, columns)), "the matrix does not have full rank")
    solution = product(inverse, right)
    batch: tuple[Size, ...] = solution.shape[:-2]

    nothing = full([0], 0, real_dtype(self.dtype))
    residuals = nothing
    if driver != "gelsy" and rows > columns:
        # PyTorch gives none for a matrix that lacks full rank, which is a result of another shape.
        check(rank.eq(columns), "the matrix does not have full rank, so there are no residuals; use driver='gelsy'")
        residuals = total(squared_magnitude(product(widened(self), solution) - right), -2).to(nothing.dtype)
    return (
        in_precision(solution.squeeze(-1) if is_vector else solution, self.dtype),
        residuals,
        nothing.to(INT64) if driver == "gels" else rank.expand(batch),
        values.to(nothing.dtype).expand([*batch, values.shape[-1]]) if driver in ("gelsd", "gelss") else nothing,
    )
