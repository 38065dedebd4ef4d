"""Optimisers that are worth having, but must be off for a graph that has the pattern which they get wrong."""

from collections.abc import Iterator

import onnx

from torchless._compiler.editing import graphs_in, nodes_in

_OUTPUT_DTYPE_OPSET = 21


def unsafe_optimizers(model: onnx.ModelProto) -> Iterator[str]:
    """One optimiser may bring together what another gets wrong, so the parts of a pattern count wherever they are."""
    nodes = nodes_in(model)
    operators = {node.op_type for node in nodes}
    types = _types(model)

    def is_matrix(name: str) -> bool:
        return name in types and len(types[name].shape.dim) >= 2

    if "Transpose" in operators:
        if not all(is_matrix(name) for node in nodes if node.op_type == "MatMul" for name in node.input):
            yield "MatmulTransposeFusion"  # 1.32's fused kernel ignores the transpose if the other operand is a vector
        if "Resize" in operators:
            yield "TransposeOptimizer_CPUExecutionProvider"  # it moves Resize to layouts that the kernel does not take

    weights = {tensor.name for graph in graphs_in(model.graph) for tensor in graph.initializer}
    levels = {name for node in nodes if node.op_type == "DequantizeLinear" for name in node.input[:1]}
    levels |= {name for node in nodes if node.op_type == "QuantizeLinear" for name in node.output}
    has_signed = any(name in types and types[name].elem_type == onnx.TensorProto.INT8 for name in levels - weights)
    if has_signed and any(not entry.domain and entry.version >= _OUTPUT_DTYPE_OPSET for entry in model.opset_import):
        yield "QDQPropagationTransformer"  # its new nodes name int8 as their dtype, which the move to uint8 overlooks


def _types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    """The dtype and shape of each value, as far as they are known."""
    types = {}
    for graph in graphs_in(model.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            types[value.name] = value.type.tensor_type
        for tensor in graph.initializer:
            types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims).tensor_type
    return types
