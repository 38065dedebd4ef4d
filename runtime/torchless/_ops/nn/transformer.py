"""The fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer."""

import math

from torchless._core.dtypes import BOOL
from torchless._ops.linalg.matmul import linear
from torchless._ops.nn.normalization import layer_norm
from torchless._ops.pointwise.activation import gelu
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, full, matmul, op, where

_SOURCE_MASK = 0  # The `mask_type` of a [queries, keys] mask, as opposed to a padding mask of [batch, keys].


@lowers("aten._native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Any element of the mask that is not zero hides a key, even if the mask is of floats."""
    width = embed_dim // num_head

    def heads(input: Tensor, part: int) -> Tensor:
        weight, bias = (whole.narrow(0, part * embed_dim, embed_dim) for whole in (qkv_weight, qkv_bias))
        return linear(input, weight, bias).reshape([*input.shape[:2], num_head, width]).transpose(1, 2)

    scores = matmul(heads(query, 0) * width**-0.5, heads(key, 1).transpose(2, 3))
    if mask is not None:
        is_padding = mask.ndim == 2 and mask_type != _SOURCE_MASK
        if is_padding:
            mask = mask.unsqueeze(1).unsqueeze(1)
        scores = where(mask.to(BOOL), -math.inf, scores)
    weights = op.Softmax(scores, axis=-1)
    attended = matmul(weights, heads(value, 2)).transpose(1, 2).reshape(query.shape)
    result = linear(attended, proj_weight, proj_bias)
    if not need_weights:
        return result, full([0], 0, query.dtype)
    return result, op.ReduceMean(weights, [1], keepdims=False) if average_attn_weights else weights


@lowers("aten._transformer_encoder_layer_fwd")
def encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return multi_head_attention(x, x, x, embed_dim, num_heads, *weights, mask, False, True, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = linear(x, ffn_weight_1, ffn_bias_1)
        return linear(gelu(hidden) if use_gelu else op.Relu(hidden), ffn_weight_2, ffn_bias_2)

    for block, weight, bias in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            src = src + block(layer_norm(src, [embed_dim], weight, bias, eps))
        else:
            src = layer_norm(src + block(src), [embed_dim], weight, bias, eps)
    return src
