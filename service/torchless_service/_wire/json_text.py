"""Parses JSON. The standard library's parser defines what is accepted, and explains what is not.

A call is first offered to a quicker parser, which takes only what the standard one would read in the same way.
"""

import importlib.util
import json
from typing import Any

import msgspec
import numpy as np

from torchless import InvalidArgumentError
from torchless_service._wire.tensors import excerpt

HAS_SIMDJSON = importlib.util.find_spec("simdjson") is not None
if HAS_SIMDJSON:
    from torchless_service._wire import large_json

_MIN_SIMDJSON_BYTES = 2**12
_MAX_MSGSPEC_BYTES = 2**23  # it holds the GIL for about 5 ms a megabyte
_MAX_CONTAINERS = 2_000_000  # each takes forty times the bytes that spell it


def parse_json(text: bytes | str) -> Any:
    """Bare `NaN` and `Infinity` come out as the strings that spell them. A key that appears twice is refused."""
    hooks: dict[str, Any] = {}
    if len(text) > 2**20:  # a hook written in Python lets other threads have the GIL during a long parse
        hooks = {"parse_float": lambda digits: float(digits), "parse_int": lambda digits: int(digits)}
    try:
        return json.loads(text, parse_constant=str, object_pairs_hook=_without_repeats, **hooks)
    except RecursionError as error:
        raise InvalidArgumentError("the JSON is nested too deeply") from error
    except UnicodeDecodeError as error:
        reason = (
            f"byte {error.start} is not {error.encoding.upper()}, so it is binary data, or text in another encoding"
        )
        raise InvalidArgumentError(f"not valid JSON: {reason}") from error
    except ValueError as error:
        raise InvalidArgumentError(f"not valid JSON: {error}") from error


def parse_object(body: bytes, message: str) -> dict[str, Any]:
    """An empty body is an empty object. `message` is the error's text for valid JSON that is not an object."""
    _limit_containers(body)
    parsed = parse_json(body) if body.strip() else {}
    if not isinstance(parsed, dict):
        raise InvalidArgumentError(message)
    return parsed


def parse_call(body: bytes) -> dict[str, Any]:
    """As `parse_object`, except that the data of a tensor under "inputs" may come as `Numbers`."""
    parsed = None
    if HAS_SIMDJSON and len(body) >= _MIN_SIMDJSON_BYTES:
        rest, extracted = large_json.extract_long_lists(body)
        _limit_containers(rest)
        parsed = large_json.parse(rest, extracted)
    elif len(body) <= _MAX_MSGSPEC_BYTES:
        parsed = _parse_with_msgspec(body)
    if parsed is None:
        return parse_object(body, 'the body must be a JSON object such as {"inputs": [...]}')
    return parsed


def _parse_with_msgspec(body: bytes) -> dict[str, Any] | None:
    _limit_containers(body)
    try:
        parsed = msgspec.json.decode(body)
        # msgspec keeps the last value of a repeated key. With a key for every colon, none was repeated.
        return parsed if type(parsed) is dict and _count_keys(parsed) == body.count(b":") else None
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def _count_keys(parsed: dict[str, Any]) -> int:
    """Counts the keys of an object and of those inside it. It may miss some, but never counts too many."""
    count = len(parsed)
    for value in parsed.values():
        if type(value) is dict:
            count += _count_keys(value)
        elif type(value) is list and value and type(value[0]) is dict:
            for item in value:
                if type(item) is dict:
                    count += _count_keys(item)
    return count


def _limit_containers(body: bytes) -> None:
    if len(body) <= 2 * _MAX_CONTAINERS:
        return
    letters = np.frombuffer(body, np.uint8)
    if np.count_nonzero(letters == ord("[")) + np.count_nonzero(letters == ord("{")) > _MAX_CONTAINERS:
        raise InvalidArgumentError(f"the JSON has over {_MAX_CONTAINERS:,} lists and objects; send flat data")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidArgumentError(f"the key {excerpt(key)} appears twice in one object")
        found[key] = value
    return found
