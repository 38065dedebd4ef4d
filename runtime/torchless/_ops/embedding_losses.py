"""Losses that pull embeddings together, or push them a margin apart."""

from torchless._ops.distances import pairwise_distance
from torchless._ops.losses import MEAN, reduced
from torchless._ops.promotion import floating
from torchless._ops.reduction import sum as total
from torchless._ops.registry import lowers
from torchless._trace import Tensor, op, where

_ADDED_TO_SQUARED_NORMS = 1e-12


@lowers("aten.margin_ranking_loss", promote=floating("input1", "input2", "target"))
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = MEAN
) -> Tensor:
    return reduced(op.Max(margin - target * (input1 - input2), 0), reduction)


@lowers("aten.hinge_embedding_loss", promote=floating("self"))
def hinge_embedding_loss(self: Tensor, target: Tensor, margin: float = 1.0, reduction: int = MEAN) -> Tensor:
    sign = target.to(self.dtype)
    return reduced(where(sign.eq(1), 0, op.Max(margin - self, 0)) + where(sign.eq(-1), 0, self), reduction)


@lowers("aten.cosine_embedding_loss", promote=floating("input1", "input2"))
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = MEAN
) -> Tensor:
    first, second = (total(x * x, [-1]) + _ADDED_TO_SQUARED_NORMS for x in (input1, input2))
    cosine, sign = total(input1 * input2, [-1]) / op.Sqrt(first * second), target.to(input1.dtype)
    return reduced(where(sign.eq(1), 1 - cosine, where(sign.eq(-1), op.Max(cosine - margin, 0), 0)), reduction)


@lowers("aten.triplet_margin_loss", promote=floating("anchor", "positive", "negative"))
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = MEAN,
) -> Tensor:
    near, far = pairwise_distance(anchor, positive, p, eps), pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = op.Min(far, pairwise_distance(positive, negative, p, eps))
    return reduced(op.Max(margin + near - far, 0), reduction)
