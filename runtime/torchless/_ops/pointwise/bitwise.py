"""Logical and bitwise operators, and shifts."""

import operator
from collections.abc import Callable

import numpy as np

from torchless._core.dtypes import BOOL, INT64, limits
from torchless._ops.support.promotion import common
from torchless._ops.support.registry import lowers
from torchless._trace import Operand, Tensor, as_tensor, op, where


def _register_logical_and_bitwise(name: str, combine: Callable[[Tensor, Tensor], Tensor]) -> None:
    lowers(f"aten.logical_{name}")(lambda self, other: combine(as_tensor(self, BOOL), as_tensor(other, BOOL)))
    lowers(
        f"aten.bitwise_{name}.Tensor", f"aten.bitwise_{name}.Scalar", f"aten.bitwise_{name}.Scalar_Tensor",
        f"aten.__{name}__.Tensor", f"aten.__{name}__.Scalar",
        promote=common("self", "other"),
    )(lambda self, other: combine(self, other))  # fmt: skip


_register_logical_and_bitwise("and", operator.and_)
_register_logical_and_bitwise("or", operator.or_)
_register_logical_and_bitwise("xor", operator.xor)


@lowers("aten.logical_not")
def logical_not(self: Tensor) -> Tensor:
    return ~self.to(BOOL)


@lowers("aten.bitwise_not")
def bitwise_not(self: Tensor) -> Tensor:
    return ~self


@lowers(
    "aten.bitwise_left_shift.Tensor", "aten.bitwise_left_shift.Tensor_Scalar", "aten.bitwise_left_shift.Scalar_Tensor",
    "aten.__lshift__.Tensor", "aten.__lshift__.Scalar",
    promote=common("self", "other"),
)  # fmt: skip
def left_shift(self: Tensor, other: Operand) -> Tensor:
    return self * _power_of_two(as_tensor(other, self.dtype), 8 * self.dtype.itemsize)


@lowers(
    "aten.bitwise_right_shift.Tensor", "aten.bitwise_right_shift.Tensor_Scalar",
    "aten.bitwise_right_shift.Scalar_Tensor", "aten.__rshift__.Tensor", "aten.__rshift__.Scalar",
    promote=common("self", "other"),
)  # fmt: skip
def right_shift(self: Tensor, other: Operand) -> Tensor:
    # ONNX's BitShift is for unsigned integers only. With the low bits cleared, a division is exact.
    divisor = _power_of_two(as_tensor(other, self.dtype), int(limits(self.dtype)[1]).bit_length())
    shifted = (self & -divisor).truncated_div(op.Max(divisor, 1))
    if divisor.data is not None and divisor.data.all():
        return shifted
    return where(divisor.eq(0) & (self < 0), -1, shifted)


def _power_of_two(exponent: Tensor, bits: int) -> Tensor:
    """`2 ** exponent`, or 0 outside `[0, bits)`: such a shift, even a negative one, moves every bit out."""
    table = np.array([1 << shift for shift in range(bits)] + [0], np.uint64).astype(exponent.dtype)
    if exponent.data is not None:
        return as_tensor(table[np.clip(exponent.data.astype(INT64), -1, bits)], exponent.dtype)
    return as_tensor(table, exponent.dtype).take(0, op.Clip(exponent.to(INT64), -1, bits))
