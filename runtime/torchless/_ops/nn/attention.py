"""Scaled dot-product attention, on onnxruntime's fused kernel where the operands allow it."""

import math

import numpy as np

from torchless._core.dtypes import BOOL, FLOAT32, limits
from torchless._core.errors import UnsupportedError
from torchless._core.machine import IS_OLD_ONNXRUNTIME
from torchless._ops.support.promotion import common
from torchless._ops.support.registry import lowers
from torchless._trace import (
    Scalar,
    Size,
    Tensor,
    arange,
    as_tensor,
    broadcast_shapes,
    made_by,
    matmul,
    op,
    where,
)


@lowers("aten.scaled_dot_product_attention", promote=common("query", "key", "value"))
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Scalar | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise UnsupportedError("dropout_p is not supported; call model.eval() before exporting")
    if is_causal and attn_mask is not None:
        causal = causal_mask(query.shape[-2], key.shape[-2])
        attn_mask = attn_mask & causal if attn_mask.dtype == BOOL else where(causal, attn_mask, -math.inf)
        is_causal = False
    is_plain_scale = scale is None or (isinstance(scale, float) and scale > 0)
    if is_plain_scale and _fits_fused_kernel(query, key, value, enable_gqa):
        mask = None if attn_mask is None else _fused_mask(attn_mask, query.shape[2], key.shape[2])
        return _fused(query, key, value, mask, is_causal=is_causal, scale=scale)
    scores = attention_scores(query, key, attn_mask, is_causal, scale, enable_gqa)
    return matmul(attention_weights(scores), _repeat_heads(value, query.shape[-3]) if enable_gqa else value)


def attention_scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: Scalar | None, enable_gqa: bool
) -> Tensor:
    """The scaled and masked scores that go into the softmax. A masked key scores minus infinity."""
    if enable_gqa:
        key = _repeat_heads(key, query.shape[-3])
    factor = 1.0 / op.Sqrt(as_tensor(query.shape[-1], query.dtype)) if scale is None else as_tensor(scale, query.dtype)
    scores = matmul(query * factor, key.transpose(-1, -2))
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask.to(scores.dtype)
    return where(causal_mask(query.shape[-2], key.shape[-2]), scores, -math.inf) if is_causal else scores


def attention_weights(scores: Tensor) -> Tensor:
    """The softmax of the scores. A query whose keys are all masked gets zeros instead of NaN."""
    if scores.shape[-1] == 0:
        return scores
    all_masked = op.ReduceMin(scores.eq(-math.inf), [-1])
    return where(all_masked, 0.0, op.Softmax(scores, axis=-1))


@lowers("aten._scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The second result, the log of each softmax's denominator, is dead code unless gradients are wanted."""
    result = attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa=True)
    dtype = FLOAT32 if query.dtype.itemsize < 4 else query.dtype
    scores = attention_scores(query.to(dtype), key.to(dtype), attn_mask, is_causal, scale, enable_gqa=True)
    return result, op.ReduceLogSumExp(scores, [-1], keepdims=False)


def causal_mask(queries: Size, keys: Size, start: Size = 0) -> Tensor:
    """True where query `i` may see the key: up to `start + i`."""
    return arange(queries, start).unsqueeze(1) >= arange(keys)


def _fits_fused_kernel(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    if IS_OLD_ONNXRUNTIME:  # Its kernel is wrong for a single causal query, and for one whose keys are all masked.
        return False
    if not query.ndim == key.ndim == value.ndim == 4 or query.dtype != FLOAT32 or 0 in (*query.shape, *key.shape):
        return False
    # The kernel does not broadcast, except the heads of grouped-query attention.
    same_heads = key.shape[1] == value.shape[1] and (grouped or key.shape[1] in (1, query.shape[1]))
    return same_heads and query.shape[0] == key.shape[0] == value.shape[0]


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: object) -> Tensor:
    shared_key = _unrepeated(key)
    shared_value = _unrepeated(value)
    if shared_key.shape[1] == shared_value.shape[1]:
        key = shared_key
        value = shared_value
    batch, heads, length, _ = query.shape
    _, value_heads, _, width = value.shape
    if not (made_by(value, "Transpose") and isinstance(heads, int) and isinstance(value_heads, int)):
        return op.Attention(query, key, value, mask, shape=[batch, heads, length, width], **options)
    # Models transpose into heads and back. The kernel's other form takes tokens first, which cancels all of that.
    merged = [
        tensor.transpose(1, 2).reshape([batch, tensor.shape[2], tensor.shape[1] * tensor.shape[3]])
        for tensor in (query, key, value)
    ]
    shape = [batch, length, heads * width]
    result = op.Attention(*merged, mask, q_num_heads=heads, kv_num_heads=value_heads, shape=shape, **options)
    return result.reshape([batch, length, heads, width]).transpose(1, 2)


def _fused_mask(mask: Tensor, queries: Size, keys: Size) -> Tensor:
    if mask.dtype != BOOL:
        # The kernel treats the lowest float as minus infinity; to PyTorch a row of them is an even mix of all keys.
        lowest = limits(FLOAT32)[0]
        mask = mask.to(FLOAT32)
        mask = where(mask.eq(lowest), float(np.nextafter(np.float32(lowest), np.float32(0))), mask)
    return mask.expand([*broadcast_shapes(mask.shape[:-2], [1, 1]), queries, keys])


def _unrepeated(tensor: Tensor) -> Tensor:
    """Undoes `_repeat_heads`, which models also do themselves. The kernel shares heads without copying them."""
    expanded = _before(tensor, "Reshape")
    grouped = _before(expanded, "Expand")
    if grouped.ndim != 5:
        return tensor
    kv_heads = grouped.shape[1]
    if not isinstance(kv_heads, int) or not isinstance(tensor.shape[1], int):
        return tensor
    batch, heads, length, width = tensor.shape
    repeats = heads // max(kv_heads, 1)
    if grouped.shape != (batch, kv_heads, 1, length, width):
        return tensor
    if expanded.shape != (batch, kv_heads, repeats, length, width):
        return tensor
    return _before(grouped, "Unsqueeze").reshape([batch, kv_heads, length, width])


def _before(tensor: Tensor, op_type: str) -> Tensor:
    """The first input of the node that made `tensor` if that is an `op_type`, and otherwise `tensor` itself."""
    inputs = made_by(tensor, op_type)
    return inputs[0] if inputs else tensor


def _repeat_heads(tensor: Tensor, heads: Size) -> Tensor:
    *batch, kv_heads, length, width = tensor.shape
    repeated = tensor.unsqueeze(-3).expand([*batch, kv_heads, heads // kv_heads, length, width])
    return repeated.reshape([*batch, heads, length, width])
