"""Spells a graph so that OpenVINO takes all of it. Each node left to the CPU cuts it apart, and some cuts fail."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx_ir as ir
from msgspec.structs import replace

from torchless._compiler.tuning.openvino_faults import first_fault
from torchless._core.manifest import Graph

# It takes some of these for Microsoft's operators of the same names.
_SPELLED_OUT = [("", name) for name in ("Attention", "RotaryEmbedding", "RMSNormalization")]
_NOT_ON_SCALARS = frozenset(
    """Abs Cos Erf GreaterOrEqual IsNaN LessOrEqual Log Mod Not Or Reciprocal Relu Round Sigmoid Sign Sin Tanh
    Xor""".split()
)


def adapt(graph: Graph, folder: Path) -> Graph:
    """The graph in a new file, or the same one marked as declined."""
    path = folder / str(graph.file)
    try:
        proto = onnx.load(path, load_external_data=False)
        proto = onnx.inliner.inline_selected_functions(proto, _SPELLED_OUT, inline_schema_functions=True)
        model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    except (RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        return replace(graph, declined=f"the graph's types cannot be checked for OpenVINO ({error})")
    ir.external_data.set_base_dir(model.graph, folder)
    fault = first_fault(model.graph)
    if fault:
        return replace(graph, declined=f"OpenVINO is not reliable with {fault}")
    _reshape_outputs(model.graph, graph.shapes)
    for node in list(model.graph):
        if node.op_type in _NOT_ON_SCALARS:
            _widen_scalars(node)
        elif node.op_type == "TopK":
            _keep_on_cpu(node)
    adapted = path.with_suffix(".openvino.onnx")
    adapted.write_bytes(ir.to_proto(model).SerializeToString())
    return replace(graph, file=adapted.name, shapes={})


def _reshape_outputs(graph: ir.Graph, shapes: dict[str, str]) -> None:
    """Reshapes outputs inside the graph. OpenVINO fails on an output that is constant, as a shape often is."""
    outputs = {value.name: value for value in graph.outputs}
    for name, shape in shapes.items():
        flat = outputs[name]
        flat.name = f"{name}/flat"
        outputs[name] = ir.val(name, flat.dtype)
        graph.append(ir.node("Reshape", [flat, outputs[shape]], {"allowzero": 1}, outputs=[outputs[name]]))
    graph.outputs[:] = [value for name, value in outputs.items() if name not in shapes.values()]


def _widen_scalars(node: ir.Node) -> None:
    """Makes an elementwise node take its 0-d operands as vectors of one element."""
    result = node.outputs[0]
    for index, value in enumerate(node.inputs):
        if value is not None and value.shape == [] and result.shape is not None:
            one = _before(node, f"one{index}", "Constant", [], {"value": ir.tensor([1], ir.DataType.INT64)})
            node.replace_input_with(index, _before(node, f"wide{index}", "Reshape", [value, one]))
    if result.shape == []:
        result.shape = ir.Shape([1])
        _after(node, "Squeeze").shape = ir.Shape([])


def _keep_on_cpu(node: ir.Node) -> None:
    """OpenVINO orders ties in its own way. It claims no node in float64, which holds every value that can be here."""
    values = node.outputs[0]
    node.replace_input_with(0, _before(node, "wide", "Cast", node.inputs[:1], {"to": ir.DataType.DOUBLE}))
    _after(node, "Cast", {"to": values.dtype})
    values.dtype = ir.DataType.DOUBLE


def _before(
    node: ir.Node, name: str, operator: str, inputs: Sequence[ir.Value | None], attributes: Any = None
) -> ir.Value:
    value = ir.Value(name=f"{node.outputs[0].name}/{name}")
    node.prepend(ir.node(operator, inputs, attributes, outputs=[value]))
    return value


def _after(node: ir.Node, operator: str, attributes: Any = None) -> ir.Value:
    """Passes the node's first result through `operator` before anything else sees it."""
    inner = node.outputs[0]
    outer = ir.val(str(inner.name), inner.dtype, inner.shape)
    inner.replace_all_uses_with(outer, replace_graph_outputs=True)
    inner.name = f"{outer.name}/inner"
    node.append(ir.node(operator, [inner], attributes, outputs=[outer]))
    return outer
