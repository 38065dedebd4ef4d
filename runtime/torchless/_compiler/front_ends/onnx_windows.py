"""Works out how large an image must be for the pools of a user's graph, which divide by zero on one that is too small.

A guard between two layers would take the image out of onnxruntime's blocked layout and put it back. So each pool's
need is carried upstream through the layers before it, usually all the way to an input of the graph.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import helper

ShapeOf: TypeAlias = Callable[[str], tuple[int, ...] | None]
"""What inference says of a value's shape, with 0 for a size that it does not know."""

_POOLS = frozenset({"AveragePool", "MaxPool"})
_GLOBAL_POOLS = frozenset({"GlobalAveragePool", "GlobalMaxPool"})
_KEEP_SIZES = frozenset(
    """BatchNormalization Cast Clip DequantizeLinear Dropout Elu Gelu HardSigmoid HardSwish Identity LeakyRelu LRN
    PRelu QuantizeLinear Relu Sigmoid Tanh""".split()
)
_BROADCASTING = frozenset({"Add", "Div", "Mul", "Sub"})


def least_sizes(nodes: Sequence[onnx.NodeProto], shape_of: ShapeOf) -> dict[int, list[int]]:
    """By a node's position, the least height and width of its first input. Only 2-d pools have the blocked layout."""
    producers = {node.output[0]: position for position, node in enumerate(nodes) if node.input and node.output}
    needs: dict[int, list[int]] = {}
    for position, node in reversed(list(enumerate(nodes))):
        if not node.input:
            continue
        if node.op_type in _GLOBAL_POOLS and len(shape_of(node.input[0]) or range(4)) == 4:
            _demand(needs, position, [1, 1])
        elif node.op_type in _POOLS:
            own = _for_window(node, [1, 1], shape_of)
            if own:
                _demand(needs, position, own)
        if position not in needs:
            continue
        need = needs[position]
        known = (shape_of(node.input[0]) or (0, 0))[-2:]
        producer = producers.get(node.input[0], position)
        if len(known) == 2 and known[0] >= need[0] and known[1] >= need[1]:
            del needs[position]
        elif producer < position:
            earlier = _for_result(nodes[producer], need, shape_of)
            if earlier:
                _demand(needs, producer, earlier)
                del needs[position]
    return needs


def _demand(needs: dict[int, list[int]], position: int, sizes: list[int]) -> None:
    needs[position] = list(map(max, needs.get(position, sizes), sizes))


def _for_result(node: onnx.NodeProto, sizes: list[int], shape_of: ShapeOf) -> list[int] | None:
    """What the node's first input needs for its result to have `sizes`, or None if that does not follow."""
    if node.op_type == "Conv" or node.op_type in _POOLS:
        return _for_window(node, sizes, shape_of)
    if node.op_type in _KEEP_SIZES or (node.op_type == "Concat" and _attributes(node).get("axis") == 1):
        return sizes
    if node.op_type in _GLOBAL_POOLS or node.op_type in _BROADCASTING:
        is_image = len(shape_of(node.input[0]) or ()) == 4
        return sizes if is_image and sizes == [1, 1] else None
    return None


def _for_window(node: onnx.NodeProto, counts: list[int], shape_of: ShapeOf) -> list[int] | None:
    """The least sizes in which the node's window takes `counts` places, or None if it is no 2-d window."""
    attributes = _attributes(node)
    weight = shape_of(node.input[1]) if len(node.input) > 1 else None
    kernel = attributes.get("kernel_shape") or list((weight or ())[2:])
    strides = attributes.get("strides", [1, 1])
    dilations = attributes.get("dilations", [1, 1])
    pads = attributes.get("pads", [0] * 4)
    if [len(kernel), len(strides), len(dilations), len(pads)] != [2, 2, 2, 4]:
        return None
    sizes = []
    for axis, count in enumerate(counts):
        shortfall = (kernel[axis] - 1) * dilations[axis] - pads[axis] - pads[2 + axis]
        if attributes.get("auto_pad") in (b"SAME_UPPER", b"SAME_LOWER"):
            shortfall = 0
        elif attributes.get("ceil_mode"):
            shortfall -= strides[axis] - 1
        size = (count - 1) * strides[axis] + shortfall + 1
        sizes.append(min(max(size, 1), sys.maxsize))
    return sizes


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """The node's attributes, without those in a function that refer to its caller's and so have no value."""
    return {item.name: helper.get_attribute_value(item) for item in node.attribute if not item.ref_attr_name}
