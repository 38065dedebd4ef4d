"""Elementwise arithmetic."""

from torchless._ops.promotion import common, floating
from torchless._ops.registry import lowers
from torchless._trace import Scalar, Tensor, as_tensor


@lowers("aten.add.Tensor", "aten.add.Scalar", promote=common("self", "other"))
def add(self: Tensor, other: Tensor, alpha: Scalar = 1) -> Tensor:
    return self + _scaled(other, alpha)


@lowers("aten.sub.Tensor", "aten.sub.Scalar", "aten.subtract.Tensor", promote=common("self", "other"))
def sub(self: Tensor, other: Tensor, alpha: Scalar = 1) -> Tensor:
    return self - _scaled(other, alpha)


@lowers("aten.mul.Tensor", "aten.mul.Scalar", promote=common("self", "other"))
def mul(self: Tensor, other: Tensor) -> Tensor:
    return self * other


@lowers("aten.reciprocal", promote=floating("self"))
def reciprocal(self: Tensor) -> Tensor:
    return 1.0 / self


def _scaled(tensor: Tensor, alpha: Scalar) -> Tensor:
    return tensor if alpha == 1 else tensor * as_tensor(alpha, tensor.dtype)
