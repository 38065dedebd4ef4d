"""Which operators can give some of their result's rows from the same rows of their inputs.

Axes count from the end, as broadcasting aligns them.
"""

from collections.abc import Sequence
from typing import TypeAlias

import onnx_ir as ir

from torchless._compiler.editing import constant_of, optional_input, reduced_axes, standard_nodes

Sources: TypeAlias = dict[int, int]
"""For each input that has the rows, by its index, the axis on which it has them."""

_ELEMENTWISE = frozenset(
    """Abs Add And Cast Ceil Div Equal Exp Floor Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual Log
    Max Min Mod Mul Neg Not Or Pow Reciprocal Relu Sigmoid Sign Sqrt Sub Tanh Where Xor""".split()
)
_REDUCTIONS = frozenset({"ReduceMax", "ReduceMin", "ReduceSum"})


def infer_ranks(model: ir.Model) -> None:
    """Gives the scores a rank where ONNX has lost it at a Reshape, as it does in files from before opset 14."""
    for node in standard_nodes(model, "Transpose", "MatMul", "Softmax", *_ELEMENTWISE):
        result = node.outputs[0]
        ranks = [len(value.shape) for value in node.inputs if value and value.shape is not None]
        if result.shape is not None or result.dtype is None:
            continue
        if "perm" in node.attributes:
            result.shape = ir.Shape([None] * len(node.attributes["perm"].as_ints()))
        elif ranks and len(ranks) == len(node.inputs) and (node.op_type != "MatMul" or min(ranks) >= 2):
            result.shape = ir.Shape([None] * max(ranks))


def lacks_rows(value: ir.Value, axis: int) -> bool:
    """Whether it is known to be broadcast along the axis."""
    return value.shape is not None and (len(value.shape) < -axis or value.shape[axis] == 1)


def sources(node: ir.Node, axis: int) -> Sources | None:
    """None if the node must be computed whole."""
    if node.domain or len(node.outputs) != 1:
        return None
    if node.op_type in _ELEMENTWISE:
        return dict.fromkeys(range(len(node.inputs)), axis)
    if node.op_type == "ConstantOfShape":
        return {}
    if node.op_type == "Gather":
        return _of_embedding(node, axis)
    source_axis = _axis_of_first_input(node, axis)
    return None if source_axis is None else {0: source_axis}


def _axis_of_first_input(node: ir.Node, axis: int) -> int | None:
    before = node.inputs[0].shape if node.inputs and node.inputs[0] else None
    after = node.outputs[0].shape
    match node.op_type:
        case "Clip" | "Expand":
            return axis
        case "Softmax" if axis < -1 and _is_last([_softmax_axis(node)], before):
            return axis
        case name if name in _REDUCTIONS and _is_last(reduced_axes(node), before):
            if not node.attributes.get_int("keepdims", 1):
                return axis - 1
            return axis if axis < -1 else None
        case "Trilu" if axis == -2 and node.outputs[0].dtype:
            return axis
    if before is None or after is None:
        return None
    match node.op_type:
        case "Reshape" | "Slice" if len(before) >= -axis and all(map(is_same, before[axis:], after[axis:])):
            return axis if node.op_type == "Reshape" or _is_forwards(node) else None
        case "Slice" if (cut := _constants(node, 3)) is not None:
            return None if axis in {place % len(before) - len(before) for place in cut} else axis
        case "Transpose" if "perm" in node.attributes:
            return node.attributes["perm"].as_ints()[axis] - len(before)
        case "Unsqueeze" if added := node.attributes.get_ints("axes") or _constants(node, 1):
            places = [place % len(after) - len(after) for place in added]
            return None if axis in places else axis + sum(place > axis for place in places)
    return None


def _of_embedding(node: ir.Node, axis: int) -> Sources | None:
    """A table of relative positions is looked up with an index for each query and key."""
    table = node.inputs[0].shape if node.inputs[0] else None
    if not table or node.attributes.get_int("axis", 0) != 0 or -axis < len(table):
        return None
    return {1: axis + len(table) - 1}


def _softmax_axis(node: ir.Node) -> int:
    graph = node.graph
    is_old = graph is None or graph.opset_imports.get("", 0) < 13
    return node.attributes.get_int("axis", 1 if is_old else -1)


def _is_last(axes: Sequence[int] | None, shape: ir.Shape | None) -> bool:
    return axes is not None and (list(axes) == [-1] or (shape is not None and list(axes) == [len(shape) - 1]))


def is_same(first: object, second: object) -> bool:
    return first == second and (isinstance(first, int) or getattr(first, "value", None) is not None)


def _is_forwards(node: ir.Node) -> bool:
    return optional_input(node, 4) is None or set(_constants(node, 4) or ()) == {1}


def _constants(node: ir.Node, index: int) -> list[int] | None:
    array = constant_of(optional_input(node, index))
    return None if array is None else array.ravel().tolist()
