"""The body of an answer, in the form that `Accept` asks for."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchless import InvalidArgumentError, Step, Value
from torchless_service._wire import values
from torchless_service._wire.dtypes import SAFETENSORS_DTYPES
from torchless_service._wire.long_lists import dump_json as dump_json
from torchless_service._wire.long_lists import empty_buffer, json_bytes
from torchless_service._wire.requests import NPY, SAFETENSORS
from torchless_service._wire.tensors import HEADER_LENGTH, Array

JSON = "application/json"
BINARY = "application/octet-stream"

_PIECE_BYTES = 2**22
_SAFETENSORS_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}


class Body(NamedTuple):
    content: bytes
    media_type: str = JSON
    headers: Mapping[str, str] = {}


def negotiate(accept: str, specs: Sequence[Mapping[str, Any]] | None) -> str:
    """The media type for these outputs. It is settled before the call, so that a refusal changes nothing."""
    offers = []
    for offer in accept.lower().replace(" ", "").split(","):
        media_type = offer.partition(";")[0]
        quality = offer.partition(";q=")[2] or "1"
        if media_type in (JSON, BINARY, NPY, SAFETENSORS) and quality.strip("0."):
            offers.append((media_type, quality))
    # A quality is 0 or 1 and up to three decimals, so text compares as its number does.
    chosen = max(offers, key=lambda offer: offer[1])[0] if offers else JSON
    if specs is not None:
        _require_fit(chosen, specs)
    return chosen


def _require_fit(chosen: str, specs: Sequence[Mapping[str, Any]]) -> None:
    if chosen == NPY and (len(specs) != 1 or specs[0].get("dtype") == "bfloat16"):
        found = ", ".join(f"{spec['name']}: {spec.get('dtype', spec['tag'])}" for spec in specs)
        raise InvalidArgumentError(
            f'.npy holds one output, and no bfloat16, but there is [{found}]; use "outputs" or {SAFETENSORS}'
        )
    if chosen == SAFETENSORS and any(spec.get("dtype") == "complex128" for spec in specs):
        raise InvalidArgumentError(f"{SAFETENSORS} cannot hold complex128; accept {BINARY} or {JSON}")
    unfit = [spec for spec in specs if spec["tag"] in ("None", "String")]
    if chosen in (NPY, SAFETENSORS) and unfit:
        raise InvalidArgumentError(
            f'{chosen} cannot hold {unfit[0]["name"]}, a {unfit[0]["tag"]}; leave it out with "outputs"'
        )


def encode_outputs(outputs: Mapping[str, Value], media_type: str) -> Body:
    if media_type in (NPY, SAFETENSORS):  # an interpreted method's metadata may not have said what the outputs would be
        _require_fit(media_type, [{"name": name} | values.encode(value, []) for name, value in outputs.items()])
    if media_type == NPY:
        (value,) = outputs.values()
        array = np.asarray(value, order="C")
        head = io.BytesIO()
        np.lib.format.write_array_header_1_0(head, np.lib.format.header_data_from_array_1_0(array))
        return Body(_joined(head.getvalue(), [array.ravel().view(np.uint8)]), NPY)  # `np.save` would copy it twice
    if media_type == SAFETENSORS:
        return Body(_safetensors({name: np.asarray(value) for name, value in outputs.items()}), SAFETENSORS)
    if media_type == JSON:
        return encode_json(outputs.values())
    chunks: list[Array] = []
    return framed(dump_json({"outputs": [values.encode(value, chunks) for value in outputs.values()]}), chunks)


def encode_json(outputs: Iterable[Value]) -> Body:
    return Body(dump_json({"outputs": [*map(values.encode, outputs)]}))


def framed(head: bytes, chunks: Sequence[Array]) -> Body:
    """JSON followed by tensors' bytes, with the header that says where the JSON ends."""
    return Body(_joined(head, chunks), BINARY, {HEADER_LENGTH: str(len(head))})


def encoded_bytes(outputs: Iterable[Value], is_json: bool) -> int:
    """About how much memory it takes to encode these outputs."""
    if is_json:
        return json_bytes(outputs)
    return sum(value.nbytes for value in outputs if isinstance(value, np.ndarray))


def describe_step(step: Step, in_full: bool) -> values.Json:
    show = values.encode if in_full else values.summarize
    return {
        "index": step.index,
        "operator": step.operator,
        "seconds": step.seconds,
        "inputs": [show(value) for value in step.inputs],
        "outputs": [show(value) for value in step.outputs],
    }


def _safetensors(arrays: Mapping[str, Array]) -> bytes:
    """The library's `save` makes three copies, and holds the GIL throughout."""
    widest_first = sorted(arrays.items(), key=lambda item: -item[1].itemsize)  # so that every tensor is aligned
    entries = {}
    offset = 0
    for name, array in widest_first:
        span = [offset, offset + array.nbytes]
        entries[name] = {"dtype": _SAFETENSORS_NAMES[array.dtype], "shape": array.shape, "data_offsets": span}
        offset += array.nbytes
    head = dump_json(entries)
    head += b" " * (-len(head) % 8)
    return _joined(len(head).to_bytes(8, "little") + head, [array.ravel().view(np.uint8) for _, array in widest_first])


def _joined(head: bytes, chunks: Sequence[Array]) -> bytes:
    """The chunks are of bytes. Large ones are copied in pieces, between which other threads can have the GIL."""
    nbytes = len(head) + sum(map(len, chunks))
    if nbytes <= 8 * _PIECE_BYTES:
        return b"".join([head, *(chunk.data for chunk in chunks)])
    joined = empty_buffer(nbytes)
    joined.write(head)
    for chunk in chunks:
        for start in range(0, len(chunk), _PIECE_BYTES):
            joined.write(chunk[start : start + _PIECE_BYTES].data)
    return joined.getvalue()
