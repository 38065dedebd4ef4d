"""Finds each attention in a graph, with the nodes that make its scores and its mask."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import cast

import onnx_ir as ir

from torchless._compiler.editing import constant_of, operands, standard_nodes
from torchless._compiler.repairs.attention import rows
from torchless._compiler.repairs.attention.rows import Sources

ROWS = -2
"""The axis of the queries, in the query, the scores and the result."""
MASK = 3

_MAX_NODES = 256
_MAX_STEPS = 12  # between a softmax and either product
_PLAIN_ATTRIBUTES = frozenset(
    "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision".split()
)


@dataclass
class Attention:
    node: ir.Node
    """The `Attention`, or the product of the weights and the values."""
    product: ir.Node
    """The `Attention`, or the product of the queries and the keys."""
    plan: dict[tuple[ir.Value, int], Sources] = field(default_factory=dict)
    """How the values that are made in blocks get their rows on an axis. The others are made whole, and then cut."""
    nodes: dict[ir.Node, None] = field(default_factory=dict)
    """The nodes that make those values, as an ordered set."""

    @property
    def query(self) -> ir.Value:
        return cast("ir.Value", self.product.inputs[0])

    @property
    def key(self) -> ir.Value:
        return cast("ir.Value", self.product.inputs[1])

    @property
    def value(self) -> ir.Value:
        return cast("ir.Value", self.node.inputs[2 if self.is_fused else 1])

    @property
    def is_fused(self) -> bool:
        return self.node is self.product

    @property
    def key_axis(self) -> int:
        return -2 if self.is_fused else -1

    @property
    def merged_heads(self) -> int:
        """How many heads lie side by side in the query's last dimension."""
        is_merged = self.is_fused and len(self.query.shape or ()) == 3
        return max(self.node.attributes.get_int("q_num_heads", 1), 1) if is_merged else 1


def attentions_in(model: ir.Model, is_wanted: Callable[[Attention], bool]) -> list[Attention]:
    """Those whose scores nothing else reads, in the graph's order."""
    rows.infer_ranks(model)
    candidates = (_fused(node) or _spelled_out(node) for node in standard_nodes(model, "Attention", "MatMul"))
    found = [attention for attention in candidates if attention and is_wanted(attention)]
    whole: set[ir.Node] = set()
    while True:
        planned = [attention for attention in found if _plan(attention, whole)]
        needed = _needed_whole(planned)
        if not needed:
            return planned
        whole |= needed


def readers_of(attentions: Iterable[Attention]) -> Counter[ir.Node]:
    """For each node, how many of the attentions make it in blocks."""
    return Counter(node for attention in attentions for node in attention.nodes)


def _fused(node: ir.Node) -> Attention | None:
    """One with a cache, or with more results than the first, is left alone."""
    if node.op_type != "Attention" or any(node.inputs[MASK + 1 :]) or len(node.outputs) > 1:
        return None
    query, key, value = (*node.inputs, None, None, None)[:3]
    if not (query and key and value and query.shape and key.shape) or min(len(query.shape), len(key.shape)) < 3:
        return None
    has_two_masks = node.attributes.get_int("is_causal", 0) and any(node.inputs[MASK:])
    if has_two_masks or not _PLAIN_ATTRIBUTES.issuperset(node.attributes):
        return None
    return Attention(node, node)


def _spelled_out(node: ir.Node) -> Attention | None:
    softmax = _nearest(node.inputs[:1], "Softmax") if node.op_type == "MatMul" else None
    product = _nearest(softmax.inputs, "MatMul") if softmax else None
    if product is None or len(product.inputs) != 2 or len(node.inputs) != 2:
        return None
    if not all(operand and _may_be_an_operand(operand) for operand in (*product.inputs, node.inputs[1])):
        return None
    return Attention(node, product)


def _may_be_an_operand(value: ir.Value) -> bool:
    """onnxruntime prepares weights and fuses quantised products only where it sees their nodes together."""
    is_matrix = value.shape is None or len(value.shape) >= 2
    return is_matrix and not operands(value, "DequantizeLinear") and constant_of(value) is None


def _nearest(values: Iterable[ir.Value | None], op_type: str) -> ir.Node | None:
    """The closest such node that the values come from, with no product between."""
    for _ in range(_MAX_STEPS):
        nodes = dict.fromkeys(node for value in values if value and (node := value.producer()) and not node.domain)
        for node in nodes:
            if node.op_type == op_type:
                return node
        values = [value for node in nodes if node.op_type not in ("MatMul", "Gemm") for value in node.inputs]
    return None


def _plan(attention: Attention, whole: set[ir.Node]) -> bool:
    """Fills in the plan, with the `whole` nodes left out. Returns whether it reaches back to the query."""
    result = attention.node.outputs[0]
    attention.plan = {}
    attention.nodes = {}
    pending = [(result, ROWS)]
    while pending and len(attention.nodes) < _MAX_NODES:
        value, axis = pending.pop()
        node = value.producer()
        if node is None or node in whole or (value, axis) in attention.plan or rows.lacks_rows(value, axis):
            continue
        if node is attention.product or node is attention.node:
            if axis != ROWS:
                return False
            sources = {0: ROWS, MASK: ROWS} if attention.is_fused else {0: ROWS}
        elif (found := rows.sources(node, axis)) is not None and not _is_only_a_vector(value):
            sources = found
        else:
            continue
        attention.plan[value, axis] = sources
        attention.nodes[node] = None
        for index, source in enumerate(node.inputs):
            if source and index in sources and not (node is attention.product and index == 0):
                pending.append((source, sources[index]))
    return not pending and attention.product in attention.nodes


def _is_only_a_vector(value: ir.Value) -> bool:
    """Positions are cheap to make whole, and other nodes tend to read them."""
    return bool(operands(value, "Unsqueeze")) and sum(size != 1 for size in value.shape or (None, None)) <= 1


def _needed_whole(attentions: list[Attention]) -> set[ir.Node]:
    """The nodes of the plans whose results something reads in one piece."""
    in_blocks: set[object] = set()
    in_one_piece: set[object] = set()
    for attention in attentions:
        for (value, _), sources in attention.plan.items():
            node = value.producer()
            for index, source in enumerate(node.inputs if node else ()):
                is_in_blocks = index in sources and (source, sources[index]) in attention.plan
                (in_blocks if is_in_blocks else in_one_piece).add((node, index))
    in_blocks -= in_one_piece
    return {
        node
        for attention in attentions
        for node in attention.nodes
        if node is not attention.node
        and (node.outputs[0].is_graph_output() or not in_blocks.issuperset(node.outputs[0].uses()))
    }
