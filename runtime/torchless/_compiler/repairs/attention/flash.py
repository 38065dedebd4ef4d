"""onnxruntime's flash kernels, which are faster than blocks and hold less, for attention that has no mask.

`MultiHeadAttention` takes its flash path only with no mask, bias or cache, and if it is not causal.
`GroupQueryAttention` is always causal. Both size their tiles by the L2 cache.
"""

import os
import sys

import numpy as np
import onnx_ir as ir

from torchless._compiler.repairs.attention.finding import MASK, ROWS, Attention
from torchless._compiler.repairs.attention.rows import is_same
from torchless._compiler.repairs.attention.writer import Writer
from torchless._core.machine import IS_OLD_ONNXRUNTIME

DOMAIN = "com.microsoft"

_SC_LEVEL2_CACHE_SIZE = 191
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def attend(writer: Writer, attention: Attention) -> ir.Value | None:
    """None if neither kernel fits."""
    node = attention.node
    operands = [attention.query, attention.key, attention.value]
    if not attention.is_fused or any(node.inputs[MASK:]) or not _has_flash_kernels():
        return None
    scale = node.attributes.get_float("scale", 1.0)
    if {"softcap", "softmax_precision"} & node.attributes.keys() or not scale > 0:  # to them, 0 means the default
        return None
    layouts = [_heads_and_width(operand, node, index) for index, operand in enumerate(operands)]
    if layouts[0] is None or layouts[1] is None or layouts[1] != layouts[2] or layouts[0][1] != layouts[1][1]:
        return None
    heads, width = layouts[0]
    kv_heads = layouts[1][0]
    is_causal = node.attributes.get_int("is_causal", 0)
    if is_causal and (width % 8 or not _has_a_key_for_each_query(attention)):
        return None
    if not is_causal and heads != kv_heads:
        return None

    attributes = {"num_heads": heads} | ({"scale": scale} if "scale" in node.attributes else {})
    merged = [_merged(writer, operand) for operand in operands]
    if is_causal:
        length = writer("Cast", writer.size(attention.query, ROWS), to=ir.DataType.INT32)
        batch = writer.part(writer("Shape", attention.query), 0, 1)
        last_keys = writer("Expand", writer("Sub", length, np.int32(1)), batch)
        inputs = [*merged, None, None, last_keys, writer.scalar(length)]
        result = writer.custom(DOMAIN, "GroupQueryAttention", inputs, attributes | {"kv_num_heads": kv_heads}, 3)
    else:
        result = writer.custom(DOMAIN, "MultiHeadAttention", merged, attributes, 1)
    if merged[0] is attention.query:
        return result
    return writer("Transpose", writer("Reshape", result, [0, 0, heads, width]), perm=_SWAP_HEADS_AND_TOKENS)


def _has_flash_kernels() -> bool:
    """Where the system does not give the cache's size, the kernels hold all the scores, or use tiles of one row."""
    try:
        return not IS_OLD_ONNXRUNTIME and sys.platform == "linux" and os.sysconf(_SC_LEVEL2_CACHE_SIZE) > 0
    except (OSError, ValueError):
        return False


def _heads_and_width(operand: ir.Value, node: ir.Node, index: int) -> tuple[int, int] | None:
    """None unless the operand is float32, and both are fixed."""
    if operand.dtype != ir.DataType.FLOAT or operand.shape is None:
        return None
    match list(operand.shape), node.attributes.get_int("kv_num_heads" if index else "q_num_heads", 0):
        case [_, int(heads), _, int(width)], _ if heads and width:
            return heads, width
        case [_, _, int(merged)], heads if heads > 0 and merged and merged % heads == 0:
            return heads, merged // heads
    return None


def _has_a_key_for_each_query(attention: Attention) -> bool:
    query = attention.query.shape
    key = attention.key.shape
    return query is not None and key is not None and is_same(query[ROWS], key[ROWS])


def _merged(writer: Writer, operand: ir.Value) -> ir.Value:
    """The kernels take `[batch, tokens, heads * width]`."""
    if len(operand.shape or ()) == 3:
        return operand
    return writer("Reshape", writer("Transpose", operand, perm=_SWAP_HEADS_AND_TOKENS), [0, 0, -1])
