"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function: https://dlmf.nist.gov/5

Each takes `_SHIFT` steps of its recurrence, to where an asymptotic series is accurate, and reflects negative arguments.
"""

import functools
import math
import operator
from typing import Any

from torchless._core.dtypes import FLOAT64
from torchless._core.errors import InvalidProgramError
from torchless._ops.pointwise.elementary import polynomial, tan
from torchless._ops.pointwise.special.precision import in_float64
from torchless._ops.support.promotion import floating
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, as_tensor, op, where

_SHIFT = 10
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}


@lowers("aten.lgamma", "aten.special_gammaln", promote=floating("self"))
@in_float64
def lgamma(self: Tensor) -> Tensor:
    x = abs(self)
    rising = functools.reduce(operator.mul, (x + k for k in range(1, _SHIFT)), x)
    positive = _stirling(where(x < _SHIFT, x + _SHIFT, x)) - op.Log(where(x < _SHIFT, rising, 1))
    reflected = -op.Log(abs(op.Sin(math.pi * _past_integer(x))) / math.pi) - op.Log(x) - positive
    result = where(self.eq(1) | self.eq(2), 0, where(self < 0, reflected, positive))
    return where(op.IsInf(self) | _is_pole(self), math.inf, result)


def _stirling(x: Tensor) -> Tensor:
    series = polynomial(1.0 / (x * x), [number / (k * (k - 1)) for k, number in _BERNOULLI.items()]) / x
    return (x - 0.5) * (op.Log(x) - 1) + (math.log(math.tau) - 1) / 2 + series


@lowers("aten.mvlgamma", "aten.special_multigammaln", promote=floating("self"))
def mvlgamma(self: Tensor, p: int) -> Tensor:
    if p < 1:
        raise InvalidProgramError(f"p is {p}, but must be at least 1")
    total: Tensor = functools.reduce(operator.add, (lgamma(self - k / 2) for k in range(p)))
    return total + p * (p - 1) / 4 * math.log(math.pi)


@lowers("aten.digamma", "aten.special_digamma", "aten.special_psi", promote=floating("self"))
@in_float64
def digamma(self: Tensor) -> Tensor:
    x = where(self < 0, 1 - self, self)
    shifted = x + _SHIFT
    series = polynomial(1.0 / (shifted * shifted), [0, *(number / k for k, number in _BERNOULLI.items())])
    steps = functools.reduce(operator.add, (1.0 / (x + k) for k in range(1, _SHIFT)), 1.0 / x)
    positive = op.Log(shifted) - 0.5 / shifted - series - steps
    reflected = positive - math.pi / tan(math.pi * _past_integer(self))
    return where(self < 0, where(_is_pole(self), math.nan, reflected), positive)


@lowers("aten.polygamma", "aten.special_polygamma")
def polygamma(n: Any, self: Any) -> Tensor:
    return _polygamma(self, n) if isinstance(n, Tensor) else _polygamma(n, self)  # polygamma_ has its tensor first


@lowers(promote=floating("self"))
def _polygamma(n: int, self: Tensor) -> Tensor:
    if n < 0:
        raise InvalidProgramError(f"n is {n}, but must not be negative")
    if n == 0:
        return digamma(self)
    if n == 1:
        # PyTorch rounds the angle to the input's dtype, which decides the result near a pole.
        sine = op.Sin(math.pi * self)
        regular = zeta(as_tensor(2, self.dtype), where(self < 0.5, 1 - self, self))
        return where(self < 0.5, math.pi**2 / (sine * sine) - regular, regular)
    factor = math.gamma(n + 1) * (1 if n % 2 else -1)
    return (factor * zeta(as_tensor(n + 1, FLOAT64), self.to(FLOAT64))).to(self.dtype)


@lowers(
    "aten.special_zeta", "aten.special_zeta.self_scalar", "aten.special_zeta.other_scalar",
    promote=floating("self", "other"),
)  # fmt: skip
@in_float64
def zeta(self: Tensor, other: Tensor) -> Tensor:
    # The terms with a negative base are the difference of two sums with positive ones.
    negative_terms = op.Pow(-1, self) * (_hurwitz(self, op.Ceil(other) - other) - _hurwitz(self, 1 - other))
    result = _hurwitz(self, where(other < 0, other - op.Floor(other), other)) + where(other < 0, negative_terms, 0)
    return where(self < 1, math.nan, where(self.eq(1) | _is_pole(other), math.inf, result))


def _hurwitz(s: Tensor, q: Tensor) -> Tensor:
    """The Euler-Maclaurin formula, for a positive `q`: https://dlmf.nist.gov/25.11.E43"""
    s = op.Min(s, 1e30)  # as good as infinite, and still gives 0 when a term that underflowed multiplies it
    total: Tensor = functools.reduce(operator.add, (op.Pow(q + k, -s) for k in range(_SHIFT)))
    start = q + _SHIFT
    term = op.Pow(start, -s)
    total += op.Pow(start, 1 - s) / (s - 1) + 0.5 * term
    term *= s / start
    for k, number in _BERNOULLI.items():
        total += term * (number / math.factorial(k))
        term = term * ((s + (k - 1)) / start) * ((s + k) / start)
    return total


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & x.eq(op.Floor(x))


def _past_integer(x: Tensor) -> Tensor:
    """The signed distance from the nearest integer."""
    return x - op.Round(x)
