"""Losses that pull embeddings together, or push them a margin apart.

PyTorch composes these from its elementwise operators, so integers wrap until a float joins them.
"""

from torchless._ops.linalg.distances import as_float, pairwise_distance
from torchless._ops.nn.losses import MEAN, reduced
from torchless._ops.pointwise.arithmetic import mul, sub
from torchless._ops.reduction.reductions import sum as total
from torchless._ops.support.promotion import floating, result_type
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, op, where

_ADDED_TO_SQUARED_NORMS = 1e-12


@lowers("aten.margin_ranking_loss")
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = MEAN
) -> Tensor:
    return _hinge(as_float(mul(-target, sub(input1, input2))) + margin, reduction)


@lowers("aten.hinge_embedding_loss", promote=floating("self"))
def hinge_embedding_loss(self: Tensor, target: Tensor, margin: float = 1.0, reduction: int = MEAN) -> Tensor:
    sign = _comparable(target)
    return reduced(where(sign.eq(1), 0, op.Max(margin - self, 0)) + where(sign.eq(-1), 0, self), reduction)


@lowers("aten.cosine_embedding_loss")
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int = MEAN
) -> Tensor:
    first, second = (as_float(total(mul(x, x), [-1])) + _ADDED_TO_SQUARED_NORMS for x in (input1, input2))
    lengths = op.Sqrt(mul(first, second))
    cosine = total(mul(input1, input2), [-1]).to(lengths.dtype) / lengths
    sign = _comparable(target)
    return reduced(where(sign.eq(1), 1 - cosine, where(sign.eq(-1), op.Max(cosine - margin, 0), 0)), reduction)


@lowers("aten.triplet_margin_loss")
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
    near = pairwise_distance(anchor, positive, p, eps)
    far = pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = op.Min(far, pairwise_distance(positive, negative, p, eps))
    return _hinge(sub(near + margin, far), reduction)


def _comparable(target: Tensor) -> Tensor:
    """The target in the dtype that PyTorch compares it with -1 in. As a uint8, -1 is 255."""
    return target.to(result_type(target, -1))


def _hinge(excess: Tensor, reduction: int) -> Tensor:
    return reduced(op.Max(excess, 0), reduction)
