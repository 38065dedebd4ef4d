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
    operands = made_by(unreshaped(result), "MatMul")
    if not operands:
        return None
    weights = operands[0]
    softmax, is_safe = _without_zeros(unreshaped(weights))
    inputs = made_by(softmax, "Softmax")
    if not inputs or softmax.ndim != 4 or attribute(softmax, "axis") != 3:
        return None
    scores = inputs[0]
    if weights.shape[-2:] != scores.shape[-2:]:
        return None
    value = _in_heads(operands[1], scores)
    if value is None:
        return None
    for products, mask in [(scores, None), *either_way(scores, "Add")]:
        found = _query_key_and_scale(products) if products.shape == scores.shape else None
        if found is None:
            continue
        query, key, scale = found
        if mask is not None and mask.ndim and not is_safe:
            # For a row that sees no key the kernel gives zeros, but a plain softmax gives NaN.
            sees_no_key = op.ReduceMin(mask.eq(-math.inf), [-1])
            mask = where(sees_no_key, math.nan, mask)
        return lowerings.attention(query, key, value, mask, scale=scale).reshape(result.shape)
    return None


def _without_zeros(weights: Tensor) -> tuple[Tensor, bool]:
    """The softmax, and whether `weights` has zeros instead for the rows of scores that are all minus infinity."""
    choice = made_by(weights, "Where")
    if not choice:
        return weights, False
    condition, zeros, softmax = choice
    scores = made_by(softmax, "Softmax")
    if not scores:
        return weights, False
    # Equal nodes are emitted only once, so spelling the pattern again gives the very same values if it matches.
    hidden = scores[0].eq(-math.inf)
    none_visible = ~reductions.any(~hidden, -1, True)
    all_hidden = reductions.all(hidden, -1, True)
    spellings = (none_visible.value, all_hidden.value)
    expanded = made_by(zeros, "Expand")
    filler = expanded[0] if expanded else zeros
    matches = condition.value in spellings and number(filler) == 0 and weights.shape == softmax.shape
    return (softmax, True) if matches else (weights, False)


def _query_key_and_scale(products: Tensor) -> tuple[Tensor, Tensor, float] | None:
    """Matches `query @ key.mT * scale`, wherever the factors of the scale are applied."""
    plain, scale = unscaled(products)
    merged = unreshaped(plain)
    operands = [_in_heads(operand, products) for operand in made_by(merged, "MatMul")]
    if not operands or operands[0] is None or operands[1] is None or merged.shape[-2:] != products.shape[-2:]:
        return None
    query, query_scale = unscaled(operands[0])
    transposed_key, transposed_scale = unscaled(operands[1])
    key, key_scale = unscaled(transposed_key.transpose(2, 3))
    scale *= query_scale * transposed_scale * key_scale
    return (query, key, scale) if 1e-12 < scale < 1e12 and 0 not in query.shape else None


def _in_heads(operand: Tensor, scores: Tensor) -> Tensor | None:
    """The operand of a product as `[batch, heads, rows, columns]`, unless it is broadcast."""
    batch, heads = scores.shape[:2]
    fits = operand.shape[:-2] in ((batch, heads), (batch * heads,))
    return operand.reshape([batch, heads, *operand.shape[-2:]]) if fits else None
