"""Powers and exponentials of square matrices."""

import math

from torchless._core.dtypes import FLOAT64, INT64
from torchless._ops.factorization.matrices import identity, iterate, largest, require_same
from torchless._ops.factorization.solving import inv
from torchless._ops.support.numbers import N, choose, in_precision, magnitude, product, total
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, op, where

_TAYLOR_TERMS = 18  # at a norm of 1, the next is below float64's rounding


@lowers("aten.linalg_matrix_power", "aten.matrix_power", takes_complex=True)
def matrix_power(self: N, n: int) -> N:
    if n < 0:
        return matrix_power(inv(self), -n)
    if n < 2:
        return self if n else identity(self.shape[-1], self.shape[-1], self)
    even = matrix_power(product(self, self), n // 2)
    return product(self, even) if n % 2 else even


@lowers("aten.linalg_matrix_exp", "aten.matrix_exp", takes_complex=True)
def matrix_exp(self: N) -> N:
    """Each matrix is halved until its norm is at most 1. The sum of its series is then squared as many times."""
    matrix = in_precision(self, FLOAT64)
    size = matrix.shape[-1]
    require_same(matrix.shape[-2], size, "the matrices must be square")
    norm = largest(total(magnitude(matrix), -1, keepdim=True), [-2])
    halvings = where((norm > 1) & (norm < math.inf), op.Ceil(op.Log(norm) / math.log(2)), 0)
    small = matrix / op.Pow(2.0, halvings)
    one = identity(size, size, matrix)

    def add_term(index: Tensor, series: N) -> list[N]:
        return [one + product(small, series) / (_TAYLOR_TERMS - index).to(FLOAT64)]

    def square(index: Tensor, power: N) -> list[N]:
        return [choose(index.to(FLOAT64) < halvings, product(power, power), power)]

    series = iterate(_TAYLOR_TERMS, [one], add_term)
    most = largest(halvings, range(halvings.ndim)).to(INT64).item(low=0)
    result: N = iterate(most, series, square)[0]
    return in_precision(result, self.dtype)
