"""The Open Inference Protocol's `infer`, with Triton's binary extension."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from torchless import InvalidArgumentError, MethodMeta, Value
from torchless_service._wire import oip_outputs, values
from torchless_service._wire.dtypes import NAMES, OIP_DTYPES, OIP_NAMES, Dtype
from torchless_service._wire.oip_outputs import Answerer, Wanted
from torchless_service._wire.requests import input_error, inputs_by_name, require_callable, split_body
from torchless_service._wire.responses import Body, dump_json, encoded_bytes, framed
from torchless_service._wire.small_calls import decode_small_call
from torchless_service._wire.tensors import Array, BinaryData, excerpt, parsing_bytes
from torchless_service._wire.values import Json

_Item = TypeVar("_Item")

_ANY_TENSOR = {"tag": "Tensor", "dtype": None}
_AS_JSON = Wanted(as_bytes=False)


class OipPayload:
    def __init__(self, body: bytes, is_small: bool, header_length: str | None, model: Answerer) -> None:
        self.is_small = is_small
        self._body = body
        self._header_length = header_length
        self._labels = model.labels
        self._answer: Json = {"model_name": model.name, "model_version": model.version}
        self._by_default = _AS_JSON
        self._wanted: dict[str, Wanted] = {}

    def decoding_bytes(self) -> int:
        return parsing_bytes(self._body, self._header_length)

    def decode(self, meta: MethodMeta) -> list[Value]:
        if self._header_length is None:
            inputs = decode_small_call(self._body, meta, is_oip=True)
            if inputs:
                return inputs
        require_callable(meta)
        request, binary = split_body(self._body, self._header_length)
        inputs = decode_inputs(_named(request.get("inputs"), "inputs"), meta, lambda item: _decode_input(item, binary))
        binary.require_end()
        self._by_default = Wanted(as_bytes=_parameters(request).get("binary_data_output") is True)
        if request.get("outputs") is not None:
            self._wanted = {name: self._how(item) for name, item in _named(request["outputs"], "outputs").items()}
            oip_outputs.require_known(self._wanted, meta)
        request_id = request.get("id")
        if request_id is not None:
            if not isinstance(request_id, str) or not request_id.isprintable():
                raise InvalidArgumentError(f'"id" must be printable text, but is {excerpt(request_id)}')
            self._answer["id"] = request_id
        return inputs

    def encoded_bytes(self, outputs: list[Value], meta: MethodMeta) -> int:
        selected = oip_outputs.selected(outputs, meta, self._wanted, self._by_default)
        return sum(encoded_bytes([value], is_json=not how.as_bytes) for _, value, how in selected)

    def encode(self, outputs: list[Value], meta: MethodMeta) -> Body:
        chunks: list[Array] = []
        selected = oip_outputs.selected(outputs, meta, self._wanted, self._by_default)
        items = [_output(name, value, how, self._labels, chunks) for name, value, how in selected]
        text = dump_json(self._answer | {"outputs": items})
        return framed(text, chunks) if chunks else Body(text)

    def _how(self, requested: Json) -> Wanted:
        parameters = _parameters(requested)
        return Wanted.of(parameters, parameters.get("binary_data", self._by_default.as_bytes) is True)


def decode_inputs(items: Mapping[str, _Item], meta: MethodMeta, decode: Callable[[_Item], Array | str]) -> list[Value]:
    """Decodes the items in the order given, and puts them in the method's. A scalar may have the shape [1]."""
    positions = {spec["name"]: index for index, spec in enumerate(meta["inputs"])}
    given = {}
    for name, item in items.items():
        if name not in positions:
            raise InvalidArgumentError(f"there is no input {excerpt(name)}; the inputs are {list(positions)}")
        try:
            value = decode(item)
        except InvalidArgumentError as error:
            raise input_error(positions[name], name, error) from error
        if meta["inputs"][positions[name]]["tag"] != "Tensor" and not isinstance(value, str) and value.shape == (1,):
            value = value.reshape(())
        given[name] = value
    return inputs_by_name(given, meta)


def dtype_of(datatype: object) -> Dtype:
    if not isinstance(datatype, str) or datatype.upper() not in OIP_DTYPES:
        known = ", ".join(OIP_DTYPES)
        raise InvalidArgumentError(f"the datatype is {excerpt(datatype)}; the datatypes are {known}, BYTES")
    return OIP_DTYPES[datatype.upper()]


def decode_string(data: object, size: object, binary: BinaryData) -> str:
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
    oip_outputs.require_supported(parameters)
    return parameters


def _decode_input(item: Json, binary: BinaryData) -> Array | str:
    size = _parameters(item).get("binary_data_size")
    if item.get("datatype") == "BYTES":
        return decode_string(item.get("data"), size, binary)
    tagged = {"dtype": NAMES[dtype_of(item.get("datatype"))], "shape": item.get("shape")}
    if (size is None) == (item.get("data") is None):
        raise InvalidArgumentError('it needs either "data" or, if it is sent as bytes, the parameter binary_data_size')
    if size is None:
        tagged["data"] = item["data"]
    else:
        tagged["nbytes"] = size
    return values.decode_tensor(tagged, _ANY_TENSOR, binary)


def _output(name: str, value: Value, how: Wanted, labels: Sequence[str], chunks: list[Array]) -> Json:
    """The bytes of an output that is wanted as such are appended to `chunks`."""
    if as_text := oip_outputs.texts_of(name, value, how, labels):
        shape, texts = as_text
        item: Json = {"name": name, "datatype": "BYTES", "shape": shape, "data": texts}
        if how.as_bytes:
            chunks.append(np.frombuffer(oip_outputs.length_prefixed(texts), np.uint8))
    else:
        tagged = values.encode(np.asarray(value), chunks if how.as_bytes else None)
        datatype = OIP_NAMES[tagged["dtype"]]
        item = {"name": name, "datatype": datatype, "shape": tagged["shape"], "data": tagged.get("data")}
    if how.as_bytes:
        del item["data"]
        item["parameters"] = {"binary_data_size": chunks[-1].nbytes}
    return item
