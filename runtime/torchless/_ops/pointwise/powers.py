"""Powers and roots."""

import math
from collections.abc import Callable

from torchless._core.dtypes import FLOAT64
from torchless._ops.pointwise.arithmetic import fixed_number
from torchless._ops.support.fences import fusion_safe
from torchless._ops.support.numbers import Magnitude, squared_magnitude
from torchless._ops.support.promotion import common, floating, result_type
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Tensor, any_true, as_tensor, broadcast, full, loop, notes, op, where
from torchless._trace.control import Round


@lowers("aten.sqrt", promote=floating("self"))
def sqrt(self: Tensor) -> Tensor:
    return op.Sqrt(self)


@lowers("aten.rsqrt", promote=floating("self"))
def rsqrt(self: Tensor) -> Tensor:
    return op.Reciprocal(op.Sqrt(self))


# Pow's own kernel multiplies for 2 and 3, and the fusions of norms and of GELU look for it.
_CHEAP_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    1: lambda base: base,
    0.5: sqrt,
    -0.5: rsqrt,
    -1: lambda base: 1.0 / base,
    -2: lambda base: 1.0 / (base * base),
}


@lowers(
    "aten.pow.Tensor_Tensor", "aten.pow.Tensor_Scalar", "aten.pow.Scalar", "aten.pow.Tensor",
    promote=common("self", "exponent"),
)  # fmt: skip
def power(self: Tensor, exponent: Tensor) -> Tensor:
    fixed = fixed_number(exponent)
    origin = notes().get(self.value)
    if fixed == 2 and isinstance(origin, Magnitude):  # a power spectrum needs no square root
        return squared_magnitude(origin.of)
    if self.is_float:
        return _CHEAP_POWERS[fixed](self) if fixed in _CHEAP_POWERS else fusion_safe(op.Pow, self, exponent)
    # onnxruntime's Pow of integers goes through float64, which drops low bits and does not wrap.
    if fixed is not None and fixed >= 0:
        return _repeated_product(self, int(fixed))
    return _integer_power(self, exponent)


@lowers("aten.square")
def square(self: Tensor) -> Tensor:
    return power(self, as_tensor(2, result_type(self, 2)))


@lowers(
    "aten.float_power.Tensor_Tensor", "aten.float_power.Tensor_Scalar", "aten.float_power.Scalar",
    "aten.float_power.Tensor",
)  # fmt: skip
def float_power(self: Scalar, exponent: Scalar) -> Tensor:
    return power(as_tensor(self, FLOAT64), as_tensor(exponent, FLOAT64))


@lowers("aten.hypot", promote=floating("self", "other"))
def hypot(self: Tensor, other: Tensor) -> Tensor:
    # Squaring only the ratio avoids overflow and underflow.
    longer = op.Max(abs(self), abs(other))
    shorter = op.Min(abs(self), abs(other))
    ratio = where(longer.eq(0), 0, shorter / longer)
    return where(op.IsInf(self) | op.IsInf(other), math.inf, longer * op.Sqrt(1 + ratio * ratio))


def _repeated_product(base: Tensor, count: int) -> Tensor:
    if count <= 1:
        return base if count else full(base.shape, 1, base.dtype)
    root = _repeated_product(base, count // 2)
    return root * root * base if count % 2 else root * root


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    def square_and_multiply(_: Tensor, state: list[Tensor]) -> Round:
        product, factor, bits = state
        higher = bits.truncated_div(2)
        return any_true(higher.ne(0)), [where((bits & 1).eq(1), product * factor, product), factor * factor, higher], []

    base, exponent = broadcast(base, exponent)
    (product, _, _), _ = loop(None, [full(base.shape, 1, base.dtype), base, exponent], square_and_multiply)
    # Only 1 and -1 have whole reciprocals, and they are their own.
    return where((exponent < 0) & abs(base).ne(1), 0, product.with_shape(base.shape))
