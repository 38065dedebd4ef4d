"""Solutions, inverses and determinants of square matrices."""

import math
from collections.abc import Sequence

from torchless._ops.complex import elementary, reductions
from torchless._ops.factorization.lu import SINGULAR, factorize
from torchless._ops.factorization.matrices import identity, require_same, square, widened
from torchless._ops.reduction.reductions import prod
from torchless._ops.support.arguments import axis_of
from torchless._ops.support.numbers import N, adjoint, in_precision, magnitude, phase, total
from torchless._ops.support.registry import lowers
from torchless._trace import Complex, Tensor, check, op


@lowers("aten._linalg_solve_ex", takes_complex=True)
def solve_with_factors(A: N, B: N, left: bool = True, check_errors: bool = False) -> tuple[N, N, Tensor, Tensor]:
    square(A)
    factors = factorize(A)
    if check_errors:
        check(factors.info.eq(0), SINGULAR)
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        solution = factors.solve(widened(B.unsqueeze(-1))).squeeze(-1)
    elif left:
        solution = factors.solve(widened(B))
    else:
        solution = adjoint(factors.solve_adjoint(adjoint(widened(B))))
    return in_precision(solution, A.dtype), in_precision(factors.packed, A.dtype), factors.lapack_pivots, factors.info


@lowers("aten.linalg_solve_ex", takes_complex=True)
def solve_ex(A: N, B: N, left: bool = True, check_errors: bool = False) -> tuple[N, Tensor]:
    solution, _, _, info = solve_with_factors(A, B, left, check_errors)
    return solution, info


@lowers("aten.linalg_solve", takes_complex=True)
def solve(A: N, B: N, left: bool = True) -> N:
    return solve_ex(A, B, left, check_errors=True)[0]


@lowers("aten.linalg_inv_ex", takes_complex=True)
def inv_ex(A: N, check_errors: bool = False) -> tuple[N, Tensor]:
    size = square(A).shape[-1]
    return solve_ex(A, identity(size, size, A), check_errors=check_errors)


@lowers("aten.linalg_inv", takes_complex=True)
def inv(A: N) -> N:
    return inv_ex(A, check_errors=True)[0]


@lowers("aten.inverse", takes_complex=True)
def inverse(self: N) -> N:
    return inv(self)


@lowers("aten._linalg_check_errors")
def check_errors(info: Tensor, api_name: str, is_matrix: bool) -> None:
    check(info.eq(0), f"{api_name} failed: the matrix is singular or not positive-definite")


@lowers("aten.linalg_tensorinv", takes_complex=True)
def tensorinv(self: N, ind: int = 2) -> N:
    matrix = self.reshape([math.prod(self.shape[:ind]), math.prod(self.shape[ind:])])
    return inv(matrix).reshape([*self.shape[ind:], *self.shape[:ind]])


@lowers("aten.linalg_tensorsolve", takes_complex=True)
def tensorsolve(self: N, other: N, dims: Sequence[int] | None = None) -> N:
    last: list[int] = [axis_of(dim, self.ndim) for dim in dims or ()]
    tensor = self.permute([*(axis for axis in range(self.ndim) if axis not in last), *last])
    shape = tensor.shape[other.ndim :]
    size = math.prod(other.shape)
    require_same(math.prod(shape), size, "the tensor does not make a square matrix")
    return solve(tensor.reshape([size, size]), other.reshape([size])).reshape(shape)


def _product(factors: N) -> N:
    return reductions.prod(factors, -1) if isinstance(factors, Complex) else prod(factors, -1)


@lowers("aten._linalg_det", takes_complex=True)
def det_with_factors(A: N) -> tuple[N, N, Tensor]:
    square(A)
    factors = factorize(A)
    determinant = _product(factors.signed_diagonal())
    return in_precision(determinant, A.dtype), in_precision(factors.packed, A.dtype), factors.lapack_pivots


@lowers("aten.linalg_det", takes_complex=True)
def linalg_det(A: N) -> N:
    return det_with_factors(A)[0]


@lowers("aten.det", takes_complex=True)
def det(self: N) -> N:
    return linalg_det(self)


@lowers("aten._linalg_slogdet", takes_complex=True)
def slogdet_with_factors(A: N) -> tuple[N, Tensor, N, Tensor]:
    square(A)
    factors = factorize(A)
    terms = factors.signed_diagonal()
    sign = in_precision(_product(phase(terms)), A.dtype)
    logarithm = in_precision(total(op.Log(magnitude(terms)), -1), A.dtype)
    return sign, logarithm, in_precision(factors.packed, A.dtype), factors.lapack_pivots


@lowers("aten.linalg_slogdet", takes_complex=True)
def linalg_slogdet(A: N) -> tuple[N, Tensor]:
    return slogdet_with_factors(A)[:2]


@lowers("aten.slogdet", takes_complex=True)
def slogdet(self: N) -> tuple[N, Tensor]:
    return linalg_slogdet(self)


@lowers("aten.logdet", takes_complex=True)
def logdet(self: N) -> N:
    sign, logarithm = linalg_slogdet(self)
    return (elementary.log(sign) if isinstance(sign, Complex) else op.Log(sign)) + logarithm
