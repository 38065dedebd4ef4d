"""Ways of reading and changing a finished ONNX model, whoever wrote it."""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from torchless._core.dtypes import Array
from torchless._trace.builder import LAYER

_ONNX_ERRORS = (RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError)


def read_typed(path: Path) -> onnx.ModelProto:
    """The model with its functions inlined, and with the types that ONNX can infer. Weights stay in their files."""
    model = onnx.load(path, load_external_data=False)
    if model.producer_name == "torchless" and model.graph.value_info:  # the tracer records every type
        return model
    with suppress(*_ONNX_ERRORS):  # onnxruntime will say what is wrong with the model, if anything is
        if model.functions:
            _align_opsets(model)
            model = onnx.inliner.inline_local_functions(model)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    return model


def _align_opsets(model: onnx.ModelProto) -> None:
    """onnxruntime runs a function at its model's opset, but ONNX inlines only those that declare that one."""
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for function in model.functions:
        for entry in function.opset_import:
            entry.version = versions.get(entry.domain, entry.version)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the bodies of its branches and loops at every depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from graphs_in(attribute.g)


def nodes_in(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for graph in graphs_in(model.graph) for node in graph.node]


def editable(model: onnx.ModelProto, folder: Path) -> ir.Model:
    """`folder` holds the files of the model's weights."""
    result = ir.from_proto(model)
    ir.external_data.set_base_dir(result.graph, folder)
    return result


def write(model: ir.Model, path: Path) -> None:
    RemoveUnusedNodesPass()(model)
    name_nodes_apart(model)
    path.write_bytes(ir.to_proto(model).SerializeToString())


def name_nodes_apart(model: ir.Model) -> None:
    """Each branch numbers its nodes from 0, and onnxruntime's profile knows a node only by its name."""
    taken = set()
    for index, node in enumerate(model.graph.all_nodes()):
        if node.name in taken:
            node.name = f"{node.name}_{index}"
        taken.add(node.name)


def standard_nodes(model: ir.Model, *op_types: str) -> list[ir.Node]:
    """The nodes of these operators of ONNX's own, at every depth."""
    return [node for node in model.graph.all_nodes() if node.op_type in op_types and not node.domain]


def layer_of(node: ir.Node) -> str:
    """The layer of the model that a node came from, as our tracer or one of PyTorch's two ONNX exporters wrote it."""
    if LAYER in node.metadata_props:
        return node.metadata_props[LAYER]
    scopes = re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
    if scopes:
        return (scopes[-2:-1] or [""])[0] or f"({node.op_type})"  # the last is the node's own name
    name = node.name or ""
    if name.startswith("node_") or not name.isprintable():
        return ""
    return name.rpartition("/")[0].strip("/").replace("/", ".") or name


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def operands(value: ir.Value | None, op_type: str) -> Sequence[ir.Value | None]:
    """The inputs of the node that made `value`, if that is a standard `op_type`, and otherwise none."""
    node = value.producer() if value else None
    if node is None or node.op_type != op_type or node.domain:
        return ()
    return node.inputs


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def constant_of(value: ir.Value | None) -> Array | None:
    """The elements of an initializer or of a Constant node. Exporters often leave an Identity or a Cast on it."""
    source = operands(value, "Identity")
    if source:
        return constant_of(source[0])
    if (source := operands(value, "Cast")) and value is not None and value.dtype == ir.DataType.FLOAT:
        array = constant_of(source[0])
        return None if array is None else array.astype(np.float32)
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def number_of(value: ir.Value | None) -> float | None:
    """The element of a constant that has one element and at most one dimension."""
    array = constant_of(value)
    if array is None or array.size != 1 or array.ndim > 1:
        return None
    return float(array.item())


def reduced_axes(node: ir.Node) -> Sequence[int] | None:
    """The axes of a Reduce operator: empty for all of them, and None if they are computed at run time."""
    given = optional_input(node, 1)
    if given is None:
        return node.attributes.get_ints("axes", ())
    axes = constant_of(given)
    return None if axes is None else axes.ravel().tolist()


class Patch:
    """New nodes that go in beside one node. Calling it adds one: `patch("Cast", x, to=dtype)`.

    An array among the inputs becomes a Constant, and a list becomes an int64 vector. An operator that is not ONNX's
    own has its domain in front, as in `com.microsoft.Gelu`.
    """

    def __init__(self, node: ir.Node) -> None:
        self._node = node
        self._nodes: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [self._value(item) for item in inputs]
        result = ir.Value(name=f"torchless/{secrets.token_hex(8)}")
        domain, _, name = op_type.rpartition(".")
        metadata = {LAYER: layer_of(self._node)}
        self._nodes.append(ir.node(name, values, attributes, domain=domain, outputs=[result], metadata_props=metadata))
        return result

    def replace_input(self, index: int, value: ir.Value) -> None:
        """Puts the new nodes before the node, which then reads `value`."""
        self._node.prepend(self._take())
        self._node.replace_input_with(index, value)

    def replace_result(self, value: ir.Value) -> None:
        """Puts the new nodes after the node. All others that read its first result then read `value`."""
        old = self._node.outputs[0]
        nodes = self._take()
        self._node.append(nodes)
        for use in old.uses():
            if use.node not in nodes:
                use.node.replace_input_with(use.idx, value)
        value.type = old.type
        value.shape = old.shape
        if old.graph is not None and old.is_graph_output():
            old.graph.outputs[:] = [value if output is old else output for output in old.graph.outputs]
        new_name = value.name
        value.name = old.name
        old.name = new_name

    def _take(self) -> list[ir.Node]:
        nodes = self._nodes
        self._nodes = []
        return nodes

    def _value(self, item: ir.Value | Array | Iterable[int] | None) -> ir.Value | None:
        if item is None or isinstance(item, ir.Value):
            return item
        array = np.asarray(item) if isinstance(item, np.ndarray | np.generic) else np.array(item, np.int64)
        return self("Constant", value=ir.tensor(array))
