"""Activations. In float32 each common one is the node, or the pair of nodes, that onnxruntime fuses."""

import math

from torchless._core.dtypes import FLOAT32, FLOAT64, INT64
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._ops.pointwise.arithmetic import add, scaled
from torchless._ops.pointwise.comparison import clamp
from torchless._ops.pointwise.elementary import expm1, log1p, sigmoid
from torchless._ops.pointwise.special.error import ndtr
from torchless._ops.shape.copies import convert
from torchless._ops.support.arguments import axis_of
from torchless._ops.support.promotion import common, floating
from torchless._ops.support.random_bits import unit_uniform
from torchless._ops.support.registry import lowers
from torchless._ops.support.sigmoid_gates import as_gate
from torchless._trace import Scalar, Tensor, as_tensor, check, op, same_size, where

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


@lowers("aten.relu")
def relu(self: Tensor) -> Tensor:
    return op.Max(self, 0) if self.dtype == INT64 else op.Relu(self)


@lowers("aten._add_relu.Tensor", "aten._add_relu.Scalar")
def add_relu(self: Tensor, other: Tensor, alpha: Scalar = 1) -> Tensor:
    return relu(add(self, other, alpha))


@lowers("aten.hardtanh")
def hardtanh(self: Tensor, min_val: Scalar = -1, max_val: Scalar = 1) -> Tensor:
    return clamp(self, convert(min_val, self.dtype), convert(max_val, self.dtype))


@lowers("aten.relu6")
def relu6(self: Tensor) -> Tensor:
    return hardtanh(self, 0, 6)


@lowers("aten.leaky_relu", promote=floating("self"))
def leaky_relu(self: Tensor, negative_slope: Scalar = 0.01) -> Tensor:
    if self.dtype == FLOAT32 and isinstance(negative_slope, int | float):
        return op.LeakyRelu(self, alpha=float(negative_slope))
    return prelu_kernel(self, as_tensor(negative_slope, self.dtype))


@lowers("aten._prelu_kernel", promote=floating("self", "weight"))
def prelu_kernel(self: Tensor, weight: Tensor) -> Tensor:
    return op.PRelu(self, weight) if self.dtype == FLOAT32 else where(self > 0, self, self * weight)


@lowers("aten.prelu")
def prelu(self: Tensor, weight: Tensor) -> Tensor:
    return prelu_kernel(self, weight.reshape([weight.numel, *[1] * (self.ndim - 2)] if self.ndim > 1 else []))


@lowers("aten.rrelu")
def rrelu(
    self: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_placement: object
) -> Tensor:
    return self * _random_slopes(self, lower, upper) if training else leaky_relu(self, (lower + upper) / 2)


@lowers("aten.rrelu_with_noise")
def rrelu_with_noise(
    self: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_placement: object
) -> Tensor:
    if training:
        raise UnsupportedError("training=True writes to noise; export with `.run_decompositions({})`")
    return rrelu(self, lower, upper)


@lowers("aten.rrelu_with_noise_functional")
def rrelu_with_noise_functional(
    self: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_placement: object
) -> tuple[Tensor, Tensor]:
    if not training:
        return rrelu(self, lower, upper), noise
    slopes = _random_slopes(self, lower, upper)
    return self * slopes, slopes


def _random_slopes(x: Tensor, lower: float, upper: float) -> Tensor:
    return where(x <= 0, (unit_uniform(x.shape) * (upper - lower) + lower).to(x.dtype), 1)


@lowers("aten.elu", promote=floating("self"))
def elu(self: Tensor, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Tensor:
    if self.dtype == FLOAT32 and input_scale == 1 and isinstance(alpha, int | float):
        return scaled(op.Elu(self, alpha=float(alpha)), scale)
    return scaled(where(self > 0, self, scaled(expm1(scaled(self, input_scale)), alpha)), scale)


@lowers("aten.selu")
def selu(self: Tensor) -> Tensor:
    return elu(self, _SELU_ALPHA, _SELU_SCALE)


@lowers("aten.celu")
def celu(self: Tensor, alpha: float = 1.0) -> Tensor:
    return elu(self, alpha, input_scale=1 / alpha)


@lowers("aten.gelu", promote=floating("self"))
def gelu(self: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise InvalidProgramError(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")
    if self.dtype != FLOAT64:
        return op.Gelu(self, approximate=approximate)
    if approximate == "none":
        return self * ndtr(self)
    return self * sigmoid(math.sqrt(8 / math.pi) * (self + 0.044715 * self * self * self))


@lowers("aten.silu", promote=floating("self"))
def silu(self: Tensor) -> Tensor:
    return self * as_gate(sigmoid(self), self)


@lowers("aten.glu", promote=floating("self"))
def glu(self: Tensor, dim: int = -1) -> Tensor:
    axis = axis_of(dim, self.ndim)
    half = self.shape[axis] // 2
    check(same_size(2 * half, self.shape[axis]), f"the size of dim {dim} must be even")
    return self.narrow(axis, 0, half) * sigmoid(self.narrow(axis, half, half))


@lowers("aten.hardsigmoid", promote=floating("self"))
def hardsigmoid(self: Tensor) -> Tensor:
    return op.Clip(self + 3, 0, 6) / 6 if self.dtype == FLOAT64 else op.HardSigmoid(self, alpha=1 / 6, beta=0.5)


@lowers("aten.hardswish", promote=floating("self"))
def hardswish(self: Tensor) -> Tensor:
    return self * hardsigmoid(self)


@lowers("aten.softplus", promote=floating("self"))
def softplus(self: Tensor, beta: Scalar = 1, threshold: Scalar = 20) -> Tensor:
    if self.dtype == FLOAT32 and beta == 1 and threshold == 20:
        return _softplus(self)  # from 20 up, it rounds to its argument anyway
    steep = scaled(self, beta)
    return where(steep > as_tensor(threshold, self.dtype), self, _softplus(steep) / as_tensor(beta, self.dtype))


@lowers("aten.mish", promote=floating("self"))
def mish(self: Tensor) -> Tensor:
    return self * op.Tanh(_softplus(self))


@lowers("aten.log_sigmoid", promote=floating("self"))
def log_sigmoid(self: Tensor) -> Tensor:
    return -_softplus(-self)


@lowers("aten.log_sigmoid_forward", promote=floating("self"))
def log_sigmoid_forward(self: Tensor) -> tuple[Tensor, Tensor]:
    return log_sigmoid(self), op.Exp(-abs(self))


def _softplus(x: Tensor) -> Tensor:
    return op.Relu(x) + log1p(op.Exp(-abs(x))) if x.dtype == FLOAT64 else op.Softplus(x)


@lowers("aten.threshold", promote=common("self"))
def threshold(self: Tensor, threshold: Scalar, value: Scalar) -> Tensor:
    return where(self <= convert(threshold, self.dtype), convert(value, self.dtype), self)


@lowers("aten.hardshrink")
def hardshrink(self: Tensor, lambd: Scalar = 0.5) -> Tensor:
    return where(abs(self) <= as_tensor(lambd, self.dtype), 0, self)


@lowers("aten.softshrink", promote=floating("self", "lambd"))
def softshrink(self: Tensor, lambd: Scalar = 0.5) -> Tensor:
    limit = as_tensor(lambd, self.dtype)
    return self - op.Clip(self, -limit, limit)
