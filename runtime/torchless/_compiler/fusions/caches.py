"""Attention that adds its tokens to a KV cache where it lies, so that nothing of the cache is copied.

The engine has to know beforehand which rows will change, to put them back if the call fails. So this applies where
the position is an input of the method, and the number of tokens is fixed or is a size of an input.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from torchless._compiler.fusions.patterns import unreshaped
from torchless._core.dtypes import FLOAT32, INT32, INT64
from torchless._core.manifest import Span
from torchless._ops.vendor.llama import Appended, CausalAttention
from torchless._trace import Size, Tensor, as_tensor, made_by, notes, op, size_vector
from torchless._trace.context import current


@dataclass(frozen=True)
class InPlace:
    """The note on an updated cache: the kernel takes the graph input `past`, and gives `present` in the same memory."""

    base: Tensor
    past: Tensor
    present: Tensor
    span: Span


def cached_attention(result: Tensor) -> Tensor | None:
    builder = current()
    call = notes().get(result.value)
    if not isinstance(call, CausalAttention) or builder.scope.graph is not builder.main:
        return None
    keys = notes().get(call.key.value)
    values = notes().get(call.value.value)
    if not isinstance(keys, Appended) or not isinstance(values, Appended) or not _fits_kernel(call, keys, values):
        return None
    position = _input_that_starts_with(call.start)
    tokens = values.rows.shape[1]
    if not position or any(_input_that_starts_with(update.start) != position for update in (keys, values)):
        return None
    span = _span(position, tokens)
    if span is None:
        return None
    _, _, heads, width = call.query.shape
    _, capacity, shared_heads, _ = call.key.shape
    layout = [1, shared_heads, capacity, width]
    total = as_tensor(call.start + tokens, INT32)
    pasts = [builder.input(FLOAT32, layout) for _ in (keys, values)]
    new_rows = [_merge_heads(tensor, tokens) for tensor in (call.query, keys.rows, values.rows)]
    last_position = (total - 1).reshape([1])
    inputs = [*new_rows, *pasts, last_position, total]
    attended, *presents = builder.emit_typed(
        "GroupQueryAttention",
        inputs,
        {"num_heads": heads, "kv_num_heads": shared_heads, "scale": float(call.scale or 0)},
        [(FLOAT32, inputs[0].shape), (FLOAT32, layout), (FLOAT32, layout)],
        "com.microsoft",
    )
    for cache, update, past, present in zip((call.key, call.value), (keys, values), pasts, presents, strict=True):
        notes()[cache.value] = InPlace(update.base, past, present, span)
    return attended.reshape([1, tokens, heads, width])


def take_over_inputs(graph: ir.Graph, caches: Sequence[InPlace]) -> bool:
    """Feeds state straight to the kernels. False if a cache has another reader, or is not state's final value."""
    pasts = {value for node in graph if node.op_type == "GroupQueryAttention" for value in node.inputs[3:5]}
    if pasts != {cache.past.value for cache in caches} or any(cache.base.value.uses() for cache in caches):
        return False
    replaced = {cache.base.value for cache in caches}
    kept = [
        value
        for value in graph.inputs
        if value not in replaced and (value in pasts or str(value.name).startswith(("input", "state")))
    ]
    graph.inputs.clear()
    graph.inputs.extend(kept)
    for cache in caches:
        cache.past.value.name = cache.base.value.name
    return True


def _fits_kernel(call: CausalAttention, keys: Appended, values: Appended) -> bool:
    sizes = [*call.query.shape[2:], *call.key.shape]
    return (
        all(isinstance(size, int) for size in sizes)
        and call.key.shape == call.value.shape
        and call.query.shape[0] == call.key.shape[0] == 1
        and call.query.shape[3] == call.key.shape[3]
        and call.query.shape[2] % call.key.shape[2] == 0
        and call.key.shape[3] % 8 == 0
        and (call.scale is None or (isinstance(call.scale, float) and call.scale > 0))
        and keys.base.value is not values.base.value
        and all(update.rows.dtype == FLOAT32 and _is_input(update.base, "state") for update in (keys, values))
    )


def _is_input(tensor: Tensor, kind: str) -> bool:
    return tensor.value.is_graph_input() and str(tensor.value.name).startswith(kind)


def _input_that_starts_with(position: Size) -> str | None:
    """The name of the method's input whose first element `position` is."""
    tensor = unreshaped(as_tensor(position, INT64))
    while operands := made_by(tensor, "Gather") or made_by(tensor, "Slice"):
        if operands[1].data is None or operands[1].data.any():
            return None
        tensor = unreshaped(operands[0])
    return tensor.value.name if _is_input(tensor, "input") else None


def _span(position: str, tokens: Size) -> Span | None:
    if isinstance(tokens, int):
        return Span(position, tokens)
    for tensor in current().inputs:
        if _is_input(tensor, "input") and tokens in tensor.shape:
            return Span(position, (str(tensor.value.name), tensor.shape.index(tokens)))
    return None


def _merge_heads(tensor: Tensor, tokens: Size) -> Tensor:
    shape = [1, tokens, tensor.shape[2] * tensor.shape[3]]
    if tensor.shape[1] == tokens:
        return tensor.reshape(shape)
    # The two numbers of tokens are not known to be equal, so this fails at run time if they differ.
    return op.Reshape(tensor, size_vector(shape), allowzero=1, shape=shape)
