"""Picks tokens before the work that treats each token alone, where a model picks them after it.

A classifier keeps one token of its last layer, and so needs only one row of most of that layer's products.
"""

import functools
import math

import onnx_ir as ir

from torchless._compiler.fusions.patterns import attribute, number
from torchless._core.dtypes import FLOAT32
from torchless._trace import Builder, Size, Tensor, made_by
from torchless._trace.builder import LAYER

_PRODUCTS = frozenset({"Gemm", "MatMul", "MatMulNBits"})
_NORMS = frozenset({"LayerNormalization", "RMSNormalization"})
_ELEMENTWISE = frozenset("Add Sub Mul Div Gelu Relu Sigmoid Tanh Erf".split())


def hoist_selections(builder: Builder) -> bool:
    """Returns whether any selection was moved."""
    hoisted = False
    for node in [node for node in builder.main if node.op_type in ("Gather", "Slice")]:
        picked = builder.tensor_of(node.outputs[0])
        if _picks_one_token(picked, node.op_type) and picked.value.uses():
            inner = _nodes_to_narrow(builder, node)
            if any(other.op_type in _PRODUCTS for other in inner):
                _hoist(builder, node, inner)
                hoisted = True
    if hoisted:
        builder.main.sort()
    return hoisted


def _picks_one_token(picked: Tensor, op_type: str) -> bool:
    source, *limits = made_by(picked, op_type)
    if source.ndim != 3 or source.shape[1] == 1 or not isinstance(source.shape[2], int) or 0 in source.shape:
        return False
    if op_type == "Gather":
        return attribute(picked, "axis") == 1 and limits[0].ndim == 0
    start, stop, axis, _ = map(number, limits)
    takes_last = start == -1 and stop is not None and stop > 2**62
    return axis == 1 and (picked.shape[1] == 1 or takes_last)


def _nodes_to_narrow(builder: Builder, selection: ir.Node) -> set[ir.Node]:
    """The nodes that treat each token alone, and whose results lead nowhere but to the selection."""
    inner: set[ir.Node] = set()
    waiting = made_by(builder.tensor_of(selection.outputs[0]), selection.op_type)[:1]
    while waiting:
        tensor = waiting.pop()
        node = tensor.value.producer()
        uses = tensor.value.uses()
        if node is None or node in inner or not all(use.node in inner or use.node is selection for use in uses):
            continue
        operands = _token_operands(tensor, node) if tensor.dtype == FLOAT32 else []
        if operands:
            inner.add(node)
            waiting += operands
    return inner


def _token_operands(result: Tensor, node: ir.Node) -> list[Tensor]:
    """The operands that have a row for each token. The list is empty if the node mixes tokens."""
    operands = made_by(result, node.op_type) if len(node.outputs) == 1 else []
    if not operands:
        return []
    first, *others = operands
    if node.op_type in _ELEMENTWISE:
        whole = [operand for operand in operands if operand.shape == result.shape]
        return whole if all(operand in whole or operand.ndim <= 1 for operand in operands) else []
    if node.op_type in _PRODUCTS:
        shared = all(other.data is not None for other in others) and not attribute(result, "transA")
        fits = shared and (node.op_type == "MatMulNBits" or [other.ndim for other in others] in ([2], [2, 1]))
    else:
        fits = node.op_type == "Reshape" or (node.op_type in _NORMS and attribute(result, "axis") == -1)
        fits = fits and first.shape[-1:] == result.shape[-1:]
    return [first] if fits and first.ndim > 1 and isinstance(first.shape[-1], int) else []


def _hoist(builder: Builder, selection: ir.Node, inner: set[ir.Node]) -> None:
    picked = builder.tensor_of(selection.outputs[0])
    source = made_by(picked, selection.op_type)[0]
    rows = math.prod(picked.shape[:-1])

    def emit_copy(node: ir.Node, operands: dict[ir.Value, Tensor], shape: list[Size]) -> Tensor:
        inputs = [operands.get(value, builder.tensor_of(value)) if value else None for value in node.inputs]
        builder.layer = node.metadata_props.get(LAYER, "")
        return builder.emit_typed(node.op_type, inputs, node.attributes, [(FLOAT32, shape)], node.domain)[0]

    @functools.cache
    def narrowed(value: ir.Value) -> Tensor:
        """The rows of the picked token, as a matrix."""
        tensor = builder.tensor_of(value)
        node = value.producer()
        width = tensor.shape[-1]
        if node is None or node not in inner:
            tokens = tensor.reshape([*source.shape[:2], width])
            return emit_copy(selection, {source.value: tokens}, [*picked.shape[:-1], width]).reshape([rows, width])
        operands = {operand.value: narrowed(operand.value) for operand in _token_operands(tensor, node)}
        if node.op_type == "Reshape":
            return next(iter(operands.values()))
        return emit_copy(node, operands, [rows, width])

    picked.value.replace_all_uses_with(narrowed(source.value).reshape(picked.shape).value)
