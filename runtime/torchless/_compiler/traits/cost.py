"""What running a graph takes, in time and in memory."""

import math
from collections.abc import Iterator
from contextlib import suppress

import onnx
import onnx_ir as ir

from torchless._compiler.traits.axes import AXES
from torchless._compiler.traits.facts import MALFORMED_GRAPH_ERRORS, operator_of
from torchless._compiler.traits.results import RANDOM
from torchless._compiler.traits.shaping import SHAPING
from torchless._core.manifest import CompiledMethod

_FIXED_COST = {*AXES, *SHAPING, *RANDOM, "Constant", "DynamicQuantizeLinear", "EyeLike", "Shape", "Size"}
"""Operators whose work is settled by the shapes of their inputs and results."""
_SIZE_INPUTS = {
    **dict.fromkeys("ConstantOfShape Range".split(), slice(0, None)),
    **dict.fromkeys("Col2Im Expand OneHot Pad Reshape Resize Slice Split Squeeze Tile TopK".split(), slice(1, None)),
    **dict.fromkeys(["Unsqueeze", *(name for name in AXES if name.startswith("Reduce"))], slice(1, None)),
    **dict.fromkeys("GRU LSTM RNN".split(), slice(4, 5)),
    "Attention": slice(6, 7),
}
"""The inputs whose elements decide the sizes of an operator's results, or how much of a sequence it goes through."""
_BITS = {int(dtype): dtype.bitwidth for dtype in ir.DataType if dtype.name not in ("UNDEFINED", "STRING")}


def has_fixed_cost(model: onnx.ModelProto, method: CompiledMethod) -> bool:
    """Whether no size and no choice depends on the elements of a tensor input, on state or on chance."""
    inputs = zip(method.signature.inputs, method.graph.inputs, strict=True)
    scalars = [name for spec, name in inputs if spec.tag != "Tensor"]
    weights = [tensor.name for tensor in model.graph.initializer]
    settled = {"", *scalars, *weights}  # the values that no tensor's elements, state or chance can change
    for node in model.graph.node:
        operator = operator_of(node)
        sizes = node.input[_SIZE_INPUTS.get(operator, slice(0))]
        if operator not in _FIXED_COST or not settled.issuperset(sizes):
            return False
        is_random = operator in RANDOM or operator == "Dropout"
        if operator in ("Shape", "Size") or (settled.issuperset(node.input) and not is_random):
            settled.update(node.output)
    return settled.issuperset(method.graph.shapes.values())


def largest_tensor_bytes(model: onnx.ModelProto) -> int:
    """By the shapes that the model declares, or by ONNX's inference, which fills in those that it does not."""
    with suppress(*MALFORMED_GRAPH_ERRORS):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    return max(_static_bytes(model.graph), default=0)


def _static_bytes(graph: onnx.GraphProto) -> Iterator[int]:
    computed = {name for node in graph.node for name in node.output}
    for value in (*graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        if value.name in computed and tensor.HasField("shape") and tensor.elem_type in _BITS:
            yield math.prod(max(dim.dim_value, 0) for dim in tensor.shape.dim) * _BITS[tensor.elem_type] // 8
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _static_bytes(attribute.g)
