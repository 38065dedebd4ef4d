"""Rounds a single token's activations in two nodes, where several tokens need seven.

For one row, XNNPACK's quantisation by token is ONNX's of a whole tensor. That saves a tenth of a 4-bit language model's
time to decode, so such a model gets a second branch for calls of one token. onnxruntime packs their weights only once.
"""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from torchless._core.manifest import Update
from torchless._ops.quantized.linear import ROUNDED_ROWS


def specialise(model: ir.Model, notes: Mapping[ir.Value, object], updates: Sequence[Update]) -> bool:
    """Shortens the rounding of single rows. Returns whether the graph rounds any activations."""
    graph = model.graph
    rounded = {value.name for value, note in notes.items() if note is ROUNDED_ROWS}
    if not rounded:
        return False
    _shorten(graph, _single_rows(graph, rounded, [1]))
    counts = [update.in_place.tokens for update in updates if update.in_place]
    if counts and isinstance(counts[0], tuple):
        name, axis = counts[0]
        tokens = next(value for value in graph.inputs if value.name == name)
        if tokens.shape:
            ones = [1, tokens.shape[axis]]
            if _single_rows(graph, rounded, ones):
                branch = _branch_for_one(graph, tokens, axis)
                _shorten(branch, _single_rows(branch, rounded, ones))
    RemoveUnusedNodesPass()(model)
    return True


def _single_rows(graph: ir.Graph, rounded: Collection[object], ones: Collection[object]) -> list[ir.Node]:
    """The last node of each rounding that is in use, and whose leading sizes are all among `ones`."""
    found = []
    for node in graph:
        result = node.outputs[0]
        is_used_rounding = result.name in rounded and result.uses()
        if is_used_rounding and result.shape and all(size in ones for size in result.shape[:-1]):
            found.append(node)
    return found


def _shorten(graph: ir.Graph, roundings: list[ir.Node]) -> None:
    """Replaces each `Round(input / step) * step`, given by its last node, with a quantize and a dequantize node."""
    for product in roundings:
        (result,) = product.outputs
        quotient = product.predecessors()[0].predecessors()[0]
        levels = ir.node("DynamicQuantizeLinear", quotient.inputs[:1], num_outputs=3)
        restored = ir.node("DequantizeLinear", levels.outputs)
        for index, value in enumerate([*levels.outputs, *restored.outputs]):
            value.name = f"{result.name}_single_{index}"
        restored.outputs[0].type = result.type
        restored.outputs[0].shape = result.shape
        graph.insert_after(product, [levels, restored])
        result.replace_all_uses_with(restored.outputs[0])


def _branch_for_one(graph: ir.Graph, tokens: ir.Value, axis: int) -> ir.Graph:
    """Moves all nodes into both branches of an If, and returns the one that runs if `tokens.shape[axis]` is 1."""
    nodes = list(graph)
    outputs = list(graph.outputs)
    results = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in outputs]
    graph.outputs.clear()
    graph.remove(nodes)
    for value in outputs:
        value.name = f"branch_{value.name}"
    several = ir.Graph([], outputs, nodes=nodes, name="several_tokens")
    one = several.clone(allow_outer_scope_values=True)
    one.name = "one_token"
    count = ir.node("Shape", [tokens], {"start": axis, "end": axis + 1})
    unit = ir.node("Constant", [], {"value_ints": [1]})
    is_one = ir.node("Equal", [*count.outputs, *unit.outputs])
    choice = ir.node("If", is_one.outputs, {"then_branch": one, "else_branch": several}, outputs=results)
    graph.extend([count, unit, is_one, choice])
    graph.outputs.extend(results)
    return one
