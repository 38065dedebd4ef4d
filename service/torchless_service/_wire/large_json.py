"""Parses a large call with simdjson, which reads tensors' data straight into arrays.

pysimdjson is installed only on the versions of Python that it has wheels for, and only this module imports it.
"""

import itertools
import secrets
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import simdjson

from torchless_service._wire.tensors import MAX_RANK, Array, Numbers

_Path: TypeAlias = tuple[str | int, ...]

_CHUNK_BYTES = 2**17
_MAX_LISTS = 64  # nested data has a list for each row, and none of those is extracted
_MAX_ITEMS = 1024
_MAX_DEPTH = 4
_PLACEHOLDER = f"list-{secrets.token_hex(8)}"
_SIMDJSON_ERRORS = (ValueError, TypeError, LookupError, RuntimeError)


def parse(rest: bytes, extracted: dict[str, Numbers]) -> dict[str, Any] | None:
    """Takes what `extract_long_lists` returns. Gives None if that is wrong or unusual, for another parser to judge."""
    try:
        return _Converter(rest, extracted).convert()
    except _SIMDJSON_ERRORS:
        return None


def extract_long_lists(body: bytes) -> tuple[bytes, dict[str, Numbers]]:
    """Returns the body with a placeholder string for each long flat list under a key, and the numbers for each.

    Such a list is parsed in chunks, which fit the processor's cache and let other threads have the GIL between them.
    If what looked like a list was inside a string, the body that is returned is not valid JSON.
    """
    parts: list[bytes] = []
    extracted: dict[str, Numbers] = {}
    copied = 0
    end = 0
    for _ in range(_MAX_LISTS):
        previous_end = end
        end = body.find(b"]", previous_end) + 1
        if not end:
            break
        start = body.rfind(b"[", previous_end, end)
        follows_a_key = start > 0 and body[max(start - 16, 0) : start].rstrip().endswith(b":")
        if not follows_a_key or end - start <= _CHUNK_BYTES:
            continue
        try:
            numbers = np.concatenate(list(_parse_in_chunks(body, start + 1, end - 1)))
        except _SIMDJSON_ERRORS:
            continue
        placeholder = f"{_PLACEHOLDER}-{len(extracted)}"
        extracted[placeholder] = Numbers(numbers)
        parts += [body[copied:start], f'"{placeholder}"'.encode()]
        copied = end
    return b"".join([*parts, body[copied:]]), extracted


def _parse_in_chunks(body: bytes, start: int, end: int) -> Iterator[Array]:
    parser = simdjson.Parser()
    view = memoryview(body)
    while start <= end:
        comma = body.find(b",", start + _CHUNK_BYTES, end)
        stop = end if comma < 0 else comma
        chunk = _flat_array(parser.parse(b"".join((b"[", view[start:stop], b"]"))))
        if not chunk.size:
            raise ValueError("a number is missing")
        yield chunk
        start = stop + 1


def _flat_array(node: Any) -> Array:
    """A simdjson array's numbers: int64 if all are written as integers, else float64. Raises TypeError for others."""
    try:
        return np.frombuffer(node.as_buffer(of_type="i"), np.int64)
    except TypeError:
        return np.frombuffer(node.as_buffer(of_type="d"), np.float64)


class _Converter:
    """Turns simdjson's document into Python objects, with `Numbers` for tensors' data. Raises ValueError to give up."""

    def __init__(self, body: bytes, extracted: dict[str, Numbers]) -> None:
        self._body = body
        self._extracted = extracted
        self._lists_left = int(np.count_nonzero(np.frombuffer(body, np.uint8) == ord("[")))

    def convert(self) -> dict[str, Any]:
        parsed = self._convert(simdjson.Parser().parse(self._body), ())
        # `as_buffer` flattens ragged data silently, so every bracket must be one that was expected.
        if self._lists_left or self._extracted or not isinstance(parsed, dict):
            raise ValueError("it is not a call with regular data")
        return parsed

    def _convert(self, node: Any, path: _Path) -> Any:
        is_data = len(path) > 1 and path[0] == "inputs" and path[2:] in ((), ("data",))
        if not isinstance(node, simdjson.Object | simdjson.Array):
            return self._extracted.pop(node, node) if is_data else node
        if isinstance(node, simdjson.Array) and is_data:
            return self._tensor_data(node)
        if len(node) > _MAX_ITEMS or len(path) > _MAX_DEPTH:
            raise ValueError("it is larger than the outline of a call")
        if isinstance(node, simdjson.Array):
            self._lists_left -= 1
            return [self._convert(item, (*path, index)) for index, item in enumerate(node)]
        converted = {key: self._convert(node[key], (*path, key)) for key in node}
        if len(converted) < len(node):
            raise ValueError("a key is repeated")
        return converted

    def _tensor_data(self, node: Any) -> Numbers | list[Any]:
        rows = [node]
        shape = [len(node)]
        self._lists_left -= 1
        while isinstance(first := rows[0][0], simdjson.Array):
            rows = list(itertools.chain.from_iterable(rows))
            length = len(first)
            if len(shape) == MAX_RANK or any(type(row) is not simdjson.Array or len(row) != length for row in rows):
                raise ValueError("the data is ragged")
            shape.append(length)
            self._lists_left -= len(rows)
        if isinstance(first, bool | str) and len(shape) == 1:
            return list(node.as_list())  # a list inside it is a bracket that was not expected
        return Numbers(_flat_array(node).reshape(shape))
