"""An `.onnx` file is already what the engine runs. It is checked, described, and pointed at the cache's copies."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message
from onnxruntime.capi import _pybind_state as onnxruntime_internals

from torchless._compiler.front_ends.onnx_guards import add_guards
from torchless._compiler.weights import WeightStore
from torchless._core.dtypes import DTYPES, Array
from torchless._core.errors import InvalidProgramError, Missing, UnsupportedError
from torchless._core.manifest import CompiledMethod, Graph, Manifest, Request
from torchless._core.signature import Bundle, Signature, Spec
from torchless._engine.optimizers import ALL_OPTIMIZERS
from torchless._engine.session import Session
from torchless._engine.target import Target
from torchless._formats.limits import require_within
from torchless._formats.source import MAX_RANK, Source, malformed_as, require, span, well_typed
from torchless._trace.tensor import SMALL

_DTYPE_NAMES = {int(ir.DataType.from_numpy(dtype)): name for name, dtype in DTYPES.items()}
_DATA_TYPES = frozenset(map(int, ir.DataType))
_ONNX_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)
_STRING_BYTES = 32  # an empty std::string
_NATIVE_CODE = "it loads code that was compiled for one provider; serve the model that it was compiled from"
_ONE_MACHINE = "onnxruntime laid it out for one machine's hardware; serve the model from before it was optimised"
_REFUSED = {
    "com.microsoft::EPContext": _NATIVE_CODE,
    "com.microsoft::Snpe": _NATIVE_CODE,
    "com.microsoft.nchwc": _ONE_MACHINE,
    "com.ms.internal.nhwc": _ONE_MACHINE,
}


class OnnxFile:
    format = "onnx"
    stateful: frozenset[str] = frozenset()

    def __init__(self, source: Source) -> None:
        source.chosen(["forward"])
        self._data = source.data
        self.missing: list[Missing] = []
        self.bundled: dict[str, list[Bundle]] = {}
        try:
            model = onnx.load_model_from_string(bytes(source.program))
        except DecodeError as error:
            raise InvalidProgramError("the .onnx file is damaged, or nested too deeply; is it truncated?") from error
        self._model = model
        if not model.graph.output:
            raise InvalidProgramError("the .onnx file has no graph; is it truncated?")
        model.DiscardUnknownFields()  # onnxruntime may know them, and we have not checked them
        model.ClearField("metadata_props")  # onnxruntime can take session options, with paths, from these
        weights = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [value for value in model.graph.input if value.name not in weights]
        model.ClearField("producer_name")  # so that a user's graph is never taken for one that we traced
        _require_text(model)
        self.signatures = {"forward": well_typed(self._signature())}
        require_within(source.max_bytes, self._weight_bytes(), "the program's weights")
        self._find_missing()

    def save(self, folder: Path, weights: WeightStore, request: Request) -> Manifest:
        self._make_dense()
        for tensor in _descendants(self._model, onnx.TensorProto):
            self._relocate(tensor, weights)
        try:
            add_guards(self._model)
        except _ONNX_REFUSALS:
            with malformed_as("the .onnx file", *_ONNX_REFUSALS):
                onnx.shape_inference.infer_shapes(self._model)
            raise  # ONNX finds nothing wrong with the file, so the fault is ours
        inputs = tuple(self._at_boundary(value, entering=True) for value in self._inputs)
        outputs = tuple(self._at_boundary(value, entering=False) for value in self._model.graph.output)
        (folder / "method-0.onnx").write_bytes(self._model.SerializeToString())
        _require_loadable(folder / "method-0.onnx")
        method = CompiledMethod(self.signatures["forward"], Graph("method-0.onnx", inputs, outputs))
        return Manifest(request, self.format, {"forward": method})

    def _signature(self) -> Signature:
        nodes = list(_descendants(self._model.graph, onnx.NodeProto))
        return Signature(
            "forward",
            tuple(self._spec(value) for value in self._inputs),
            tuple(self._spec(value) for value in self._model.graph.output),
            dict(Counter(_name(node) for node in nodes)),
            len(self._model.graph.node),
        )

    def _spec(self, value: onnx.ValueInfoProto) -> Spec:
        tensor = value.type.tensor_type
        if tensor.elem_type not in _DTYPE_NAMES:
            require(tensor.elem_type in _DATA_TYPES, f"{value.name} has the unknown type {tensor.elem_type}")
            kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower() if tensor.elem_type else "not a tensor"
            self.missing.append(Missing("feature", f"the type of {value.name}", f"it is {kind}"))
        if not tensor.HasField("shape"):
            return Spec(value.name, "Tensor", _DTYPE_NAMES.get(tensor.elem_type))
        sizes = [
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim
        ]
        shape = tuple(-1 if size is None else size for size in sizes)
        return Spec(value.name, "Tensor", _DTYPE_NAMES.get(tensor.elem_type), shape, tuple(sizes))

    def _weight_bytes(self) -> int:
        """A sparse tensor counts at its full size, because it is made dense."""
        sparse = _descendants(self._model, onnx.SparseTensorProto)
        dense = _descendants(self._model, onnx.TensorProto)
        sparse_bytes = sum(_nbytes(tensor.dims, tensor.values) for tensor in sparse)
        return sparse_bytes + sum(_nbytes(tensor.dims, tensor) for tensor in dense)

    def _find_missing(self) -> None:
        known = {(schema.domain, schema.name) for schema in onnxruntime_internals.get_all_operator_schema()}
        known |= {(function.domain, function.name) for function in self._model.functions}
        for node in _descendants(self._model, onnx.NodeProto):
            domain = "" if node.domain == "ai.onnx" else node.domain
            reason = _REFUSED.get(_name(node)) or _REFUSED.get(node.domain)
            if (domain, node.op_type) not in known:
                self.missing.append(
                    Missing("operator", _name(node), "onnxruntime lacks it; export the model without it")
                )
            elif reason:
                self.missing.append(Missing("operator", _name(node), reason))
            elif node.op_type == "StringNormalizer" and any(map(_may_be_a_path, node.attribute)):
                self.missing.append(Missing("operator", _name(node), "its locale must be a plain name, such as en_US"))
        locations: dict[str, set[PurePosixPath]] = defaultdict(set)
        for tensor in _descendants(self._model, onnx.TensorProto):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                location = _reference(tensor)[0]
                locations[location.name].add(location)
                if location.name in self._data:
                    self._external(tensor)
        for name, places in locations.items():
            if len(places) > 1:
                reason = "files in different folders have this name; save the model with all its data in one file"
                self.missing.append(Missing("data", name, reason))
            elif name not in self._data:
                reason = "supply it with the program, as a data file or beside it (but not as a link out of its folder)"
                self.missing.append(Missing("data", name, reason))

    def _external(self, tensor: onnx.TensorProto) -> memoryview:
        """The tensor's external bytes. Its location is never opened: its file name selects among the given files."""
        location, offset, length = _reference(tensor)
        size = _nbytes(tensor.dims, tensor)
        if length not in (0, size):
            raise InvalidProgramError(f"the tensor {tensor.name} has {length} bytes, and its shape needs {size}")
        return span(self._data[location.name], offset, size, f"the tensor {tensor.name} in {location.name}")

    def _make_dense(self) -> None:
        """Makes sparse tensors dense, as onnxruntime would. Graphs are rewritten with onnx-ir, which drops them."""
        for graph in list(_descendants(self._model, onnx.GraphProto)):
            graph.initializer.extend(map(self._dense, graph.sparse_initializer))
            graph.ClearField("sparse_initializer")
        for node in list(_descendants(self._model, onnx.NodeProto)):
            for attribute in node.attribute:
                if (node.op_type, attribute.name) == ("Constant", "sparse_value"):
                    attribute.CopyFrom(onnx.helper.make_attribute("value", self._dense(attribute.sparse_tensor)))

    def _dense(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        name = sparse.values.name
        values = self._array(sparse.values)
        indices = self._array(sparse.indices)
        with malformed_as(f"the sparse tensor {name}", IndexError, TypeError, ValueError):
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            if indices.ndim == 2:
                dense[tuple(indices.T)] = values
            else:
                dense.reshape(-1)[indices] = values
            return onnx.numpy_helper.from_array(dense, name)

    def _array(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = bytes(self._external(tensor))
            tensor.data_location = onnx.TensorProto.DEFAULT
        with malformed_as(f"the tensor {tensor.name}", TypeError, ValueError):
            return onnx.numpy_helper.to_array(tensor)

    def _relocate(self, tensor: onnx.TensorProto, weights: WeightStore) -> None:
        """Moves a large tensor's bytes to the entry's files, and a small one's into the protobuf."""
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external(tensor)
        elif math.prod(tensor.dims) > SMALL and tensor.HasField("raw_data"):
            data = memoryview(tensor.raw_data)
            require(len(data) == _nbytes(tensor.dims, tensor), f"the tensor {tensor.name} does not fit its shape")
        else:
            if tensor.data_type not in (onnx.TensorProto.STRING, onnx.TensorProto.UNDEFINED):
                self._array(tensor)  # which raises unless its data fits its shape
            return
        del tensor.external_data[:]
        if math.prod(tensor.dims) <= SMALL:  # shape inference cannot read external data
            tensor.data_location = onnx.TensorProto.DEFAULT
            tensor.raw_data = bytes(data)
            return
        stored = weights.store(np.frombuffer(data, np.uint8))
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", stored.file), ("offset", stored.offset), ("length", len(data))):
            tensor.external_data.add(key=key, value=str(value))

    def _at_boundary(self, value: onnx.ValueInfoProto, entering: bool) -> str:
        """The name to feed or fetch, which for bfloat16 is that of a float32 copy."""
        if value.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16:
            inner = value.name
            nodes = self._model.graph.node
            value.name = f"{inner}/float32/{'in' if entering else 'out'}"
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
            if entering:
                nodes.insert(0, onnx.helper.make_node("Cast", [value.name], [inner], to=onnx.TensorProto.BFLOAT16))
            else:
                nodes.append(onnx.helper.make_node("Cast", [inner], [value.name], to=onnx.TensorProto.FLOAT))
        return value.name


def _require_loadable(path: Path) -> None:
    """Keeps a damaged graph from the passes that rewrite it, which take it to be sound.

    ONNX's checker is quick, but objects to some files that run well, so onnxruntime has the last word.
    """
    try:
        onnx.checker.check_model(path)
    except _ONNX_REFUSALS:
        try:
            Session(path, Target.of(None, 1), [ALL_OPTIMIZERS])
        except UnsupportedError:
            Session(path, Target.of(None, 1))  # the optimisers may remove a node that has no kernel


def _descendants(message: Message, kind: type) -> Iterator[Any]:
    """Every message of one kind, wherever it hides: in subgraphs, functions, attributes or sparse tensors."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _descendants(child, kind)


def _require_text(message: Message) -> None:
    """protobuf gives bytes for a string that is not UTF-8."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING and field.name != "doc_string":
            texts = value if field.is_repeated else [value]
            require(all(isinstance(text, str) for text in texts), f"a {field.name} is not UTF-8")
        elif field.message_type is not None:
            for child in value if field.is_repeated else [value]:
                _require_text(child)


def _nbytes(dims: Sequence[int], tensor: onnx.TensorProto) -> int:
    if len(dims) > MAX_RANK or min(dims, default=0) < 0:
        raise InvalidProgramError(f"the tensor {tensor.name} has the sizes {list(dims[: MAX_RANK + 1])}")
    require(tensor.data_type in _DATA_TYPES, f"the tensor {tensor.name} has the unknown type {tensor.data_type}")
    if tensor.data_type in (onnx.TensorProto.STRING, onnx.TensorProto.UNDEFINED):
        return math.prod(dims) * _STRING_BYTES
    return (math.prod(dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def _may_be_a_path(attribute: onnx.AttributeProto) -> bool:
    """The C library reads a locale whose name has a slash from that path. A function's caller could give any name."""
    return attribute.name == "locale" and bool(b"/" in attribute.s or attribute.ref_attr_name)


def _reference(tensor: onnx.TensorProto) -> tuple[PurePosixPath, int, int]:
    """The location, offset and length of external data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    require("location" in entries, f"the tensor {tensor.name} does not say where its data is")
    with malformed_as(f"the place of the tensor {tensor.name}", ValueError):
        return PurePosixPath(entries["location"]), int(entries.get("offset", 0)), int(entries.get("length", 0))


def _name(node: onnx.NodeProto) -> str:
    return f"{node.domain or 'onnx'}::{node.op_type}"
