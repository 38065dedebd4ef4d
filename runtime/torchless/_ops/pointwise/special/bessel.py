"""Modified Bessel functions of the first kind: https://dlmf.nist.gov/10.25.E2 and https://dlmf.nist.gov/10.40.E1"""

import itertools
import math
import operator

from torchless._ops.pointwise.elementary import polynomial
from torchless._ops.pointwise.special.precision import in_float64
from torchless._ops.support.promotion import floating
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, op, where

_ASYMPTOTIC_FROM = 20


@lowers("aten.i0", "aten.special_i0", "aten.special_modified_bessel_i0", promote=floating("self"))
@in_float64
def i0(self: Tensor) -> Tensor:
    return i0e(self) * op.Exp(abs(self))


@lowers("aten.special_i1", "aten.special_modified_bessel_i1", promote=floating("self"))
@in_float64
def i1(self: Tensor) -> Tensor:
    return i1e(self) * op.Exp(abs(self))


@lowers("aten.special_i0e", promote=floating("self"))
@in_float64
def i0e(self: Tensor) -> Tensor:
    return _damped(abs(self), order=0)


@lowers("aten.special_i1e", promote=floating("self"))
@in_float64
def i1e(self: Tensor) -> Tensor:
    return op.Sign(self) * _damped(abs(self), order=1)


def _damped(x: Tensor, order: int) -> Tensor:
    """`exp(-x) I(x)`, for an x that is not negative and an order of 0 or 1."""
    ascending = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(35)]
    ratios = (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 22))
    descending = list(itertools.accumulate(ratios, operator.mul, initial=1.0))
    near = polynomial(x * x / 4, ascending) * op.Exp(-x) * (x / 2 if order else 1)
    far = polynomial(1.0 / x, descending) / (math.sqrt(math.tau) * op.Sqrt(x))
    return where(x < _ASYMPTOTIC_FROM, near, far)
