"""The Open Inference Protocol's `infer`, with Triton's binary extension."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from torchless import InvalidArgumentError, MethodMeta, NotFoundError, Value
from torchless_service._wire import values
from torchless_service._wire.dtypes import NAMES, OIP_DTYPES, OIP_NAMES
from torchless_service._wire.requests import input_error, inputs_by_name, require_callable, split_body
from torchless_service._wire.responses import Body, dump_json, encoded_bytes, framed
from torchless_service._wire.small_calls import decode_small_call
from torchless_service._wire.tensors import Array, BinaryData, excerpt, parsing_bytes
from torchless_service._wire.values import Json

_ANY_TENSOR = {"tag": "Tensor", "dtype": None}
_UNSUPPORTED_PARAMETERS = {
    "sequence_id": "state belongs to a handle; POST /v1/modules/{handle}/clone for each sequence, and call the clone",
    "classification": "ask for the scores themselves",
    "shared_memory_region": "send the bytes in the body",
}


def method_for(version: str | None, methods: Collection[str]) -> str:
    """A model's versions are its methods. No version, or 1, is `forward` or else the only method."""
    if version is not None and (version in methods or version != "1"):
        return version
    if "forward" not in methods and len(methods) != 1:
        raise NotFoundError(f"there is no forward; name one of {list(methods)} as the model's version")
    return "forward" if "forward" in methods else next(iter(methods))


class OipPayload:
    def __init__(self, body: bytes, is_small: bool, header_length: str | None, model: str, version: str | None) -> None:
        self.is_small = is_small
        self._body = body
        self._header_length = header_length
        self._answer: Json = {"model_name": model, "model_version": version or "1"}
        self._binary_by_default = False
        self._requested: dict[str, bool] = {}
        """Whether each requested output goes as bytes. If it is empty, every output is sent."""

    def decoding_bytes(self) -> int:
        return parsing_bytes(self._body, self._header_length)

    def decode(self, meta: MethodMeta) -> list[Value]:
        if self._header_length is None:
            inputs = decode_small_call(self._body, meta, is_oip=True)
            if inputs:
                return inputs
        require_callable(meta)
        request, binary = split_body(self._body, self._header_length)
        given = _decode_inputs(request.get("inputs"), meta, binary)
        self._binary_by_default = _parameters(request).get("binary_data_output") is True
        self._requested = _requested_outputs(request.get("outputs"), meta, self._binary_by_default)
        request_id = request.get("id")
        if request_id is not None:
            if not isinstance(request_id, str) or not request_id.isprintable():
                raise InvalidArgumentError(f'"id" must be printable text, but is {excerpt(request_id)}')
            self._answer["id"] = request_id
        return inputs_by_name(given, meta)

    def encoded_bytes(self, outputs: list[Value], meta: MethodMeta) -> int:
        selected = self._selected(outputs, meta)
        return sum(encoded_bytes([value], is_json=not as_bytes) for _, value, as_bytes in selected)

    def encode(self, outputs: list[Value], meta: MethodMeta) -> Body:
        chunks: list[Array] = []
        selected = self._selected(outputs, meta)
        items = [_output(name, value, chunks if as_bytes else None) for name, value, as_bytes in selected]
        text = dump_json(self._answer | {"outputs": items})
        return framed(text, chunks) if chunks else Body(text)

    def _selected(self, outputs: list[Value], meta: MethodMeta) -> list[tuple[str, Value, bool]]:
        """The name and value of each output to send, and whether it goes as bytes."""
        specs = meta["outputs"] or [{"name": f"output_{index}"} for index in range(len(outputs))]
        named = {spec["name"]: value for spec, value in zip(specs, outputs, strict=True) if value is not None}
        _require_outputs(self._requested, named)
        requested = self._requested or dict.fromkeys(named, self._binary_by_default)
        return [(name, named[name], as_bytes) for name, as_bytes in requested.items()]


def _decode_inputs(items: object, meta: MethodMeta, binary: BinaryData) -> dict[str, Array | str]:
    positions = {spec["name"]: index for index, spec in enumerate(meta["inputs"])}
    given = {}
    for name, item in _named(items, "inputs").items():
        if name not in positions:
            raise InvalidArgumentError(f"there is no input {excerpt(name)}; the inputs are {list(positions)}")
        try:
            given[name] = _decode_input(item, meta["inputs"][positions[name]], binary)
        except InvalidArgumentError as error:
            raise input_error(positions[name], name, error) from error
    binary.require_end()
    return given


def _named(items: object, key: str) -> dict[str, Json]:
    if not isinstance(items, list) or not all(type(i) is dict and type(i.get("name")) is str for i in items):
        raise InvalidArgumentError(f'"{key}" must be a list of objects, each with a "name"')
    named = {item["name"]: item for item in items}
    if len(named) < len(items):
        raise InvalidArgumentError(f'"{key}" has a name twice')
    return named


def _parameters(holder: Json) -> Json:
    parameters = holder.get("parameters")
    if not parameters:
        return {}
    if not isinstance(parameters, dict):
        raise InvalidArgumentError(f'"parameters" must be an object, but is {excerpt(parameters)}')
    for key, advice in _UNSUPPORTED_PARAMETERS.items():
        if parameters.get(key):
            raise InvalidArgumentError(f"the parameter {key} is not supported; {advice}", "NotSupported")
    return parameters


def _decode_input(item: Json, spec: Mapping[str, Any], binary: BinaryData) -> Array | str:
    datatype = item.get("datatype")
    size = _parameters(item).get("binary_data_size")
    if datatype == "BYTES":
        return _decode_string(item.get("data"), size, binary)
    if not isinstance(datatype, str) or datatype.upper() not in OIP_DTYPES:
        known = ", ".join(OIP_DTYPES)
        raise InvalidArgumentError(f"the datatype is {excerpt(datatype)}; the datatypes are {known}, BYTES")
    if (size is None) == (item.get("data") is None):
        raise InvalidArgumentError('it needs either "data" or, if it is sent as bytes, the parameter binary_data_size')
    tagged = {"dtype": NAMES[OIP_DTYPES[datatype.upper()]], "shape": item.get("shape")}
    if size is None:
        tagged["data"] = item["data"]
    else:
        tagged["nbytes"] = size
    tensor = values.decode_tensor(tagged, _ANY_TENSOR, binary)
    is_scalar = spec["tag"] != "Tensor" and tensor.shape == (1,)
    return tensor.reshape(()) if is_scalar else tensor


def _decode_string(data: object, size: object, binary: BinaryData) -> str:
    """As bytes, a string is its length in four bytes and then its UTF-8."""
    if type(size) is int and size >= 4 and int.from_bytes(binary.take(4), "little") == size - 4:
        try:
            return str(binary.take(size - 4), "utf-8")
        except UnicodeDecodeError as error:
            raise InvalidArgumentError(f"it is not UTF-8: {error.reason}") from error
    if isinstance(data, list) and len(data) == 1:
        data = data[0]
    if size is None and isinstance(data, str):
        return data
    raise InvalidArgumentError("BYTES must hold exactly one string")


def _requested_outputs(items: object, meta: MethodMeta, binary_by_default: bool) -> dict[str, bool]:
    if items is None:
        return {}
    requested = {
        name: _parameters(item).get("binary_data", binary_by_default) is True
        for name, item in _named(items, "outputs").items()
    }
    if requested and meta["outputs"] is not None:
        _require_outputs(requested, [spec["name"] for spec in meta["outputs"] if spec["tag"] != "None"])
    return requested


def _require_outputs(wanted: Collection[str], names: Collection[str]) -> None:
    if unknown := [name for name in wanted if name not in names]:
        raise InvalidArgumentError(f"there is no output {excerpt(unknown[0])}; the outputs are {list(names)}")


def _output(name: str, value: Value, chunks: list[Array] | None) -> Json:
    """With `chunks`, the output's bytes are appended to it instead of being spelled out."""
    if isinstance(value, str):
        item: Json = {"name": name, "datatype": "BYTES", "shape": [], "data": [value]}
        if chunks is not None:
            text = value.encode()
            chunks.append(np.frombuffer(len(text).to_bytes(4, "little") + text, np.uint8))
    else:
        tagged = values.encode(np.asarray(value), chunks)
        datatype = OIP_NAMES[tagged["dtype"]]
        item = {"name": name, "datatype": datatype, "shape": tagged["shape"], "data": tagged.get("data")}
    if chunks is not None:
        del item["data"]
        item["parameters"] = {"binary_data_size": chunks[-1].nbytes}
    return item
