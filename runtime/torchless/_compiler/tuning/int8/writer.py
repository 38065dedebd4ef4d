"""Makes the nodes and constants that take a layer's place."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import layer_of
from torchless._compiler.weights import WeightStore
from torchless._core.dtypes import Array
from torchless._trace.builder import LAYER

_AXES_AS_INPUTS = {"ReduceMax": 18, "ReduceMin": 18, "ReduceMean": 18, "ReduceSum": 13}


class Writer:
    """Calling it makes a node, as with `editing.Patch`. An array among the inputs becomes a weight."""

    def __init__(self, graph: ir.Graph, weights: WeightStore) -> None:
        self.graph = graph
        self.opset = graph.opset_imports[""]
        self._weights = weights
        self._names = (f"int8/{number}" for number in itertools.count())
        self._nodes: list[ir.Node] = []
        graph.opset_imports.setdefault("com.microsoft", 1)

    def __call__(self, op_type: str, *inputs: Any, attributes: Mapping[str, Any] | None = None) -> ir.Value:
        values = [item if item is None or isinstance(item, ir.Value) else self._constant(item) for item in inputs]
        result = ir.Value(name=next(self._names))
        domain, _, name = op_type.rpartition(".")
        self._nodes.append(ir.node(name, values, attributes, domain=domain, outputs=[result], name=result.name))
        return result

    def reduce(self, op_type: str, source: ir.Value, axes: Sequence[int]) -> ir.Value:
        if self.opset >= _AXES_AS_INPUTS[op_type]:
            return self(op_type, source, np.array(axes))
        return self(op_type, source, attributes={"axes": list(axes)})

    def branch(self, result: ir.Value, node: ir.Node) -> ir.Graph:
        """The nodes made so far for `node`, as the body of an If."""
        result.dtype = ir.DataType.FLOAT
        return ir.Graph([], [result], nodes=self.take(node), name=next(self._names))

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        """Puts the nodes made so far in the place of `node`. `result` takes the name of its result."""
        ir.convenience.replace_nodes_and_values(self.graph, node, [node], self.take(node), node.outputs, [result])

    def take(self, node: ir.Node) -> list[ir.Node]:
        """The nodes made so far, which a profile is to count under the layer of `node`."""
        nodes = self._nodes
        self._nodes = []
        for made in nodes:
            made.metadata_props[LAYER] = layer_of(node)
        return nodes

    def _constant(self, data: Array | np.generic) -> ir.Value:
        name = next(self._names)
        value = ir.Value(name=name, const_value=self._weights.external(name, np.asarray(data)))
        self.graph.register_initializer(value)
        return value
