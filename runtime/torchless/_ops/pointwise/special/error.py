"""The error function, the normal distribution, and their inverses: https://dlmf.nist.gov/7"""

import functools
import math

import numpy as np

from torchless._ops.pointwise.arithmetic import copysign
from torchless._ops.pointwise.elementary import kernel, log1p, polynomial
from torchless._ops.pointwise.special.precision import in_float64
from torchless._ops.support.promotion import floating
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, op, where

_ROOT_PI = math.sqrt(math.pi)
_ROOT_HALF = math.sqrt(0.5)
_MIDPOINT = 3.75
"""`(x - _MIDPOINT) / (x + _MIDPOINT)` maps the positive numbers onto (-1, 1), where `(x + 1/2) erfcx(x)` is smooth."""


@functools.cache
def _erfcx_coefficients() -> list[float]:
    def smooth(mapped: float) -> float:
        x = _MIDPOINT * (1 + mapped) / (1 - mapped)
        if x < 2:
            return (x + 0.5) * math.exp(x * x) * math.erfc(x)
        fraction = functools.reduce(lambda tail, k: x + k / 2 / tail, range(200, 0, -1), x)
        return (x + 0.5) / (_ROOT_PI * fraction)

    nodes = np.polynomial.chebyshev.chebpts1(200)
    series = np.polynomial.chebyshev.chebfit(nodes, [smooth(node) for node in nodes], 22)
    return [float(coefficient) for coefficient in np.polynomial.chebyshev.cheb2poly(series)]


def _positive_erfcx(x: Tensor) -> Tensor:
    return polynomial(1 - 2 * _MIDPOINT / (x + _MIDPOINT), _erfcx_coefficients()) / (x + 0.5)


@lowers("aten.special_erfcx", promote=floating("self"))
@in_float64
def erfcx(self: Tensor) -> Tensor:
    positive = _positive_erfcx(abs(self))
    return where(self < 0, 2 * op.Exp(self * self) - positive, positive)


@lowers("aten.erfc", "aten.special_erfc", promote=floating("self"))
@in_float64
def erfc(self: Tensor) -> Tensor:
    tail = _positive_erfcx(abs(self)) * op.Exp(-(self * self))
    return where(self < 0, 2 - tail, where(self.eq(0), 1, tail))


def _erf(x: Tensor) -> Tensor:
    maclaurin = [2 / _ROOT_PI * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(12)]
    return where(abs(x) > 0.5, copysign(1 - erfc(abs(x)), x), x * polynomial(x * x, maclaurin))


erf = kernel("Erf", "aten.erf", "aten.special_erf", float64=_erf)


@lowers("aten.special_ndtr", promote=floating("self"))
def ndtr(self: Tensor) -> Tensor:
    return 0.5 * erfc(self * -_ROOT_HALF)


@lowers("aten.special_log_ndtr", promote=floating("self"))
@in_float64
def log_ndtr(self: Tensor) -> Tensor:
    x = abs(self) * _ROOT_HALF
    scaled_tail = 0.5 * _positive_erfcx(x)
    return where(self < 0, op.Log(scaled_tail) - x * x, log1p(-scaled_tail * op.Exp(-(x * x))))


@lowers("aten.erfinv", "aten.special_erfinv", promote=floating("self"))
@in_float64
def erfinv(self: Tensor) -> Tensor:
    return _inverse(self, 1 - abs(self))


@lowers("aten.special_ndtri", promote=floating("self"))
@in_float64
def ndtri(self: Tensor) -> Tensor:
    return math.sqrt(2) * _inverse(2 * self - 1, 2 * op.Min(self, 1 - self))


def _inverse(value: Tensor, tail: Tensor) -> Tensor:
    """The x whose erf is `value`. `tail` is `1 - |value|`, which the caller may know more precisely."""
    # Winitzki's approximation has three digits, and each step of Newton's method on log(erfc(x)) doubles them.
    logarithm = op.Log(tail * (2 - tail))
    middle = 2 / (math.pi * 0.147) + 0.5 * logarithm
    x = op.Sqrt(op.Sqrt(middle * middle - logarithm / 0.147) - middle)
    for _ in range(3):
        scaled = _positive_erfcx(x)
        x += (op.Log(scaled) - x * x - op.Log(tail)) * scaled * (_ROOT_PI / 2)
    linear = value * (_ROOT_PI / 2)
    maclaurin = linear * polynomial(linear * linear, [1, 1 / 3, 7 / 30, 127 / 630, 4369 / 22680])
    return where(abs(value) < 0.03, maclaurin, copysign(where(tail.eq(0), math.inf, x), value))
