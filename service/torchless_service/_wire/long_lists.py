"""JSON for large tensors. It is written in pieces, since orjson holds the GIL and would stall every other request."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import orjson

from torchless import Value
from torchless_service._wire import tensors, values

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY
_PLACE = b"\0"  # JSON has this byte only in escaped form
_SAMPLES = 1021  # a prime, so that the samples do not follow a tensor's rows


def dump_json(content: object) -> bytes:
    long_lists: list[values.LongList] = []

    def leave_place(item: Any) -> orjson.Fragment:
        if not isinstance(item, values.LongList):
            raise TypeError
        long_lists.append(item)
        return orjson.Fragment(_PLACE)

    outline = orjson.dumps(content, leave_place, _OPTIONS)
    if not long_lists:
        return outline
    first, *rest = outline.split(_PLACE)
    text = empty_buffer(json_bytes(long_list.flat for long_list in long_lists) * 9 // 8)
    text.write(first)
    for long_list, following in zip(long_lists, rest, strict=True):
        _write_list(long_list.flat, text)
        text.write(following)
    text.truncate()
    return text.getvalue()


def empty_buffer(nbytes: int) -> io.BytesIO:
    """Its pages cost nothing until they are written, and it gives its bytes without a copy.

    One that grew from nothing would leave each of its earlier sizes behind in the heap.
    """
    return io.BytesIO(bytes(nbytes))


def json_bytes(outputs: Iterable[Value]) -> int:
    """About how long the tensors among these values are as JSON, judged by a sample of each."""
    total = 0
    for value in outputs:
        if isinstance(value, np.ndarray) and value.size:
            sample = value.flat[np.linspace(0, value.size - 1, min(value.size, _SAMPLES)).astype(np.int64)]
            total += len(_dump_list(sample)) * value.size // sample.size
    return total


def _write_list(flat: tensors.Array, text: io.BytesIO) -> None:
    for start in range(0, flat.size, values.PIECE_ELEMENTS):
        text.write(b"," if start else b"[")
        text.write(memoryview(_dump_list(flat[start : start + values.PIECE_ELEMENTS]))[1:-1])
    text.write(b"]")


def _dump_list(flat: tensors.Array) -> bytes:
    return orjson.dumps(values.json_list(flat), option=_OPTIONS)
