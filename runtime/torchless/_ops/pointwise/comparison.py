"""Comparisons, and the operators that choose between values."""

import math
import operator
from collections.abc import Callable

from torchless._core.dtypes import BOOL, FLOAT32, limits
from torchless._ops.pointwise.arithmetic import fixed_number, scaled, sub
from torchless._ops.shape.copies import convert
from torchless._ops.support.promotion import compute_dtype, exact
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Tensor, any_true, as_tensor, full, op, same_size, smaller, where


def _comparison(compare: Callable[[Tensor, Tensor], Tensor], *names: str) -> Callable[[Scalar, Scalar], Tensor]:
    operators = [f"aten.{name}.{overload}" for name in names for overload in ("Tensor", "Scalar")]
    return lowers(*operators, promote=exact("self", "other"))(lambda self, other: compare(self, other))


eq = _comparison(Tensor.eq, "eq")
ne = _comparison(Tensor.ne, "ne", "not_equal")
lt = _comparison(operator.lt, "lt", "less")
le = _comparison(operator.le, "le", "less_equal")
gt = _comparison(operator.gt, "gt", "greater")
ge = _comparison(operator.ge, "ge", "greater_equal")


@lowers("aten.equal")
def equal(self: Tensor, other: Tensor) -> Scalar:
    if self.ndim != other.ndim:
        return False
    alike = as_tensor(True, BOOL)
    for dim, sizes in enumerate(zip(self.shape, other.shape, strict=True)):
        alike &= same_size(*sizes)
        self = self.narrow(dim, 0, smaller(*sizes))
        other = other.narrow(dim, 0, smaller(*sizes))
    return alike & ~any_true(ne(self, other))


@lowers("aten.isclose")
def isclose(self: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    same = eq(self, other) | (isnan(self) & isnan(other)) if equal_nan else eq(self, other)
    if rtol == 0 and atol == 0:
        return same
    reference = other if other.is_float else other.to(FLOAT32)
    error = abs(sub(self, reference))
    allowed = abs(scaled(reference.to(compute_dtype(reference.dtype)), rtol)) + atol
    return same | (isfinite(error) & le(error, allowed.to(reference.dtype)))


@lowers("aten.allclose")
def allclose(self: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Scalar:
    return ~any_true(~isclose(self, other, rtol, atol, equal_nan))


@lowers("aten.isnan")
def isnan(self: Tensor) -> Tensor:
    return op.IsNaN(self) if self.is_float else full(self.shape, False, BOOL)


@lowers("aten.isinf")
def isinf(self: Tensor) -> Tensor:
    return op.IsInf(self) if self.is_float else full(self.shape, False, BOOL)


@lowers("aten.isposinf")
def isposinf(self: Tensor) -> Tensor:
    return eq(self, math.inf)


@lowers("aten.isneginf")
def isneginf(self: Tensor) -> Tensor:
    return eq(self, -math.inf)


@lowers("aten.isfinite")
def isfinite(self: Tensor) -> Tensor:
    return abs(self) < math.inf if self.is_float else full(self.shape, True, BOOL)


@lowers("aten.isreal")
def isreal(self: Tensor) -> Tensor:
    return full(self.shape, True, BOOL)


@lowers(
    "aten.where.self", "aten.where.ScalarSelf", "aten.where.ScalarOther", "aten.where.Scalar",
    promote=exact("self", "other"),
)  # fmt: skip
def choose(condition: Tensor, self: Scalar, other: Scalar) -> Tensor:
    return where(condition, self, other)


@lowers("aten.masked_fill.Scalar", "aten.masked_fill.Tensor")
def masked_fill(self: Tensor, mask: Tensor, value: Scalar) -> Tensor:
    return where(mask, convert(value, self.dtype), self)


@lowers("aten.nan_to_num")
def nan_to_num(
    self: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not self.is_float:
        return self
    lowest, highest = limits(self.dtype)
    result = where(isnan(self), 0 if nan is None else nan, self)
    result = where(isposinf(self), highest if posinf is None else posinf, result)
    return where(isneginf(self), lowest if neginf is None else neginf, result)


@lowers("aten.maximum", "aten.max.other", promote=exact("self", "other"))
def maximum(self: Tensor, other: Tensor) -> Tensor:
    return op.Max(self, other)


@lowers("aten.minimum", "aten.min.other", promote=exact("self", "other"))
def minimum(self: Tensor, other: Tensor) -> Tensor:
    return op.Min(self, other)


@lowers("aten.fmax", promote=exact("self", "other"))
def fmax(self: Tensor, other: Tensor) -> Tensor:
    return where(isnan(self) | (other > self), other, self)


@lowers("aten.fmin", promote=exact("self", "other"))
def fmin(self: Tensor, other: Tensor) -> Tensor:
    return where(isnan(self) | (other < self), other, self)


@lowers("aten.clamp", "aten.clamp.Tensor", "aten.clip", "aten.clip.Tensor", promote=exact("self", "min", "max"))
def clamp(self: Tensor, min: Scalar | None = None, max: Scalar | None = None) -> Tensor:
    # Clip ignores a bound of NaN, and takes the largest finite value for one that is left out.
    if all(bound is not None and not math.isnan(bound) for bound in map(fixed_number, (min, max))):
        return op.Clip(self, min, max)
    at_least_min = self if min is None else op.Max(self, min)
    return at_least_min if max is None else op.Min(at_least_min, max)


@lowers("aten.clamp_min", "aten.clamp_min.Tensor")
def clamp_min(self: Tensor, min: Scalar) -> Tensor:
    return clamp(self, min=min)


@lowers("aten.clamp_max", "aten.clamp_max.Tensor")
def clamp_max(self: Tensor, max: Scalar) -> Tensor:
    return clamp(self, max=max)
