"""Without VNNI, x86 multiplies uint8 activations by int8 weights with an instruction that clips sums to 16 bits.

The same weights as uint8, with their zero point moved to match, take a kernel that does not.
onnxruntime has an option for this, but with it some valid graphs fail to load.
"""

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import Patch, constant_of, operands, optional_input
from torchless._compiler.repairs.quantization import is_weight
from torchless._core.machine import int8_products_saturate

_WEIGHT_AND_ZERO_POINT = {
    "DequantizeLinear": (0, 2),
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
    "QGemm": (3, 5),
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "MatMulIntegerToFloat": (1, 5),
    "DynamicQuantizeMatMul": (1, 3),
    "QAttention": (1, 7),
}
"""The positions of those two among each operator's inputs."""
OPERATORS = frozenset(_WEIGHT_AND_ZERO_POINT)

_PRODUCTS = ("MatMul", "Gemm", "Conv")
_LARGEST_SAFE_LEVEL = 64  # two products with 255 then still fit


def make_weights_unsigned(model: ir.Model) -> bool:
    if not int8_products_saturate():
        return False
    nodes = [node for node in model.graph.all_nodes() if node.op_type in OPERATORS and _may_saturate(node)]
    for node in nodes:
        _shift_operands(node)
    return bool(nodes)


def _may_saturate(node: ir.Node) -> bool:
    weight = optional_input(node, _WEIGHT_AND_ZERO_POINT[node.op_type][0])
    if weight is None or weight.dtype != ir.DataType.INT8:
        return False
    if node.op_type == "DequantizeLinear":
        if not is_weight(weight):
            return _is_signed_factor(node)
    elif node.inputs[0] is not None and node.inputs[0].dtype == ir.DataType.INT8:
        return False  # there is no kernel for signed activations with unsigned weights
    levels = constant_of(weight)
    return levels is None or max(int(levels.max(initial=0)), -int(levels.min(initial=0))) > _LARGEST_SAFE_LEVEL


def _is_signed_factor(dequantize: ir.Node) -> bool:
    """Whether an activation takes a weight's place in a product, and is one that onnxruntime leaves signed.

    It makes unsigned only those that go from one QuantizeLinear through one DequantizeLinear to one reader.
    """
    levels = dequantize.inputs[0]
    result = dequantize.outputs[0]
    is_factor = any(reader.op_type in _PRODUCTS and position == 1 for reader, position in result.uses())
    is_lone_pair = (
        levels is not None and operands(levels, "QuantizeLinear") and all(map(_has_one_reader, (levels, result)))
    )
    return is_factor and not is_lone_pair


def _has_one_reader(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def _shift_operands(node: ir.Node) -> None:
    """onnxruntime folds the new nodes when it makes the session."""
    patch = Patch(node)

    def shifted(value: ir.Value | None) -> ir.Value:
        wide = patch("Add", patch("Cast", value, to=ir.DataType.INT32), np.int32(128))
        return patch("Cast", wide, to=ir.DataType.UINT8)

    weight_index, zero_index = _WEIGHT_AND_ZERO_POINT[node.op_type]
    zero_point = optional_input(node, zero_index)
    if zero_point is None and node.op_type == "DequantizeLinear":
        zero_point = patch("Expand", np.int8(0), patch("Shape", node.inputs[1]))  # one for each scale
    elif zero_point is None:
        zero_point = patch("Identity", np.int8(0))
    node.resize_inputs(max(len(node.inputs), zero_index + 1))
    patch.replace_input(zero_index, shifted(zero_point))
    patch.replace_input(weight_index, shifted(node.inputs[weight_index]))
