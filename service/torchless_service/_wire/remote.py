"""The client's side of the wire: it writes calls and reads answers."""

import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from torchless import Bundle, InvalidArgumentError, MethodMeta, Value
from torchless_service._wire import values
from torchless_service._wire.dtypes import DTYPES
from torchless_service._wire.responses import BINARY, framed
from torchless_service._wire.tensors import HEADER_LENGTH, NON_FINITE, Array, BinaryData


class RemoteMeta(MethodMeta):
    """Method metadata from its JSON."""

    def __init__(self, described: values.Json) -> None:
        self.update(described)
        for spec in (*self["inputs"], *(self["outputs"] or ())):
            if spec["tag"] in ("Double", None):
                spec |= {key: NON_FINITE[spec[key]] for key in ("value", "default") if spec.get(key) in NON_FINITE}


def encode_call(inputs: Sequence[Value]) -> tuple[bytes, dict[str, str]]:
    """The body and its headers."""
    for index, value in enumerate(inputs):
        if isinstance(value, np.ndarray):
            if value.dtype not in DTYPES.values():  # the name alone would not show a foreign byte order
                raise InvalidArgumentError(f"input {index}: no method takes an array of {value.dtype}")
        elif type(value) not in (type(None), bool, int, float, str):
            found = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            raise InvalidArgumentError(f"input {index}: expected a numpy array or a Python scalar, got a {found}")
    chunks: list[Array] = []
    head = json.dumps({"inputs": [values.encode(value, chunks) for value in inputs]}).encode()
    body = framed(head, chunks)
    return body.content, {**body.headers, "Content-Type": BINARY, "Accept": BINARY}


def decode_answer(body: bytes, headers: Mapping[str, str]) -> list[Value]:
    split = int(headers.get(HEADER_LENGTH, len(body)))
    return decode(json.loads(body[:split])["outputs"], memoryview(body)[split:])


def decode(tagged: Iterable[values.Json], data: bytes | memoryview = b"") -> list[Value]:
    """Each array is copied out of the body, so that it is aligned and writable."""
    binary = BinaryData(memoryview(data))
    found = (values.decode(item, {"tag": item["tag"], "dtype": None}, binary) for item in tagged)
    return [value.copy() if isinstance(value, np.ndarray) else value for value in found]


def decode_bundle(bundle: values.Json) -> Bundle:
    return Bundle(decode(bundle["inputs"]), decode(bundle["expected"]) if bundle.get("expected") else None)
