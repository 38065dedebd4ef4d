"""Recognises attention that export has decomposed, as it does for every `.pte`, so that it runs on the fused kernel.

The pattern is `bmm(where(blind, 0, softmax(bmm(q * a, kT * b) + mask)), v)`, with reshapes between heads and batches.
The nodes that were emitted for it become dead code.
"""

import math

from torchless._dtypes import FLOAT32
from torchless._ops import reduction
from torchless._ops.arithmetic import fixed_number
from torchless._ops.attention import attention
from torchless._trace import Tensor, made_by, op


def recomposed(weights: Tensor, value: Tensor) -> Tensor | None:
    """`bmm(weights, value)` as one attention, or None if that is not what it is."""
    scores = _safe_softmax_of(_unreshaped(weights))
    if scores is None or scores.ndim != 4 or scores.dtype != FLOAT32:
        return None
    batch, heads, queries, keys = scores.shape
    products, mask = made_by(scores, "Add") or (scores, None)
    merged = _unreshaped(products)
    operands = made_by(merged, "MatMul")
    if (
        not operands
        or products.shape != scores.shape
        or not weights.shape == merged.shape == (batch * heads, queries, keys)
    ):
        return None
    if any(tensor.shape[:-2] != (batch * heads,) for tensor in (*operands, value)):
        return None
    left, right, value = (tensor.reshape([batch, heads, *tensor.shape[1:]]) for tensor in (*operands, value))
    (query, first), (transposed_key, second) = _unscaled(left), _unscaled(right)
    result = attention(query, transposed_key.transpose(2, 3), value, mask, scale=first * second)
    return result.reshape([batch * heads, queries, value.shape[3]])


def _safe_softmax_of(tensor: Tensor) -> Tensor | None:
    """The scores, if `tensor` is their softmax with zeros for the rows that are all minus infinity."""
    blind, zeros, softmax = made_by(tensor, "Where") or (None, None, None)
    if blind is None or zeros is None or softmax is None or not (operands := made_by(softmax, "Softmax")):
        return None
    (scores,), (filler, *_) = operands, made_by(zeros, "Expand") or [zeros]
    # Equal nodes are emitted only once, so spelling the pattern again gives the very same values if it matches.
    expected = ~reduction.any(~scores.eq(-math.inf), -1, True), op.Softmax(scores, axis=scores.ndim - 1)
    matches = (blind.value, softmax.value) == (expected[0].value, expected[1].value)
    return scores if matches and fixed_number(filler) == 0 and tensor.shape == scores.shape else None


def _unreshaped(tensor: Tensor) -> Tensor:
    return (made_by(tensor, "Reshape") or [tensor])[0]


def _unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    source, factor = made_by(tensor, "Mul") or (tensor, None)
    number = None if factor is None else fixed_number(factor)
    return (source, float(number)) if number and source.shape == tensor.shape else (tensor, 1.0)
