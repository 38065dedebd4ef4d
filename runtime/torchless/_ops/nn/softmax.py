"""Softmax and its logarithm."""

import math

from torchless._core.dtypes import FLOAT32, FLOAT64, DType
from torchless._ops.reduction import reductions
from torchless._ops.shape.copies import convert
from torchless._ops.support.lanes import reduce, with_axis
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, op, where


@lowers("aten.softmax.int", "aten.special_softmax")
def softmax(self: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    logits, axis = with_axis(self if dtype is None else convert(self, dtype), dim)
    return op.Softmax(logits, axis=axis).reshape(self.shape)


@lowers("aten.log_softmax.int", "aten.special_log_softmax")
def log_softmax(self: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    logits, axis = with_axis(self if dtype is None else convert(self, dtype), dim)
    if logits.dtype != FLOAT64:
        return op.LogSoftmax(logits, axis=axis).reshape(self.shape)
    # onnxruntime's float64 kernel gives finite numbers beside a NaN.
    shifted = logits - reduce("ReduceMax", logits, [axis], True)
    return (shifted - op.Log(reductions.sum(op.Exp(shifted), axis, True))).reshape(self.shape)


@lowers("aten._softmax")
def core_softmax(self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return softmax(self, dim, FLOAT32 if half_to_float else None)


@lowers("aten._log_softmax")
def core_log_softmax(self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return log_softmax(self, dim, FLOAT32 if half_to_float else None)


@lowers("aten._safe_softmax")
def safe_softmax(self: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Gives zeros instead of NaN where every element along `dim` is minus infinity."""
    result = softmax(self, dim, dtype)
    return where(reductions.all(self.eq(-math.inf), dim, True), 0, result) if self.is_float else result
