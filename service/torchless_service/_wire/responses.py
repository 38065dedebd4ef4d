"""The body of an answer, in the form that `Accept` asks for."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
import safetensors.numpy

from torchless import InvalidArgumentError, Step, Value
from torchless_service._wire import values
from torchless_service._wire.requests import NPY, SAFETENSORS
from torchless_service._wire.tensors import HEADER_LENGTH, Array

JSON = "application/json"
BINARY = "application/octet-stream"


class Body(NamedTuple):
    content: bytes
    media_type: str = JSON
    headers: Mapping[str, str] = {}


def dump_json(content: object) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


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
        return Body(b"".join([head.getvalue(), array.ravel().data]), NPY)  # `np.save` would copy it twice
    if media_type == SAFETENSORS:
        arrays = {name: np.asarray(value, order="C") for name, value in outputs.items()}
        return Body(safetensors.numpy.save(arrays), SAFETENSORS)
    if media_type == JSON:
        return encode_json(outputs.values())
    chunks: list[Array] = []
    return framed(dump_json({"outputs": [values.encode(value, chunks) for value in outputs.values()]}), chunks)


def encode_json(outputs: Iterable[Value]) -> Body:
    return Body(dump_json({"outputs": [*map(values.encode, outputs)]}))


def framed(head: bytes, chunks: Sequence[Array]) -> Body:
    """JSON followed by tensors' bytes, with the header that says where the JSON ends."""
    return Body(b"".join([head, *(chunk.data for chunk in chunks)]), BINARY, {HEADER_LENGTH: str(len(head))})


def describe_step(step: Step, in_full: bool) -> values.Json:
    show = values.encode if in_full else values.summarize
    return {
        "index": step.index,
        "operator": step.operator,
        "seconds": step.seconds,
        "inputs": [show(value) for value in step.inputs],
        "outputs": [show(value) for value in step.outputs],
    }
