"""Takes long flat lists of numbers out of a JSON body, and parses them a piece at a time.

A piece stays in the processor's cache, and between pieces other threads get the GIL.
"""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import simdjson

from torchless_service._wire.tensors import Array, Numbers

_PIECE = 2**17
_MAX_LISTS = 64  # nested data has a list for each row, and none of those is taken
_MARK = f"list-{secrets.token_hex(8)}"


def lift(body: bytes) -> tuple[bytes, dict[str, Numbers]]:
    """The body with a string in place of each long list that is a key's value, and the numbers for each such string.

    What only looked like a list, inside a string, leaves a body that is not JSON.
    """
    parts, lifted, copied, end = [], dict[str, Numbers](), 0, 0
    for _ in range(_MAX_LISTS):
        start, end = end, body.find(b"]", end) + 1
        if not end:
            break
        start = body.rfind(b"[", start, end)
        if start > 0 and end - start > _PIECE and body[max(start - 16, 0) : start].rstrip().endswith(b":"):
            with suppress(ValueError, TypeError, RuntimeError):  # it is left to the parser that can say what is wrong
                numbers = Numbers(np.concatenate([*_pieces(body, start + 1, end - 1)]))
                lifted[name := f"{_MARK}-{len(lifted)}"] = numbers
                parts += [body[copied:start], f'"{name}"'.encode()]
                copied = end
    return b"".join([*parts, body[copied:]]), lifted


def numbers_in(node: Any) -> Array:
    """Those of a simdjson array, flat: int64 if all are written as integers, else float64. Raises TypeError."""
    try:
        return np.frombuffer(node.as_buffer(of_type="i"), np.int64)
    except TypeError:
        return np.frombuffer(node.as_buffer(of_type="d"), np.float64)


def _pieces(body: bytes, start: int, end: int) -> Iterator[Array]:
    parser, view = simdjson.Parser(), memoryview(body)
    while start <= end:
        comma = body.find(b",", start + _PIECE, end)
        stop = end if comma < 0 else comma
        if not (piece := numbers_in(parser.parse(b"".join((b"[", view[start:stop], b"]"))))).size:
            raise ValueError("a number is missing")
        yield piece
        start = stop + 1
