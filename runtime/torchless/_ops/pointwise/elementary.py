"""Exponentials, logarithms, and the circular and hyperbolic functions."""

import math
from collections.abc import Callable, Sequence

from torchless._core.dtypes import FLOAT32, FLOAT64
from torchless._ops.pointwise.arithmetic import copysign, signbit
from torchless._ops.support.promotion import floating
from torchless._ops.support.registry import lowers
from torchless._ops.support.sigmoid_gates import Gate
from torchless._trace import Tensor, as_tensor, notes, op, where

_Function = Callable[[Tensor], Tensor]

_HUGE = 1e100
"""A float64 that is so large that adding 1 does not change it, but whose square is still finite."""


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Evaluates a polynomial by Horner's rule. The constant term is the first coefficient."""
    total = as_tensor(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@lowers("aten.expm1", "aten.special_expm1", promote=floating("self"))
def expm1(self: Tensor) -> Tensor:
    return op.Tanh(self * 0.5) * (op.Exp(self) + 1)


@lowers("aten.exp2", "aten.special_exp2", promote=floating("self"))
def exp2(self: Tensor) -> Tensor:
    return op.Pow(2, self)


@lowers("aten.log1p", "aten.special_log1p", promote=floating("self"))
def log1p(self: Tensor) -> Tensor:
    # The second term gives back what rounding took from 1 + x. It is 0 at both ends of the clip.
    small = op.Clip(self, -0.5, 1)
    return op.Log(1 + self) - ((1 + small) - 1 - small) / (1 + small)


@lowers("aten.log2", promote=floating("self"))
def log2(self: Tensor) -> Tensor:
    return _logarithm(self, 2)


@lowers("aten.log10", promote=floating("self"))
def log10(self: Tensor) -> Tensor:
    return _logarithm(self, 10)


def _logarithm(x: Tensor, base: int) -> Tensor:
    """The logarithm to `base`. It is exact at the powers of `base`, since models take its floor."""
    result = op.Log(x.to(FLOAT64)) / math.log(base)
    if x.dtype != FLOAT64:
        return result.to(x.dtype)
    whole = op.Round(result)
    return where(op.Pow(base, whole).eq(x), whole, result)


@lowers("aten.logaddexp", promote=floating("self", "other"))
def logaddexp(self: Tensor, other: Tensor) -> Tensor:
    return op.Max(self, other) + log1p(op.Exp(-_distance(self, other)))


@lowers("aten.logaddexp2", promote=floating("self", "other"))
def logaddexp2(self: Tensor, other: Tensor) -> Tensor:
    return op.Max(self, other) + log1p(exp2(-_distance(self, other))) / math.log(2)


def _distance(first: Tensor, second: Tensor) -> Tensor:
    """`|first - second|`, which is 0 for equal infinities too."""
    return where(first.eq(second), 0, abs(first - second))


@lowers(
    "aten.xlogy.Tensor", "aten.xlogy.Scalar_Self", "aten.xlogy.Scalar_Other",
    "aten.special_xlogy", "aten.special_xlogy.self_scalar", "aten.special_xlogy.other_scalar",
    promote=floating("self", "other"),
)  # fmt: skip
def xlogy(self: Tensor, other: Tensor) -> Tensor:
    return where(self.eq(0) & ~op.IsNaN(other), 0, self * op.Log(other))


@lowers(
    "aten.special_xlog1py", "aten.special_xlog1py.self_scalar", "aten.special_xlog1py.other_scalar",
    promote=floating("self", "other"),
)  # fmt: skip
def xlog1py(self: Tensor, other: Tensor) -> Tensor:
    return where(self.eq(0) & ~op.IsNaN(other), 0, self * log1p(other))


@lowers("aten.special_entr", promote=floating("self"))
def entr(self: Tensor) -> Tensor:
    return where(self < 0, -math.inf, xlogy(-self, self))


@lowers("aten.logit", "aten.special_logit", promote=floating("self"))
def logit(self: Tensor, eps: float | None = None) -> Tensor:
    if eps is not None and eps >= 0:
        low = as_tensor(eps, self.dtype)
        self = where(self < low, low, op.Min(self, 1 - low))
    return op.Log(self / (1 - self))


@lowers("aten.sinc", "aten.special_sinc", promote=floating("self"))
def sinc(self: Tensor) -> Tensor:
    return where(self.eq(0), 1, op.Sin(self * math.pi) / (self * math.pi))


@lowers("aten.atan2", "aten.arctan2", promote=floating("self", "other"))
def atan2(self: Tensor, other: Tensor) -> Tensor:
    rise = abs(self)
    run = abs(other)
    acute = atan(where(rise.eq(run), op.Sign(rise), rise / run))  # two zeros have slope 0, two infinities slope 1
    return copysign(where(signbit(other), math.pi - acute, acute), self)


def _atan(x: Tensor) -> Tensor:
    """The float64 arctangent: the float32 one, plus the angle left over, which is small enough to equal its tangent."""
    x = op.Clip(x, -_HUGE, _HUGE)
    guess = op.Atan(x.to(FLOAT32)).to(FLOAT64)
    sine = op.Sin(guess)
    cosine = op.Cos(guess)
    return guess + (x * cosine - sine) / (cosine + x * sine)


def _cosh(x: Tensor) -> Tensor:
    root = op.Exp(abs(x) * 0.5)  # exp(x) overflows before its half does
    return root * 0.5 * root + 0.5 / (root * root)


def _asinh(x: Tensor) -> Tensor:
    moderate = log1p(abs(x) + x * x / (1 + op.Sqrt(1 + x * x)))
    return copysign(where(abs(x) > _HUGE, op.Log(abs(x)) + math.log(2), moderate), x)


def _acosh(x: Tensor) -> Tensor:
    return where(x > _HUGE, op.Log(x) + math.log(2), log1p(x - 1 + op.Sqrt(x - 1) * op.Sqrt(x + 1)))


def kernel(name: str, *operators: str, float64: _Function | None = None) -> _Function:
    """Registers `operators` as the ONNX operator `name`. `float64` replaces it for that dtype, if it is given."""

    @lowers(*operators, promote=floating("self"))
    def function(self: Tensor) -> Tensor:
        return float64(self) if float64 and self.dtype == FLOAT64 else op.several(name, self, shapes=[None])[0]

    return function


exp = kernel("Exp", "aten.exp")
log = kernel("Log", "aten.log")
sin = kernel("Sin", "aten.sin")
cos = kernel("Cos", "aten.cos")
tan = kernel("Tan", "aten.tan", float64=lambda x: sin(x) / cos(x))
atan = kernel("Atan", "aten.atan", "aten.arctan", float64=_atan)
asin = kernel("Asin", "aten.asin", "aten.arcsin", float64=lambda x: _atan(x / op.Sqrt((1 - x) * (1 + x))))
acos = kernel("Acos", "aten.acos", "aten.arccos", float64=lambda x: 2 * _atan(op.Sqrt((1 - x) / (1 + x))))
tanh = kernel("Tanh", "aten.tanh")
cosh = kernel("Cosh", "aten.cosh", float64=_cosh)
sinh = kernel("Sinh", "aten.sinh", float64=lambda x: tanh(x) * _cosh(x))
asinh = kernel("Asinh", "aten.asinh", "aten.arcsinh", float64=_asinh)
acosh = kernel("Acosh", "aten.acosh", "aten.arccosh", float64=_acosh)
atanh = kernel("Atanh", "aten.atanh", "aten.arctanh", float64=lambda x: 0.5 * (log1p(x) - log1p(-x)))


@lowers("aten.sigmoid", "aten.special_expit", promote=floating("self"))
def sigmoid(self: Tensor) -> Tensor:
    """Avoids onnxruntime's Sigmoid, whose error of up to 1e-7 swamps a small probability and ruins its logarithm."""
    result = 1.0 / (1 + exp(-self))
    if self.dtype == FLOAT32:
        notes()[result.value] = Gate(self)
    return result
