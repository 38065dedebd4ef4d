"""The regularised incomplete gamma functions, P and Q = 1 - P: https://dlmf.nist.gov/8"""

import math

from torchless._core.dtypes import FLOAT64
from torchless._ops.pointwise.elementary import log1p, polynomial
from torchless._ops.pointwise.special.error import erfc
from torchless._ops.pointwise.special.gamma import lgamma
from torchless._ops.pointwise.special.precision import in_float64
from torchless._ops.support.promotion import floating
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, any_true, broadcast, full, loop, op, where
from torchless._trace.control import Round

_LARGE = 1e4
"""The iterations take up to about `9 sqrt(a)` rounds, so an expansion in `1 / a` takes over from here."""
_MOST_ROUNDS = 2000
_TOLERANCE = 1e-15


@lowers("aten.igamma", "aten.special_gammainc", promote=floating("self", "other"))
@in_float64
def igamma(self: Tensor, other: Tensor) -> Tensor:
    tail, is_lower = _tail(*broadcast(self, other))
    return where(is_lower, tail, 1 - tail)


@lowers("aten.igammac", "aten.special_gammaincc", promote=floating("self", "other"))
@in_float64
def igammac(self: Tensor, other: Tensor) -> Tensor:
    tail, is_lower = _tail(*broadcast(self, other))
    return where(is_lower, 1 - tail, tail)


def _tail(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """One of P and Q, chosen to avoid cancellation, and a mask that is true where it is P: left of the bulk."""
    is_lower = (a > 0) & (x < a + 1)
    iterated = (a > 0) & (a < _LARGE) & (x > 0) & (x < math.inf)
    # An element that an iteration is not meant for gets arguments on which it stops at once.
    series = _series(where(iterated, a, 1), where(iterated & is_lower, x, 0))
    fraction = _continued_fraction(where(iterated & ~is_lower, a, 1), where(iterated & ~is_lower, x, 2))
    weight = op.Exp(a * op.Log(x) - x - lgamma(a + 1))
    tail = where(iterated, weight * where(is_lower, series, a * fraction), _uniform_expansion(a, x, is_lower))
    tail = where(a.eq(0) | x.eq(0) | op.IsInf(a) | op.IsInf(x), 0, tail)
    undefined = ~((a >= 0) & (x >= 0)) | (a.eq(x) & (a.eq(0) | op.IsInf(a)))
    return where(undefined, math.nan, tail), is_lower


def _series(a: Tensor, x: Tensor) -> Tensor:
    def add_term(index: Tensor, state: list[Tensor]) -> Round:
        total, term = state
        term = term * x / (a + (index + 1).to(FLOAT64))
        return any_true(term > total * _TOLERANCE), [total + term, term], []

    one = full(a.shape, 1, FLOAT64)
    (total, _), _ = loop(_MOST_ROUNDS, [one, one], add_term)
    return total.with_shape(a.shape)


def _continued_fraction(a: Tensor, x: Tensor) -> Tensor:
    """Legendre's continued fraction, as the sum of the differences between its convergents (Steed's method)."""

    def add_level(index: Tensor, state: list[Tensor]) -> Round:
        total, step, ratio = state
        level = (index + 1).to(FLOAT64)
        numerator = level * (a - level) * ratio
        ratio = 1.0 / (x - a + (2 * level + 1) + numerator)
        step = -(step * numerator) * ratio
        return any_true(abs(step) > total * _TOLERANCE), [total + step, step, ratio], []

    first = 1.0 / (x - a + 1)
    (total, _, _), _ = loop(_MOST_ROUNDS, [first, first, first], add_level)
    return total.with_shape(a.shape)


def _uniform_expansion(a: Tensor, x: Tensor, is_lower: Tensor) -> Tensor:
    """Temme's uniform asymptotic expansion: https://dlmf.nist.gov/8.12. Beyond the clip, the tail underflows."""
    excess = op.Clip((x - a) / a, -0.5, 0.5)
    half_square = op.Relu(excess - log1p(excess))
    eta = op.Sign(excess) * op.Sqrt(2 * half_square)
    leading = polynomial(eta, [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600])
    correction = leading + polynomial(eta, [-1 / 540, -1 / 288, 1 / 378]) / a
    side = 1 - 2 * is_lower.to(FLOAT64)
    rest = op.Exp(-(a * half_square)) / op.Sqrt(math.tau * a) * correction
    return 0.5 * erfc(side * eta * op.Sqrt(a / 2)) + side * rest
