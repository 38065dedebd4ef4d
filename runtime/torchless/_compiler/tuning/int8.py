"""Rewrites products with constant matrices so that they multiply 8-bit integers.

Weights have a scale for each column. Activations get one for each row as the graph runs, so that no token's or
request's answer depends on the others in its batch.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from torchless._compiler.weights import WeightStore
from torchless._core.dtypes import FLOAT32, Array
from torchless._trace.tensor import SMALL

SWITCHES = "int8/switches"
"""The input of a switchable model: for each layer, whether it runs in int8."""

_FIRST_OPSET = 11
_BLOCKS_OPSET = 21
_AXES_AS_INPUTS = {"ReduceMax": 18, "ReduceMin": 18, "ReduceSum": 13}
_DEEPEST = 2**16  # longer sums could overflow int32
_TINY = np.float32(1e-30)  # so that zeros have a scale to divide by


@dataclass(frozen=True)
class Layer:
    """A `MatMul` or `Gemm` with its `[in, out]` weight quantised."""

    position: int
    """The index of its node in the graph."""
    levels: Array
    scales: Array


def layers_of(path: Path) -> list[Layer]:
    """The layers that can run in int8. Those in control flow are left out, since the samples may miss a branch."""
    graph = ir.load(path).graph
    if graph.opset_imports.get("", 0) < _FIRST_OPSET:
        return []
    layers = []
    seen = {}
    for position, node in enumerate(graph):
        weight = weight_of(node)
        if weight is None or weight.size <= SMALL or len(weight) > _DEEPEST:
            continue
        key = node.inputs[1], node.attributes.get_int("transB", 0)
        if key not in seen:
            seen[key] = quantized(weight)
        levels, scales = seen[key]
        if np.isfinite(scales).all():
            layers.append(Layer(position, levels, scales))
    return layers


def quantized(weight: Array) -> tuple[Array, Array]:
    """Returns the weight as int8, and the scale of each column.

    Without VNNI, x86 adds each two neighbouring products in 16 bits, and clips the sum. So the scale keeps the sum of
    neighbours within 128 levels. That costs half a bit at most columns, and every processor gives the same answer.
    """
    with np.errstate(invalid="ignore"):
        pairs = weight[: len(weight) - 1 : 2] + weight[1::2]
        largest = [extreme(part, axis=0, initial=0) for part in (weight, pairs) for extreme in (np.max, np.min)]
        scales = np.maximum(np.abs(largest).max(axis=0) / 127, _TINY)  # rounding may add the 128th
        levels = weight / scales
        return np.rint(levels, out=levels).astype(np.int8), scales


def rewritten(path: Path, layers: Sequence[Layer], weights: WeightStore, switchable: bool = False) -> bytes:
    """The model with these layers in int8, or if it is `switchable`, in whichever precision `SWITCHES` says."""
    model = ir.load(path)
    graph = model.graph
    nodes = list(model.graph)
    graph.opset_imports.setdefault("com.microsoft", 1)
    writer = _Writer(graph, weights)
    if switchable:
        graph.inputs.append(ir.val(SWITCHES, ir.DataType.BOOL, [len(layers)]))
    for index, layer in enumerate(layers):
        node = nodes[layer.position]
        result = writer.switched(node, layer, index) if switchable else writer.product(node, layer)
        ir.convenience.replace_nodes_and_values(graph, node, [node], writer.take(), node.outputs, [result])
    RemoveUnusedNodesPass()(model)
    return bytes(ir.to_proto(model).SerializeToString())


def weight_of(node: ir.Node) -> Array | None:
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get("transA")
    if node.domain or node.op_type not in ("MatMul", "Gemm") or not is_plain:
        return None
    weight = _constant(node.inputs[1])
    if weight is None or weight.ndim != 2 or weight.dtype != FLOAT32:
        return None
    return weight.T if settings.get("transB") else weight


def _constant(value: ir.Value | None) -> Array | None:
    """A constant's elements, also behind a Transpose or a Cast, which exporters leave so as to store a weight once."""
    if value is None:
        return None
    node = value.producer()
    if node is None:
        return None if value.const_value is None else value.const_value.numpy()
    if node.domain or node.op_type not in ("Transpose", "Cast"):
        return None
    source = _constant(node.inputs[0])
    if source is None:
        return None
    if node.op_type == "Transpose":
        return source.transpose(node.attributes.get_ints("perm"))
    return source.astype(FLOAT32) if node.attributes.get_int("to") == ir.DataType.FLOAT else None


class _Writer:
    def __init__(self, graph: ir.Graph, weights: WeightStore) -> None:
        self._graph = graph
        self._weights = weights
        self._names = (f"int8/{number}" for number in itertools.count())
        self._nodes: list[ir.Node] = []
        self._rows: dict[ir.Value | None, tuple[ir.Value, ir.Value]] = {}
        self._one = self._value(np.float32(1))
        self._zero_point = self._value(np.uint8(128))

    def take(self) -> list[ir.Node]:
        nodes = self._nodes
        self._nodes = []
        return nodes

    def product(self, node: ir.Node, layer: Layer) -> ir.Value:
        source, _, *bias = node.inputs
        if source not in self._rows:
            self._rows[source] = self._quantize_rows(source, len(layer.levels))
        levels, scales = self._rows[source]
        operands = levels, layer.levels, self._one, layer.scales, self._zero_point
        result = self._add("Mul", self._add("MatMulIntegerToFloat", *operands, domain="com.microsoft"), scales)
        return self._add("Add", result, *bias) if any(bias) else result

    def switched(self, node: ir.Node, layer: Layer, index: int) -> ir.Value:
        def branch(result: ir.Value) -> ir.Graph:
            result.dtype = ir.DataType.FLOAT
            return ir.Graph([], [result], nodes=self.take(), name=next(self._names))

        self._rows.clear()
        branches = {
            "then_branch": branch(self.product(node, layer)),
            "else_branch": branch(self._add(node.op_type, *node.inputs, attributes=node.attributes)),
        }
        return self._add("If", self._add("Gather", self._graph.inputs[-1], np.int64(index)), attributes=branches)

    def _quantize_rows(self, source: ir.Value | None, width: int) -> tuple[ir.Value, ir.Value]:
        """Returns the activations as 8-bit integers, and the scale of each row."""
        high = self._reduce("ReduceMax", source)
        low = self._reduce("ReduceMin", source)
        total = self._reduce("ReduceSum", source)
        largest = self._add("Max", high, self._add("Neg", low), _TINY)
        nan_or_zero = self._add("Sub", total, total)  # ReduceMax skips NaN, and no level stands for it
        scales = self._add("Add", self._add("Mul", largest, np.float32(1 / 127)), nan_or_zero)
        if self._graph.opset_imports[""] < _BLOCKS_OPSET:
            return self._add("QuantizeLinear", self._add("Div", source, scales), self._one, self._zero_point), scales
        zero_points = self._add("Expand", self._zero_point, self._add("Shape", scales))
        blocks = {"axis": -1, "block_size": width}
        return self._add("QuantizeLinear", source, scales, zero_points, attributes=blocks), scales

    def _reduce(self, operator: str, source: ir.Value | None) -> ir.Value:
        if self._graph.opset_imports[""] >= _AXES_AS_INPUTS[operator]:
            return self._add(operator, source, np.array([-1]))
        return self._add(operator, source, attributes={"axes": [-1]})

    def _add(
        self, operator: str, *inputs: Any, domain: str = "", attributes: Mapping[str, Any] | None = None
    ) -> ir.Value:
        values = [item if item is None or isinstance(item, ir.Value) else self._value(item) for item in inputs]
        result = ir.Value(name=next(self._names))
        self._nodes.append(ir.node(operator, values, attributes, domain=domain, outputs=[result], name=result.name))
        return result

    def _value(self, data: Array | np.generic) -> ir.Value:
        name = next(self._names)
        value = ir.Value(name=name, const_value=self._weights.external(name, np.asarray(data)))
        self._graph.register_initializer(value)
        return value
