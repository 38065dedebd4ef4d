"""A call of the native API, from its body to its answer."""

from numpy.lib.format import MAGIC_PREFIX

from torchless import MethodMeta, Value
from torchless_service._wire.requests import DecodedRequest, decode_request, is_safetensors
from torchless_service._wire.responses import JSON, Body, encode_json, encode_outputs, encoded_bytes, negotiate
from torchless_service._wire.small_calls import decode_small_call
from torchless_service._wire.tensors import parsing_bytes

_ACCEPTS_JSON = ("", "*/*", JSON)


class NativePayload:
    def __init__(self, body: bytes, is_small: bool, header_length: str | None, content_type: str, accept: str) -> None:
        """The last three are the values of the request's headers."""
        self.is_small = is_small
        self._body = body
        self._header_length = header_length
        self._content_type = content_type
        self._accept = accept
        self._request: DecodedRequest | None = None
        self._media_type = JSON

    def decoding_bytes(self) -> int:
        is_binary = self._body.startswith(MAGIC_PREFIX) or is_safetensors(self._body, self._content_type.lower())
        return len(self._body) if is_binary else parsing_bytes(self._body, self._header_length)

    def decode(self, meta: MethodMeta) -> list[Value]:
        wants_json = self._accept in _ACCEPTS_JSON
        if wants_json and self._header_length is None:
            inputs = decode_small_call(self._body, meta, is_oip=False)
            if inputs:
                return inputs
        self._request = decode_request(self._body, meta, self._content_type, self._header_length)
        if not wants_json:
            self._media_type = negotiate(self._accept, self._request.output_specs(meta))
        return self._request.inputs

    def encoded_bytes(self, outputs: list[Value], meta: MethodMeta) -> int:
        selected = outputs if self._request is None else self._request.select(outputs, meta).values()
        return encoded_bytes(selected, is_json=self._media_type == JSON)

    def encode(self, outputs: list[Value], meta: MethodMeta) -> Body:
        if self._request is None:  # a small call asks for every output, as JSON
            return encode_json(outputs)
        return encode_outputs(self._request.select(outputs, meta), self._media_type)
