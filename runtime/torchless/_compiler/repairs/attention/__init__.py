"""onnxruntime holds all of an attention's scores at once, which takes memory quadratic in the length.

Long attention goes to a flash kernel if one fits. They take no mask but the causal one, so any other attention becomes
a loop over blocks of queries, in which the mask too is made one block at a time. Where the length varies, a branch
keeps short calls on the nodes that they had.
"""

import math
import sys
from collections.abc import Mapping

import onnx_ir as ir

from torchless._compiler.editing import opset_of
from torchless._compiler.repairs.attention import blocks, flash
from torchless._compiler.repairs.attention.finding import Attention, attentions_in, readers_of
from torchless._compiler.repairs.attention.writer import Writer

OPERATORS = frozenset({"Attention", "Softmax"})
BOUNDS = "bounds"
"""The key in a model's `meta` of the upper bounds that are known, by the names of its sizes."""

MAX_WHOLE_SCORES = 2**23
MAX_WHOLE_QUERIES = 512
"""Attention runs in blocks when it is past both."""

_FIRST_OPSET = 11


def attend_in_blocks(model: ir.Model) -> bool:
    if opset_of(model) < _FIRST_OPSET:
        return False
    found = attentions_in(model, lambda attention: _may_be_long(attention, model.meta.get(BOUNDS, {})))
    branches = _Branches(found)
    for attention in found:
        writer = Writer(attention.node)
        if all(isinstance(size, int) for size in _sizes(attention)):
            writer.replace_result(_attend_to_many(writer, attention))
        elif _is_long_at_least(attention):  # a size that varies may still be 0, which crashes the flash kernels
            writer.replace_result(blocks.attend(writer, attention))
        else:
            writer.replace_result(branches.choose(writer, attention))
    if any(node.domain == flash.DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports.setdefault(flash.DOMAIN, 1)
    return bool(found)


def _attend_to_many(writer: Writer, attention: Attention) -> ir.Value:
    return flash.attend(writer, attention) or blocks.attend(writer, attention)


def _sizes(attention: Attention) -> list[object]:
    """The sizes whose product is the number of scores. The last is the number of queries."""
    query = attention.query.shape
    key = attention.key.shape
    if query is None or key is None:
        return [object()]
    return [attention.merged_heads, key[attention.key_axis], *query[:-1]]


def _may_be_long(attention: Attention, bounds: Mapping[str, int]) -> bool:
    return _is_long(
        [size if isinstance(size, int) else bounds.get(str(size), sys.maxsize) for size in _sizes(attention)]
    )


def _is_long_at_least(attention: Attention) -> bool:
    return _is_long([size if isinstance(size, int) else 1 for size in _sizes(attention)])


def _is_long(sizes: list[int]) -> bool:
    return sizes[-1] > MAX_WHOLE_QUERIES and math.prod(sizes) > MAX_WHOLE_SCORES


class _Branches:
    """Chooses at run time. Layers share what they can: the choice, and the mask that short calls need."""

    def __init__(self, attentions: list[Attention]) -> None:
        self._readers = readers_of(attentions)
        self._choices: dict[object, ir.Value] = {}
        self._masks: dict[object, ir.Value] = {}

    def choose(self, writer: Writer, attention: Attention) -> ir.Value:
        shared = self._shared_masks(attention)
        is_long = self._is_long(writer, attention, shared)
        masks = {mask: self._unless_long(writer, mask, is_long, attention) for mask in shared}
        result = attention.node.outputs[0]
        long = writer.nested()
        short = writer.nested()
        in_blocks = long.graph([], [long.typed(_attend_to_many(long, attention), result)])
        whole = short.graph([], [short.copy_of(result, attention.nodes, masks)])
        return writer("If", is_long, then_branch=in_blocks, else_branch=whole)

    def _shared_masks(self, attention: Attention) -> list[ir.Value]:
        """The values that other layers make too, and that this one's own nodes read."""
        own = [node for node in attention.nodes if self._readers[node] == 1]
        inputs = dict.fromkeys(value for node in own for value in node.inputs if value and value.dtype)
        return [value for value in inputs if value.producer() in attention.nodes and value.producer() not in own]

    def _is_long(self, writer: Writer, attention: Attention, shared: list[ir.Value]) -> ir.Value:
        """Either answer gives the right result, so layers with one mask or with equal sizes can have the same."""
        sizes = _sizes(attention)
        is_named = all(isinstance(size, int) or getattr(size, "value", None) for size in sizes)
        keys = [(attention.node.graph, key) for key in ([tuple(sizes)] if is_named else shared)]
        known = [self._choices[key] for key in keys if key in self._choices]
        choice = known[0] if known else _is_long_now(writer, attention)
        self._choices |= dict.fromkeys(keys, choice)
        return choice

    def _unless_long(self, writer: Writer, mask: ir.Value, is_long: ir.Value, attention: Attention) -> ir.Value:
        """The mask, or in a long call a placeholder that nothing reads."""
        if (mask, is_long) not in self._masks:
            long = writer.nested()
            short = writer.nested()
            placeholder = long.graph([], [long.typed(long.placeholder_for(mask), mask)])
            whole = short.graph([], [short.typed(short.copy_of(mask, attention.nodes, {}), mask)])
            chosen = writer("If", is_long, then_branch=placeholder, else_branch=whole)
            self._masks[mask, is_long] = writer.typed(chosen, mask)
        return self._masks[mask, is_long]


def _is_long_now(writer: Writer, attention: Attention) -> ir.Value:
    queries, scores = blocks.measure(writer, attention)
    conditions = [writer("Greater", queries, [MAX_WHOLE_QUERIES])]
    # A product with a vector drops an axis, and is no attention.
    vectors = [operand for operand in (attention.key, attention.value) if operand.shape is None]
    conditions += [writer("Greater", writer.size(operand, -2), [1]) for operand in vectors]
    is_long = writer("Greater", scores, [MAX_WHOLE_SCORES // attention.merged_heads])
    for condition in conditions:
        is_long = writer("And", is_long, condition)
    return is_long
