"""Collects nodes into an ONNX model."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from torchless._core.dtypes import INT64, Array, DType
from torchless._trace import inference, kernels
from torchless._trace.context import BUILDER
from torchless._trace.size import Atom, Size, SymInt, broadcast_shapes
from torchless._trace.tensor import SMALL, Tensor, as_tensor

NO_FAILURE = 2**24  # OpenVINO passes integers through float32
"""What a graph reports in place of the index of the first check that failed."""
LAYER = "torchless.layer"
"""The key of a node's metadata that has the layer of the model which it came from."""
_BROADCASTING = frozenset(
    "Add Sub Mul Div Pow Where Min Max And Or Xor Equal Less LessOrEqual Greater GreaterOrEqual".split()
)


@dataclass
class Scope:
    """The main graph, or the body of an If or a Loop."""

    graph: ir.Graph
    emitted: ChainMap[object, list[Tensor]]
    failures: list[Tensor] = field(default_factory=list)


class Builder:
    """Builds one model. Inside `with Builder():`, every tensor operation adds to it; equal nodes are added once."""

    def __init__(self) -> None:
        self.main = ir.Graph([], [], nodes=[], name="main", opset_imports=dict(kernels.OPSETS))
        self.scope = Scope(self.main, ChainMap())
        self.atoms: dict[object, Atom] = {}
        self.broadcasts: dict[Size, frozenset[Size]] = {}
        """The sizes that each broadcast size is made of."""
        self.messages: list[str] = []
        """What each check says when it fails."""
        self.place = ""
        """The operator being lowered, for those messages."""
        self.layer = ""
        """The layer being lowered, for a profile."""
        self.recorded_shapes: Sequence[Sequence[object]] = ()
        self.notes: dict[ir.Value, object] = {}
        self._constants: dict[object, Tensor] = {}
        self._tensors: dict[ir.Value, Tensor] = {}
        self._names = (f"v{number}" for number in itertools.count())

    def __enter__(self) -> Builder:
        self._token = BUILDER.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        BUILDER.reset(self._token)

    def input(self, dtype: DType, shape: Sequence[Size | None], name: str | None = None) -> Tensor:
        """A new input of the current graph. A size of None varies."""
        tensor = self._tensor(dtype, shape, name)
        self.scope.graph.inputs.append(tensor.value)
        return tensor

    def output(self, tensor: Tensor, name: str | None = None) -> None:
        result = self._tensor(tensor.dtype, tensor.shape, name)
        self.scope.graph.append(ir.node("Identity", [tensor.value], outputs=[result.value]))
        self.scope.graph.outputs.append(result.value)

    def constant(self, data: Array) -> Tensor:
        data = np.asarray(data)
        identity = data.tobytes() if data.size <= SMALL else (data.__array_interface__["data"][0], data.strides)
        key = (data.dtype, data.shape, identity)
        if key not in self._constants:
            value = ir.Value(name=next(self._names))
            value.const_value = ir.Tensor(data, ir.DataType.from_numpy(data.dtype), name=value.name)
            self.main.register_initializer(value)
            self._constants[key] = self.annotate(Tensor(value, data.dtype, data.shape, data))
        return self._constants[key]

    def annotate(self, tensor: Tensor) -> Tensor:
        """Records the tensor's type in the model, where onnxruntime's fusions look for it."""
        tensor.value.type = ir.TensorType(ir.DataType.from_numpy(tensor.dtype))
        tensor.value.shape = ir.Shape(inference.dims(tensor.shape))
        self._tensors[tensor.value] = tensor
        return tensor

    def emit(
        self,
        name: str,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, Any] | None = None,
        shapes: Sequence[Sequence[Size | None] | None] | None = None,
    ) -> list[Tensor]:
        """Adds a standard operator, with an output for each of `shapes`. What they leave as None is inferred."""
        shapes = shapes or [None]
        attributes = {key: _attribute(value) for key, value in (attributes or {}).items() if value is not None}
        key = (name, *(None if tensor is None else tensor.value for tensor in inputs), repr(attributes), len(shapes))
        if key in self.scope.emitted and name != "Dropout":  # which draws random values
            return self.scope.emitted[key]
        dtypes = [None if tensor is None else tensor.dtype for tensor in inputs]
        wider, narrower = kernels.widening(name, dtypes, len(shapes))
        inputs = [
            None if tensor is None or dtype is None else tensor.to(dtype)
            for tensor, dtype in zip(inputs, wider, strict=True)
        ]
        if name in _BROADCASTING and shapes == [None]:
            shapes = [broadcast_shapes(*(tensor.shape for tensor in inputs if tensor is not None))]
        inferred = inference.infer(name, inputs, attributes, len(shapes))
        types = [(dtype, _merged(name, given, found)) for given, (dtype, found) in zip(shapes, inferred, strict=True)]
        results = self.emit_typed(name, inputs, attributes, types)
        self.scope.emitted[key] = [
            result if dtype is None else result.to(dtype) for result, dtype in zip(results, narrower, strict=True)
        ]
        return self.scope.emitted[key]

    def emit_typed(
        self,
        name: str,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, Any],
        types: Sequence[tuple[DType, Sequence[Size | None]]],
        domain: str = "",
    ) -> list[Tensor]:
        """Adds a node just as it is given."""
        attributes = {key: _attribute(value) for key, value in attributes.items()}
        results = [self._tensor(dtype, shape) for dtype, shape in types]
        values = [None if tensor is None else tensor.value for tensor in inputs]
        outputs = [result.value for result in results]
        metadata = {LAYER: self.layer} if self.layer else None
        self.scope.graph.append(
            ir.node(name, values, attributes, domain=domain, outputs=outputs, metadata_props=metadata)
        )
        # Many kernels mishandle empty tensors, and there is nothing to compute.
        return [
            self.constant(np.empty(result.shape, result.dtype))
            if 0 in result.shape and all(isinstance(size, int) for size in result.shape)
            else result
            for result in results
        ]

    @property
    def inputs(self) -> list[Tensor]:
        return [self._tensors[value] for value in self.main.inputs]

    def tensor_of(self, value: ir.Value) -> Tensor:
        return self._tensors[value]

    def made_by(self, tensor: Tensor, op_type: str) -> list[Tensor]:
        """The inputs of the node that made `tensor`, if that is an `op_type`, and otherwise none."""
        node = tensor.value.producer()
        inputs = node.inputs if node is not None and node.op_type == op_type else ()
        return [self._tensors[value] for value in inputs if value is not None]

    def before_transpose(self, tensor: Tensor) -> tuple[Tensor, Sequence[int]] | None:
        """The input and the permutation of the Transpose that made `tensor`, if one did."""
        node = tensor.value.producer()
        if node is not None and node.op_type == "Transpose" and node.inputs[0]:
            return self._tensors[node.inputs[0]], node.attributes["perm"].as_ints()
        return None

    @contextmanager
    def nested(self) -> Iterator[Scope]:
        """Opens the body of an If or a Loop."""
        outer = self.scope
        self.scope = Scope(ir.Graph([], [], nodes=[], name=next(self._names)), outer.emitted.new_child())
        try:
            yield self.scope
        finally:
            self.scope = outer

    def first_failure(self) -> Tensor:
        """The index of the first check of the current graph that failed, or NO_FAILURE."""
        failures = self.scope.failures or [as_tensor(NO_FAILURE, INT64)]
        return failures[0] if len(failures) == 1 else self.emit("Min", failures)[0]

    def prune(self) -> None:
        """Removes the main graph's dead nodes, so that only live ones count among a value's readers."""
        for node in reversed(self.main):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                self.main.remove(node, safe=True)
        self.scope.emitted.clear()

    def finish(self) -> ir.Model:
        model = ir.Model(self.main, ir_version=11, producer_name="torchless")
        RemoveUnusedNodesPass()(model)
        return model

    def _tensor(self, dtype: DType, shape: Sequence[Size | None], name: str | None = None) -> Tensor:
        value = ir.Value(name=name or next(self._names))

        def measure(axis: int) -> SymInt:
            def emit() -> Tensor:
                (size,) = self.emit("Shape", [self._tensors[value]], {"start": axis, "end": axis + 1})
                return size.squeeze(0)

            return SymInt.atom((value, axis), emit, 0, math.inf, measured=True)

        sizes = tuple(measure(axis) if size is None else size for axis, size in enumerate(shape))
        return self.annotate(Tensor(value, dtype, sizes))


def _attribute(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return int(ir.DataType.from_numpy(value))
    if isinstance(value, bool):
        return int(value)
    return list(value) if isinstance(value, tuple) else value


def _merged(
    name: str, given: Sequence[Size | None] | None, found: Sequence[Size | None] | None
) -> Sequence[Size | None]:
    if given is None and found is None:
        raise TypeError(f"ONNX cannot infer the rank of this {name}; pass shape=")
    if given is None:
        return found or []
    if found is None:
        return given
    return [inferred if size is None else size for size, inferred in zip(given, found, strict=True)]
