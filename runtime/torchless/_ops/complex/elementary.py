"""Powers, logarithms, and the circular and hyperbolic functions of complex numbers.

The inverse functions follow Kahan's "Branch cuts for complex elementary functions", in which the sign of a zero says
on which side of a cut a number lies.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from torchless._core.dtypes import COMPLEX64, FLOAT64
from torchless._ops.complex.arithmetic import mul, reciprocal
from torchless._ops.complex.rules import as_complex, formula, is_complex, promoted
from torchless._ops.pointwise import elementary as real
from torchless._ops.pointwise.arithmetic import copysign
from torchless._ops.shape.ranges import linspace
from torchless._ops.support.numbers import choose, in_precision, like, magnitude, masked
from torchless._trace import Complex, Size, as_tensor, op, where

_Function = Callable[[Complex], Complex]
_SATURATED = 25.0  # beyond this, a float64 tanh is 1


def _precisely(names: str) -> Callable[[_Function], _Function]:
    """Registers a function that is computed in float64, since its formula loses digits."""

    def register(function: _Function) -> _Function:
        @formula(names)
        def rounded(self: Complex) -> Complex:
            return in_precision(function(in_precision(self, FLOAT64)), self.dtype)

        return functools.wraps(function)(rounded)

    return register


@formula("exp")
def exp(self: Complex) -> Complex:
    length = op.Exp(self.real)
    return Complex(length * op.Cos(self.imag), where(self.imag.eq(0), 0, length * op.Sin(self.imag)))


@_precisely("exp2 special_exp2")
def exp2(self: Complex) -> Complex:
    return exp(self * math.log(2))


@_precisely("expm1 special_expm1")
def expm1(self: Complex) -> Complex:
    half_sine = op.Sin(self.imag * 0.5)
    return Complex(real.expm1(self.real) * op.Cos(self.imag) - half_sine * half_sine * 2, exp(self).imag)


@_precisely("log")
def log(self: Complex) -> Complex:
    return Complex(op.Log(magnitude(self)), real.atan2(self.imag, self.real))


@_precisely("log2")
def log2(self: Complex) -> Complex:
    return log(self) / math.log(2)


@_precisely("log10")
def log10(self: Complex) -> Complex:
    return log(self) / math.log(10)


@_precisely("log1p special_log1p")
def log1p(self: Complex) -> Complex:
    result = log(self + 1)
    near_zero = real.log1p(self.real * (self.real + 2) + self.imag * self.imag) * 0.5
    return Complex(where(magnitude(self) < 0.5, near_zero, result.real), result.imag)


@_precisely("sqrt")
def sqrt(self: Complex) -> Complex:
    larger = op.Sqrt(magnitude(self) * 0.5 + abs(self.real) * 0.5)
    smaller = abs(self.imag) / where(larger.eq(0), 1, larger * 2)
    is_left = self.real < 0
    return Complex(where(is_left, smaller, larger), copysign(where(is_left, larger, smaller), self.imag))


@_precisely("rsqrt")
def rsqrt(self: Complex) -> Complex:
    return reciprocal(sqrt(self))


@formula("square")
def square(self: Complex) -> Complex:
    return self * self


_CHEAP_POWERS: dict[Any, _Function] = {
    1: lambda base: base,
    2: square,
    3: lambda base: square(base) * base,
    0.5: sqrt,
    -0.5: rsqrt,
    -1: reciprocal,
    -2: lambda base: reciprocal(square(base)),
}


@formula("pow")
def power(self: Any, exponent: Any) -> Complex:
    base, wide_exponent = promoted(self, exponent)
    if isinstance(exponent, int | float | complex) and exponent in _CHEAP_POWERS:
        return _CHEAP_POWERS[exponent](base)
    wide_exponent = in_precision(wide_exponent, FLOAT64)
    result = in_precision(exp(log(in_precision(base, FLOAT64)) * wide_exponent), base.dtype)
    result = masked(result, ~(base.eq(0) & (wide_exponent.real > 0)))
    return choose(wide_exponent.eq(0), like(as_tensor(1, FLOAT64), result), result)


@formula("float_power")
def float_power(self: Any, exponent: Any) -> Complex:
    return power(as_complex(self, FLOAT64), as_complex(exponent, FLOAT64))


@formula("ldexp")
def ldexp(self: Any, other: Any) -> Complex:
    _, exponent = promoted(self, other)
    return mul(self, exp2(exponent) if is_complex(other) else real.exp2(exponent.real))


@formula("logspace")
def logspace(start: Any, end: Any, steps: Size, base: float = 10.0, dtype: Any = None) -> Complex:
    first, last = (as_complex(end_point, FLOAT64) for end_point in (start, end))
    exponents = Complex(
        linspace(first.real, last.real, steps, FLOAT64), linspace(first.imag, last.imag, steps, FLOAT64)
    )
    return in_precision(power(base, exponents), dtype or COMPLEX64)


@_precisely("sinh")
def sinh(self: Complex) -> Complex:
    return Complex(real.sinh(self.real) * op.Cos(self.imag), real.cosh(self.real) * op.Sin(self.imag))


@_precisely("cosh")
def cosh(self: Complex) -> Complex:
    return Complex(real.cosh(self.real) * op.Cos(self.imag), real.sinh(self.real) * op.Sin(self.imag))


@_precisely("tanh")
def tanh(self: Complex) -> Complex:
    bounded = Complex(op.Clip(self.real, -_SATURATED, _SATURATED), self.imag)
    return sinh(bounded) / cosh(bounded)


@formula("sin")
def sin(self: Complex) -> Complex:
    return sinh(self.times_i()).over_i()


@formula("cos")
def cos(self: Complex) -> Complex:
    return cosh(self.times_i())


@formula("tan")
def tan(self: Complex) -> Complex:
    return tanh(self.times_i()).over_i()


@_precisely("asin arcsin")
def asin(self: Complex) -> Complex:
    below = sqrt(-self + 1)
    above = sqrt(self + 1)
    return Complex(real.atan2(self.real, (below * above).real), real.asinh((below.conj() * above).imag))


@_precisely("acos arccos")
def acos(self: Complex) -> Complex:
    below = sqrt(-self + 1)
    above = sqrt(self + 1)
    return Complex(real.atan2(below.real, above.real) * 2, real.asinh((above.conj() * below).imag))


@_precisely("acosh arccosh")
def acosh(self: Complex) -> Complex:
    below = sqrt(self - 1)
    above = sqrt(self + 1)
    return Complex(real.asinh((below.conj() * above).real), real.atan2(below.imag, above.real) * 2)


@formula("asinh arcsinh")
def asinh(self: Complex) -> Complex:
    return asin(self.times_i()).over_i()


@_precisely("atanh arctanh")
def atanh(self: Complex) -> Complex:
    return (log1p(self) - log1p(-self)) * 0.5


@formula("atan arctan")
def atan(self: Complex) -> Complex:
    return atanh(self.times_i()).over_i()


@_precisely("sigmoid special_expit")
def sigmoid(self: Complex) -> Complex:
    return reciprocal(exp(-self) + 1)


@_precisely("silu")
def silu(self: Complex) -> Complex:
    return self * sigmoid(self)


@_precisely("sinc special_sinc")
def sinc(self: Complex) -> Complex:
    return choose(self.eq(0), like(as_tensor(1, FLOAT64), self), sin(self * math.pi) / (self * math.pi))


@formula("logaddexp", promote="self other")
def logaddexp(self: Complex, other: Complex) -> Complex:
    is_first = self.real >= other.real
    larger = choose(is_first, self, other)
    smaller = choose(is_first, other, self)
    return larger + masked(log1p(exp(smaller - larger)), smaller.real > -math.inf)
