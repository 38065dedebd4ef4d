"""Elementwise sums, products, signs and rounding."""

import math
import operator

from torchless._core.dtypes import BOOL, FLOAT32
from torchless._ops.support.fences import fusion_safe
from torchless._ops.support.promotion import common, exact, floating
from torchless._ops.support.registry import lowers
from torchless._ops.support.sigmoid_gates import as_gate
from torchless._trace import Scalar, Tensor, as_tensor, made_by, op, where


@lowers("aten.add.Tensor", "aten.add.Scalar", promote=common("self", "other"))
def add(self: Tensor, other: Tensor, alpha: Scalar = 1) -> Tensor:
    return self if fixed_number(other) == 0 else fusion_safe(operator.add, self, scaled(other, alpha))


@lowers(
    "aten.sub.Tensor", "aten.sub.Scalar", "aten.subtract.Tensor", "aten.subtract.Scalar",
    promote=common("self", "other"),
)  # fmt: skip
def sub(self: Tensor, other: Tensor, alpha: Scalar = 1) -> Tensor:
    return self if fixed_number(other) == 0 else self - scaled(other, alpha)


@lowers("aten.rsub.Tensor", "aten.rsub.Scalar")
def rsub(self: Tensor, other: Tensor, alpha: Scalar = 1) -> Tensor:
    return sub(other, self, alpha)


@lowers(
    "aten.mul.Tensor", "aten.mul.Scalar", "aten.multiply.Tensor", "aten.multiply.Scalar",
    promote=common("self", "other"),
)  # fmt: skip
def mul(self: Tensor, other: Tensor) -> Tensor:
    inverted = made_by(other, "Reciprocal")
    if inverted:
        # onnxruntime only fuses an RMS norm that divides by the root, and models multiply by its rsqrt.
        return self / inverted[0]
    if fixed_number(other) == 1:
        return self
    if self.value is other.value and self.dtype == FLOAT32:
        # onnxruntime's RMS norm fusion recognises a square only as a Pow.
        return op.Pow(self, 2.0)
    return fusion_safe(operator.mul, as_gate(self, other), as_gate(other, self), scales=True)


@lowers("aten.reciprocal", promote=floating("self"))
def reciprocal(self: Tensor) -> Tensor:
    return 1.0 / self


@lowers("aten.addcmul", promote=common("self", "tensor1", "tensor2"))
def addcmul(self: Tensor, tensor1: Tensor, tensor2: Tensor, value: Scalar = 1) -> Tensor:
    return self + scaled(tensor1, value) * tensor2


@lowers("aten.addcdiv", promote=floating("self", "tensor1", "tensor2"))
def addcdiv(self: Tensor, tensor1: Tensor, tensor2: Tensor, value: Scalar = 1) -> Tensor:
    return self + scaled(tensor1, value) / tensor2


@lowers("aten.lerp.Scalar", "aten.lerp.Tensor", promote=floating("self", "end", "weight"))
def lerp(self: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    # Starting from the nearer end makes weights of 0 and 1 exact.
    near = abs(weight) < 0.5
    return where(near, self, end) + where(near, weight, weight - 1) * (end - self)


@lowers("aten.deg2rad", promote=floating("self"))
def deg2rad(self: Tensor) -> Tensor:
    return self * math.radians(1)


@lowers("aten.rad2deg", promote=floating("self"))
def rad2deg(self: Tensor) -> Tensor:
    return self * math.degrees(1)


@lowers("aten.neg", "aten.negative")
def neg(self: Tensor) -> Tensor:
    return -self


@lowers("aten.abs", "aten.absolute")
def absolute(self: Tensor) -> Tensor:
    return abs(self)


@lowers("aten.sign", "aten.sgn")
def sign(self: Tensor) -> Tensor:
    if self.dtype == BOOL:
        return self
    return where(op.IsNaN(self), 0, op.Sign(self)) if self.is_float else op.Sign(self)


@lowers("aten.signbit")
def signbit(self: Tensor) -> Tensor:
    """The reciprocal shows the sign of a zero. Nothing in ONNX shows that of a NaN, which counts as positive."""
    return (self + 1.0 / self if self.is_float else self) < 0


@lowers("aten.copysign.Tensor", "aten.copysign.Scalar", promote=floating("self", "other"))
def copysign(self: Tensor, other: Tensor) -> Tensor:
    return abs(self) * where(signbit(other), as_tensor(-1, self.dtype), 1)


@lowers("aten.heaviside", promote=exact("self", "values"))
def heaviside(self: Tensor, values: Tensor) -> Tensor:
    return where(self.eq(0), values, (self > 0).to(self.dtype))


@lowers("aten.angle", promote=floating("self"))
def angle(self: Tensor) -> Tensor:
    return where(op.IsNaN(self), self, (self < 0).to(self.dtype) * math.pi)


@lowers("aten.floor")
def floor(self: Tensor) -> Tensor:
    return op.Floor(self) if self.is_float else self


@lowers("aten.ceil")
def ceil(self: Tensor) -> Tensor:
    return op.Ceil(self) if self.is_float else self


@lowers("aten.trunc", "aten.fix", promote=common("self"))
def trunc(self: Tensor) -> Tensor:
    # onnxruntime's Where keeps the sign of a zero only in its last operand.
    return where(self > 0, op.Floor(self), op.Ceil(self)) if self.is_float else self


@lowers("aten.frac", promote=common("self"))
def frac(self: Tensor) -> Tensor:
    return self - trunc(self)


@lowers("aten.round", "aten.round.decimals", "aten.special_round", promote=common("self"))
def round_half_even(self: Tensor, decimals: int = 0) -> Tensor:
    if not self.is_float:
        return self
    if decimals == 0:
        return op.Round(self)
    scale = 10.0 ** abs(decimals)
    return op.Round(self * scale) / scale if decimals > 0 else op.Round(self / scale) * scale


def fixed_number(value: Scalar | None) -> float | None:
    """The value of a constant 0-d tensor, which is what promotion makes of a Python number, and otherwise None."""
    if isinstance(value, Tensor) and value.data is not None and value.ndim == 0:
        number: float = value.data.item()
        return number
    return None


def scaled(tensor: Tensor, factor: Scalar) -> Tensor:
    """`tensor * factor` in the tensor's dtype, with no node for a factor of 1."""
    return tensor if factor == 1 else tensor * as_tensor(factor, tensor.dtype)
