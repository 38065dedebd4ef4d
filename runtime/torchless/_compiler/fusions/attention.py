"""Attention that a model spells out, or that export has decomposed, as it does for every `.pte`.

The pattern is `softmax(q @ kT * scale + mask) @ v`. Export scales both operands instead, merges heads with batches
around each product, and puts zeros in the rows that see no key.
"""

import math

from torchless._compiler.fusions.patterns import attribute, either_way, number, unreshaped, unscaled
from torchless._ops.nn import attention as lowerings
from torchless._ops.reduction import reductions
from torchless._trace import Tensor, made_by, op, where


def attention(result: Tensor) -> Tensor | None:
    if not (operands := made_by(unreshaped(result), "MatMul")):
        return None
    weights = operands[0]
    softmax, safe = _without_zeros(unreshaped(weights))
    if not (inputs := made_by(softmax, "Softmax")) or softmax.ndim != 4 or attribute(softmax, "axis") != 3:
        return None
    scores = inputs[0]
    if weights.shape[-2:] != scores.shape[-2:] or (value := _in_heads(operands[1], scores)) is None:
        return None
    for products, mask in [(scores, None), *either_way(scores, "Add")]:
        if products.shape == scores.shape and (found := _query_and_key(products)):
            query, key, scale = found
            if mask is not None and not safe:  # the kernel would give zeros for such a row, and softmax gives NaN
                mask = where(op.ReduceMin(mask.eq(-math.inf), [-1]), math.nan, mask) if mask.ndim else mask
            return lowerings.attention(query, key, value, mask, scale=scale).reshape(result.shape)
    return None


def _without_zeros(weights: Tensor) -> tuple[Tensor, bool]:
    """The softmax, and whether `weights` has zeros instead for the rows of scores that are all minus infinity."""
    blind, zeros, softmax = made_by(weights, "Where") or (None, None, None)
    if blind is None or zeros is None or softmax is None or not (scores := made_by(softmax, "Softmax")):
        return weights, False
    # Equal nodes are emitted only once, so spelling the pattern again gives the very same values if it matches.
    hidden = scores[0].eq(-math.inf)
    spellings = (~reductions.any(~hidden, -1, True)).value, reductions.all(hidden, -1, True).value
    filler, *_ = made_by(zeros, "Expand") or [zeros]
    matches = blind.value in spellings and number(filler) == 0 and weights.shape == softmax.shape
    return (softmax, True) if matches else (weights, False)


def _query_and_key(products: Tensor) -> tuple[Tensor, Tensor, float] | None:
    """And the scale."""
    plain, scale = unscaled(products)
    merged = unreshaped(plain)
    operands = [_in_heads(operand, products) for operand in made_by(merged, "MatMul")]
    if not operands or operands[0] is None or operands[1] is None or merged.shape[-2:] != products.shape[-2:]:
        return None
    (query, first) = unscaled(operands[0])
    (transposed_key, second) = unscaled(operands[1])
    key, third = unscaled(transposed_key.transpose(2, 3))
    scale *= first * second * third
    return (query, key, scale) if 1e-12 < scale < 1e12 and 0 not in query.shape else None


def _in_heads(operand: Tensor, scores: Tensor) -> Tensor | None:
    """The operand of a product as `[batch, heads, rows, columns]`, unless it is broadcast."""
    batch, heads = scores.shape[:2]
    fits = operand.shape[:-2] in ((batch, heads), (batch * heads,))
    return operand.reshape([batch, heads, *operand.shape[-2:]]) if fits else None
