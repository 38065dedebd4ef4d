"""Optimisers that are worth having, but must be off for a graph that has the pattern which they get wrong."""

from collections.abc import Iterator, Sequence

import onnx

from torchless._compiler.editing import graphs_in, nodes_in
from torchless._compiler.repairs import pools

_OUTPUT_DTYPE_OPSET = 21


def unsafe_optimizers(model: onnx.ModelProto) -> Iterator[str]:
    """One optimiser may bring together what another gets wrong, so the parts of a pattern count wherever they are."""
    nodes = nodes_in(model)
    operators = {node.op_type for node in nodes}
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)

    if any(pools.is_miscounted(node, opset) for node in nodes):
        yield "ConstantFolding"  # it would reveal the sizes that `pools.hide_sizes` hides

    is_interpolating = (
        attribute.name == "mode" and attribute.s != b"nearest"
        for node in nodes
        if node.op_type == "Resize"
        for attribute in node.attribute
    )
    if "Transpose" in operators and any(is_interpolating):
        # They move Transposes past a Resize, and so into layouts that its kernel does not take.
        yield from ("TransposeOptimizer_CPUExecutionProvider", "NhwcTransformer")

    if "DequantizeLinear" in operators and not operators.isdisjoint({"If", "Loop", "Scan"}):
        yield "QDQPropagationTransformer"  # it aborts the process on a value that a subgraph reads

    yield from dict.fromkeys(_unsafe_beside_outputs(nodes))

    products = {name for node in nodes if node.op_type == "MatMul" for name in node.output}
    if products and not products.isdisjoint(_values_of(model, onnx.TensorProto.DOUBLE)):
        yield "MatMulScaleFusion"  # it keeps the factor as a float32

    levels = {name for node in nodes if node.op_type == "DequantizeLinear" for name in node.input[:1]}
    levels |= {name for node in nodes if node.op_type == "QuantizeLinear" for name in node.output}
    has_signed = bool(levels) and not levels.isdisjoint(_values_of(model, onnx.TensorProto.INT8))
    if has_signed and opset >= _OUTPUT_DTYPE_OPSET:
        yield "QDQPropagationTransformer"  # its new nodes name int8 as their dtype, which the move to uint8 overlooks


def _unsafe_beside_outputs(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    """These replace a node, and leave an invalid graph if an Identity also makes one of its inputs an output.

    Two values from the same operator may have been merged by then, so only the operators are compared.
    """
    makers = {name: node.op_type for node in nodes for name in node.output}
    returned = {makers.get(name) for node in nodes if node.op_type == "Identity" for name in node.input} - {None}
    transposed = {name for node in nodes if node.op_type == "Transpose" for name in (*node.input, *node.output)}
    for node in nodes:
        if node.op_type == "Pad" and returned.intersection(map(makers.get, node.input)):
            yield "Pad_Fusion"
        is_beside_transpose = node.op_type == "Gemm" and not transposed.isdisjoint((*node.input, *node.output))
        if is_beside_transpose and returned.intersection(map(makers.get, node.input)):
            yield "GemmTransposeFusion"


def _values_of(model: onnx.ModelProto, dtype: int) -> set[str]:
    """The names of those that are computed or fed, and known to have the dtype."""
    values = (value for graph in graphs_in(model.graph) for value in (*graph.input, *graph.value_info, *graph.output))
    weights = {tensor.name for graph in graphs_in(model.graph) for tensor in graph.initializer}
    return {value.name for value in values if value.type.tensor_type.elem_type == dtype} - weights
