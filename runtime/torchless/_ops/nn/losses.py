"""Losses that compare each element with its target."""

import math

from torchless._ops.pointwise.activation import log_sigmoid
from torchless._ops.pointwise.elementary import log1p, xlogy
from torchless._ops.reduction.reductions import mean
from torchless._ops.reduction.reductions import sum as total
from torchless._ops.support.promotion import common, compute_dtype, floating, result_type
from torchless._ops.support.registry import lowers
from torchless._trace import Operand, Tensor, check, op, where

NONE, MEAN, SUM = range(3)
"""ATen's `reduction` argument."""

_LOWEST_LOG = -100


def reduced(losses: Tensor, reduction: int, count: Operand | None = None) -> Tensor:
    """Applies ATen's `reduction`. A mean divides by `count` if that is given, and otherwise by the number of losses."""
    if reduction == NONE:
        return losses
    if reduction == SUM:
        return total(losses)
    return mean(losses) if count is None else total(losses) / count


@lowers("aten.mse_loss", promote=common("self", "target"))
def mse_loss(self: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    error = self - target
    return reduced(error * error, reduction)


@lowers("aten.l1_loss", promote=common("self", "target"))
def l1_loss(self: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return reduced(abs(self - target), reduction)


@lowers("aten.smooth_l1_loss", promote=common("self", "target"))
def smooth_l1_loss(self: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0) -> Tensor:
    error = abs(self - target)
    return reduced(where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta), reduction)


@lowers("aten.huber_loss", promote=common("self", "target"))
def huber_loss(self: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    error = abs(self - target)
    return reduced(where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta)), reduction)


@lowers("aten.binary_cross_entropy", promote=common("self", "target"))
def binary_cross_entropy(self: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN) -> Tensor:
    for name, tensor in (("input", self), ("target", target)):
        check((tensor >= 0) & (tensor <= 1), f"every element of the {name} must be between 0 and 1")
    target = target.reshape(self.shape)
    losses = (target - 1) * op.Max(log1p(-self), _LOWEST_LOG) - target * op.Max(op.Log(self), _LOWEST_LOG)
    return reduced(_weighted(losses, weight), reduction)


@lowers("aten.binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    self: Tensor, target: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    wide = compute_dtype(result_type(self, target))
    logits = self.to(wide)
    labels = target.to(wide)
    log_probability = log_sigmoid(logits)
    if pos_weight is not None:
        log_probability = _weighted(log_probability, (pos_weight.to(wide) - 1) * labels + 1)
    losses = (1 - labels) * logits - log_probability
    return reduced(_weighted(losses, weight), reduction).to(target.dtype)


@lowers("aten.soft_margin_loss")
def soft_margin_loss(self: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    wide = compute_dtype(self.dtype)
    odds = op.Exp(-self.to(wide) * target.to(wide)).to(self.dtype)  # in float16 these overflow, in PyTorch too
    return reduced(log1p(odds.to(wide)), reduction).to(self.dtype)


@lowers("aten.kl_div", promote=common("self", "target"))
def kl_div(self: Tensor, target: Tensor, reduction: int = MEAN, log_target: bool = False) -> Tensor:
    if log_target:
        return reduced(op.Exp(target) * (target - self), reduction)
    return reduced(xlogy(target, target) - target * self, reduction)


@lowers("aten.poisson_nll_loss", promote=floating("input", "target"))
def poisson_nll_loss(input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int) -> Tensor:
    losses = op.Exp(input) - target * input if log_input else input - target * op.Log(input + eps)
    if full:
        stirling = target * op.Log(target) - target + 0.5 * op.Log(2 * math.pi * target)
        losses = losses + where(target <= 1, 0, stirling)
    return reduced(losses, reduction)


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight.to(losses.dtype)
