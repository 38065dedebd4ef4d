"""Quotients and remainders."""

import operator

from torchless._core.dtypes import FLOATS, INT32, UINT8
from torchless._core.errors import InvalidProgramError
from torchless._ops.pointwise.arithmetic import fixed_number, trunc
from torchless._ops.support.fences import fusion_safe
from torchless._ops.support.promotion import common, exact, floating, promote_types, result_type
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, any_true, broadcast, check, loop, op, same_size, where
from torchless._trace.control import Round


@lowers(
    "aten.div.Tensor", "aten.div.Scalar", "aten.divide.Tensor", "aten.divide.Scalar",
    "aten.true_divide.Tensor", "aten.true_divide.Scalar",
    promote=floating("self", "other"),
)  # fmt: skip
def true_divide(self: Tensor, other: Tensor) -> Tensor:
    return self if fixed_number(other) == 1 else fusion_safe(operator.truediv, self, other, scales=True)


@lowers("aten.div.Tensor_mode", "aten.div.Scalar_mode", "aten.divide.Tensor_mode", "aten.divide.Scalar_mode")
def div(self: Tensor, other: Tensor, rounding_mode: str | None = None) -> Tensor:
    match rounding_mode:
        case None:
            return true_divide(self, other)
        case "floor":
            return floor_divide(self, other)
        case "trunc" if result_type(self, other) in FLOATS and isinstance(other, Tensor) and other.numel != 1:
            # Unless the divisor is a single number, PyTorch rounds to half precision before it truncates.
            return trunc(true_divide(self, other))
        case "trunc":
            return _trunc_divide(self, other)
    raise InvalidProgramError(f"rounding_mode is {rounding_mode!r}, but must be None, 'trunc' or 'floor'")


@lowers(promote=common("self", "other"))
def _trunc_divide(self: Tensor, other: Tensor) -> Tensor:
    if self.is_float:
        return trunc(self / other)
    quotient = self.truncated_div(_checked_divisor(self, other))
    return quotient if _is_safe(other) or other.dtype == UINT8 else where(other.eq(-1), -self, quotient)


@lowers("aten.floor_divide", "aten.floor_divide.Scalar", "aten.floor_divide.Tensor", promote=common("self", "other"))
def floor_divide(self: Tensor, other: Tensor) -> Tensor:
    rest = fmod(self, other)
    borrow = _signs_differ(rest, other).to(self.dtype)
    if not self.is_float:
        return _trunc_divide(self, other) - borrow
    # As in Python, the quotient agrees with the exact remainder: 1 // 0.1 is 9, although 1 / 0.1 rounds to 10.
    nearly = (self - rest) / other - borrow
    whole = op.Floor(nearly)
    return where(other.eq(0), self / other, whole + (nearly - whole > 0.5).to(self.dtype))


@lowers("aten.fmod.Tensor", "aten.fmod.Scalar", promote=exact("self", "other"))
def fmod(self: Tensor, other: Tensor) -> Tensor:
    return op.Mod(self, other if self.is_float else _checked_divisor(self, other), fmod=True)


@lowers(
    "aten.remainder.Tensor", "aten.remainder.Scalar", "aten.remainder.Scalar_Tensor", promote=exact("self", "other")
)
def remainder(self: Tensor, other: Tensor) -> Tensor:
    if not self.is_float:
        return op.Mod(self, _checked_divisor(self, other))
    rest = fmod(self, other)
    return where(_signs_differ(rest, other), rest + other, rest)


@lowers("aten.gcd", promote=common("self", "other"))
def gcd(self: Tensor, other: Tensor) -> Tensor:
    def euclid(_: Tensor, pair: list[Tensor]) -> Round:
        first, second = pair
        rest = op.Mod(first, _safe_divisor(second), fmod=True)
        return any_true(rest.ne(0)), [where(second.eq(0), first, second), rest], []

    start = broadcast(self, other)
    (divisor, _), _ = loop(None, start, euclid)
    return abs(divisor).with_shape(start[0].shape)


@lowers("aten.lcm", promote=common("self", "other"))
def lcm(self: Tensor, other: Tensor) -> Tensor:
    wide = promote_types(self.dtype, INT32)  # as in C, so a narrow result wraps after it has lost its sign
    return abs(self.truncated_div(_safe_divisor(gcd(self, other))).to(wide) * other.to(wide)).to(self.dtype)


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _checked_divisor(dividend: Tensor, divisor: Tensor) -> Tensor:
    if not _is_safe(divisor):
        check(divisor.ne(0) | same_size(dividend.numel, 0), "integer division by zero")
    return _safe_divisor(divisor)


def _safe_divisor(divisor: Tensor) -> Tensor:
    """The divisor with 1 in place of 0 and of -1. Dividing the lowest integer by -1 raises SIGFPE too."""
    if _is_safe(divisor):
        return divisor
    return where(divisor.eq(0) if divisor.dtype == UINT8 else divisor.eq(0) | divisor.eq(-1), 1, divisor)


def _is_safe(divisor: Tensor) -> bool:
    """Whether the divisor is a constant that holds neither 0 nor -1."""
    return divisor.data is not None and not ((divisor.data == 0) | (divisor.data == -1)).any()
