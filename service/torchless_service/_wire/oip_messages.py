"""The Open Inference Protocol's `ModelInfer`, from its message to its answer's bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchless import InvalidArgumentError, MethodMeta, TooLargeError, Value
from torchless_service._wire import oip, oip_outputs, tensors
from torchless_service._wire.dtypes import NAMES, OIP_NAMES, Dtype
from torchless_service._wire.oip_outputs import Answerer, Wanted
from torchless_service._wire.protocol import message_type
from torchless_service._wire.requests import require_callable
from torchless_service._wire.responses import encoded_bytes
from torchless_service._wire.tensors import Array, BinaryData, Numbers

_RESPONSE = message_type("ModelInferResponse")
_STREAM_RESPONSE = message_type("ModelStreamInferResponse")
_AS_BYTES = Wanted(as_bytes=True)
_MAX_MESSAGE_BYTES = 2**31 - 2**20  # protobuf's own limit, less room for the rest of the message
# A message within one of these limits is decoded on the event loop.
_MAX_SMALL_TYPED_BYTES = 2**13
_MAX_SMALL_RAW_BYTES = 2**22
_CONTENTS = {
    "BOOL": "bool_contents",
    "UINT8": "uint_contents",
    "INT8": "int_contents",
    "INT16": "int_contents",
    "INT32": "int_contents",
    "INT64": "int64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
}


class MessagePayload:
    def __init__(self, request: Any, nbytes: int, model: Answerer, is_streamed: bool) -> None:
        self.is_small = nbytes <= (_MAX_SMALL_RAW_BYTES if request.raw_input_contents else _MAX_SMALL_TYPED_BYTES)
        self._request = request
        self._nbytes = nbytes
        self._model = model
        self._is_streamed = is_streamed
        self._wanted: dict[str, Wanted] = {}

    def decoding_bytes(self) -> int:
        return self._nbytes * (1 if self._request.raw_input_contents else 8)

    def decode(self, meta: MethodMeta) -> list[Value]:
        request = self._request
        require_callable(meta)
        for holder in (request, *request.inputs):
            _parameters(holder)
        raw = request.raw_input_contents
        if raw and len(raw) != len(request.inputs):
            raise InvalidArgumentError(f"there are {len(request.inputs)} inputs, but {len(raw)} raw_input_contents")
        self._wanted = {item.name: Wanted.of(_parameters(item), as_bytes=True) for item in request.outputs}
        if len(self._wanted) < len(request.outputs):
            raise InvalidArgumentError('"outputs" has a name twice')
        oip_outputs.require_known(self._wanted, meta)
        positions = {item.name: index for index, item in enumerate(request.inputs)}
        if len(positions) < len(request.inputs):
            raise InvalidArgumentError('"inputs" has a name twice')
        return oip.decode_inputs(
            positions, meta, lambda index: _decode_input(request.inputs[index], raw[index] if raw else None)
        )

    def encoded_bytes(self, outputs: list[Value], meta: MethodMeta) -> int:
        """The bytes are copied out of each array, into the message, and out of that."""
        selected = oip_outputs.selected(outputs, meta, self._wanted, _AS_BYTES)
        return 3 * encoded_bytes([value for _, value, _ in selected], is_json=False)

    def encode(self, outputs: list[Value], meta: MethodMeta) -> bytes:
        selected = oip_outputs.selected(outputs, meta, self._wanted, _AS_BYTES)
        if encoded_bytes([value for _, value, _ in selected], is_json=False) > _MAX_MESSAGE_BYTES:
            raise TooLargeError("the outputs do not fit in a gRPC message, which holds 2 GB; call over HTTP")
        message = _STREAM_RESPONSE() if self._is_streamed else _RESPONSE()
        response = message.infer_response if self._is_streamed else message
        response.model_name = self._model.name
        response.model_version = self._model.version
        response.id = self._request.id
        if self._is_streamed:
            response.parameters["triton_final_response"].bool_param = True
        for name, value, how in selected:
            datatype, shape, content = _encode_output(name, value, how, self._model.labels)
            response.outputs.add(name=name, datatype=datatype, shape=shape)
            response.raw_output_contents.append(content)
        return bytes(message.SerializeToString())


def stream_error(request_id: str, text: str) -> bytes:
    """In a stream, a call that fails is an answer like any other, and the stream goes on."""
    message = _STREAM_RESPONSE(error_message=text, infer_response={"id": request_id})
    return bytes(message.SerializeToString())


def plain_parameters(holder: Any) -> dict[str, Any]:
    """The `parameters` of a message, each as whichever kind of value it has."""
    kinds = {key: parameter.WhichOneof("parameter_choice") for key, parameter in holder.parameters.items()}
    return {key: getattr(holder.parameters[key], kind) for key, kind in kinds.items() if kind}


def _parameters(holder: Any) -> Mapping[str, Any]:
    if not holder.parameters:
        return {}
    parameters = plain_parameters(holder)
    oip_outputs.require_supported(parameters)
    return parameters


def _decode_input(item: Any, raw: bytes | None) -> Array | str:
    if raw is not None and item.HasField("contents") and item.contents.ListFields():
        raise InvalidArgumentError("it has both contents and raw_input_contents")
    if item.datatype == "BYTES":
        if raw is None:
            raw = b"".join(len(text).to_bytes(4, "little") + text for text in item.contents.bytes_contents)
        return oip.decode_string(None, len(raw), BinaryData(memoryview(raw)))
    dtype = oip.dtype_of(item.datatype)
    shape = list(item.shape[: tensors.MAX_RANK + 1])
    if len(shape) > tensors.MAX_RANK or min(shape, default=0) < 0:
        raise InvalidArgumentError(f"shape must have at most {tensors.MAX_RANK} sizes, none negative, but is {shape}")
    if raw is not None:
        return tensors.from_bytes(memoryview(raw), dtype, shape)
    return _from_contents(item.contents, item.datatype.upper(), dtype, shape)


def _from_contents(contents: Any, datatype: str, dtype: Dtype, shape: list[int]) -> Array:
    field = _CONTENTS.get(datatype)
    if field is None:
        raise InvalidArgumentError(f"{datatype} can only be sent in raw_input_contents")
    others = [descriptor.name for descriptor, _ in contents.ListFields() if descriptor.name != field]
    if others:
        raise InvalidArgumentError(f"{datatype} goes in {field}, but it has {others[0]}")
    numbers = getattr(contents, field)
    if dtype.kind in "iu" and numbers:  # the field is wider than the dtype, so they may not fit
        return tensors.from_lists(Numbers(np.array(numbers, np.int64)), dtype, shape)
    return tensors.from_bytes(np.array(numbers, dtype).view(np.uint8).data, dtype, shape)


def _encode_output(name: str, value: Value, how: Wanted, labels: Sequence[str]) -> tuple[str, Sequence[int], bytes]:
    """Its datatype, its shape and its bytes."""
    if as_text := oip_outputs.texts_of(name, value, how, labels):
        shape, texts = as_text
        return "BYTES", shape, oip_outputs.length_prefixed(texts)
    array = np.asarray(value)
    return OIP_NAMES[NAMES[array.dtype]], array.shape, array.tobytes()
