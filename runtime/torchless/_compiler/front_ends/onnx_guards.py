"""Some of onnxruntime's kernels end the process on odd input. In a user's graph, each gets a guard that fails the call.

Kernels that hang on odd input get one too, and so do the integer products, which leave a sum of no terms unwritten.
The tables are what running onnxruntime 1.32's CPU kernels on empty sizes, wrong ranks and extreme values showed.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from torchless._compiler.front_ends.onnx_windows import least_sizes

_END = 2**31 - 1
# By operator and input, the range of dimensions in which no size may be 0.
_NOT_EMPTY = {
    "GRU": {0: (0, _END)},
    "LSTM": {0: (1, 2)},
    "DynamicQuantizeLSTM": {0: (1, 2)},
    "ConvTranspose": {0: (2, _END)},
    "Conv": {1: (2, _END)},
    "FusedConv": {1: (2, _END)},
    "ConvInteger": {1: (2, _END)},
    "QLinearConv": {3: (2, _END)},
    "MatMulInteger": {1: (-2, -1)},
    "MatMulIntegerToFloat": {1: (-2, -1)},
    "DynamicQuantizeMatMul": {1: (-2, -1)},
    "QLinearMatMul": {3: (-2, -1)},
    "QGemm": {3: (0, _END)},
    "InstanceNormalization": {0: (2, _END)},
    "STFT": {2: (0, 1)},
    "QAttention": {0: (0, 1)},
    "GroupQueryAttention": {0: (0, 1)},
    "MultiHeadAttention": {0: (-1, _END), 2: (-1, _END)},
    "RotaryEmbedding": {0: (-1, _END)},
    "SkipLayerNormalization": {1: (0, 1)},
    "SkipSimplifiedLayerNormalization": {1: (0, 1)},
}
_MIN_RANK = {
    "Attention": {4: 1, 5: 1},
    "DFT": {0: 1},
    "STFT": {0: 1, 2: 1},
    "MaxRoiPool": {0: 4, 1: 2},
    "Multinomial": {0: 2},
    "ReverseSequence": {0: 2},
    "RoiAlign": {0: 4, 1: 2, 2: 1},
}
_GUARDED = {*_NOT_EMPTY, *_MIN_RANK, "Div", "Inverse", "Unique"}
_LOWEST: dict[int, int] = {onnx.TensorProto.INT32: -(2**31), onnx.TensorProto.INT64: -(2**63)}


@dataclass(frozen=True)
class _Known:
    """What inference says of a value. A size that it does not know is 0."""

    elem_type: int = 0
    shape: tuple[int, ...] | None = None
    constant: onnx.TensorProto | None = None


def add_guards(model: onnx.ModelProto) -> None:
    """Guards the model's nodes in place. Those that inference shows to be safe get none, which keeps their fusions."""
    numbers = itertools.count()
    _guard(model.graph, onnx.shape_inference.infer_shapes(model).graph, {}, _opset(model), numbers)
    for function in model.functions:  # whose values have no types until it is called
        _guard(function, onnx.GraphProto(), {}, _opset(function), numbers)


def _guard(graph: Any, typed: onnx.GraphProto, outer: Mapping[str, _Known], opset: int, numbers: Iterator[int]) -> None:
    """`typed` is `graph` after inference, or empty."""
    known = {**outer, **_known_in(typed)}
    nodes = []
    images = least_sizes(graph.node, lambda name: known.get(name, _Known()).shape)
    pairs = itertools.zip_longest(graph.node, typed.node, fillvalue=onnx.NodeProto())
    for position, (node, typed_node) in enumerate(pairs):
        for body, typed_body in itertools.zip_longest(_bodies(node), _bodies(typed_node), fillvalue=onnx.GraphProto()):
            _guard(body, typed_body, known, opset, numbers)
        if node.op_type in _GUARDED or position in images:
            guards = _Guards(node, known, opset, numbers)
            if position in images:
                guards.require_image(images[position])
            nodes += guards.nodes
        nodes.append(node)
    if len(nodes) > len(graph.node):
        graph.ClearField("node")
        graph.node.extend(nodes)


def _known_in(graph: onnx.GraphProto) -> dict[str, _Known]:
    known = {}
    for value in (*graph.value_info, *graph.output, *graph.input):
        kind = value.type.tensor_type
        shape = tuple(dim.dim_value for dim in kind.shape.dim) if kind.HasField("shape") else None
        known[value.name] = _Known(kind.elem_type, shape)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.t.data_type:
                constants[node.output[0]] = attribute.t
    for name, tensor in constants.items():
        known[name] = _Known(tensor.data_type, tuple(tensor.dims), tensor)
    return known


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _opset(owner: onnx.ModelProto | onnx.FunctionProto) -> int:
    """The version of the standard operators. Guards are made of them, so an owner without that import gets one."""
    versions = [entry.version for entry in owner.opset_import if entry.domain in ("", "ai.onnx")]
    if not versions:
        versions.append(owner.opset_import.add(domain="", version=21).version)
    return versions[0]


class _Guards:
    """The guards of one node. Their `nodes` go before it, and it is changed to take its inputs through them."""

    def __init__(self, node: onnx.NodeProto, known: Mapping[str, _Known], opset: int, numbers: Iterator[int]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._node = node
        self._opset = opset
        self._numbers = numbers
        self._inputs = {index: known.get(name, _Known()) for index, name in enumerate(node.input) if name}
        for index, rank in _MIN_RANK.get(node.op_type, {}).items():
            self._require_rank(index, rank)
        for index, (start, stop) in _NOT_EMPTY.get(node.op_type, {}).items():
            self._require_sizes(index, start, stop)
        match node.op_type, [attribute.i for attribute in node.attribute if attribute.name == "axis"]:
            case "Unique", [axis]:
                self._require_sizes(0, 0, axis)
                self._require_sizes(0, axis + 1 or _END, _END)
            case "STFT", _ if 3 in self._inputs:
                self._refuse(3, self._equal(self._int64(node.input[3]), 0), "cannot take a frame length of 0")
            case "Inverse", _ if 0 in self._inputs:
                rows = self._sizes(0, -2, -1)
                columns = self._sizes(0, -1, _END)
                self._refuse(0, self._op("Not", self._op("Equal", rows, columns)), "takes only square matrices")
            case "Div", _ if self._inputs.keys() == {0, 1}:
                self._require_quotient()

    def require_image(self, least: list[int]) -> None:
        """Sizes are compared as floats, since `Less` takes no integers before opset 9."""
        sizes = self._sizes(0, -2, _END), self._constant(least)
        too_small = self._op("Less", *(self._op("Cast", name, to=onnx.TensorProto.FLOAT) for name in sizes))
        self._refuse(0, too_small, f"cannot take an image under {least[0]} by {least[1]}, which is too small to pool")

    def _require_rank(self, index: int, rank: int) -> None:
        if index in self._inputs and len(self._inputs[index].shape or ()) < rank:
            found = self._op("Size", self._op("Shape", self._node.input[index]))
            self._refuse(index, self._equal(found, range(rank)), f"has too few dimensions in its input {index}")

    def _require_sizes(self, index: int, start: int, stop: int) -> None:
        if index not in self._inputs:
            return
        shape = self._inputs[index].shape
        if shape is None or any(size < 1 for size in shape[start:stop]):
            self._refuse(index, self._equal(self._sizes(index, start, stop), 0), "cannot take an empty tensor")

    def _require_quotient(self) -> None:
        """A division by zero is an ordinary error, but dividing the lowest integer by -1 raises SIGFPE."""
        lowest = _LOWEST.get(self._inputs[0].elem_type or self._inputs[1].elem_type)
        divisor = self._inputs[1].constant
        if lowest is None or (divisor and not divisor.external_data and -1 not in numpy_helper.to_array(divisor)):
            return
        ends = [self._equal(self._int64(name), end) for name, end in zip(self._node.input, (lowest, -1), strict=True)]
        self._refuse(1, self._op("And", *ends), "cannot divide the lowest integer by -1")

    def _refuse(self, index: int, faults: str, reason: str) -> None:
        """If any of `faults` is true, a Gather goes out of range, and onnxruntime's error names that node."""
        count = self._op("ReduceSum", self._int64(faults), keepdims=0)
        zero = self._op("Gather", self._constant([0]), count)
        self.nodes[-1].name = f"guard {next(self._numbers)}: {self._node.op_type} {reason};"
        guarded = self._node.input[index]
        self._node.input[index] = self._op("Reshape", guarded, self._op("Add", self._op("Shape", guarded), zero))

    def _sizes(self, index: int, start: int, stop: int) -> str:
        shape = self._op("Shape", self._node.input[index])
        if self._opset < 10:
            return self._op("Slice", shape, starts=[start], ends=[stop])
        return self._op("Slice", shape, self._constant([start]), self._constant([stop]))

    def _equal(self, name: str, numbers: Any) -> str:
        return self._op("Equal", name, self._constant(numbers))

    def _int64(self, name: str) -> str:
        return self._op("Cast", name, to=onnx.TensorProto.INT64)

    def _constant(self, numbers: Any) -> str:
        return self._op("Constant", value=numpy_helper.from_array(np.array(numbers, np.int64)))

    def _op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [f"torchless/guard/{next(self._numbers)}"], **attributes))
        return self.nodes[-1].output[0]
