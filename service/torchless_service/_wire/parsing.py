"""JSON text. Quick parsers take what is plainly fine, and leave the rest to one that can say what is wrong."""

import itertools
import json
from typing import Any

import msgspec
import numpy as np
import simdjson

from torchless import InvalidArgumentError
from torchless_service._wire.long_lists import lift, numbers_in
from torchless_service._wire.tensors import MAX_RANK, Numbers, shown

_LARGE = 2**12
_MAX_CONTAINERS = 2_000_000  # each takes forty times the bytes that spell it
_MAX_ITEMS = 1024


class _UnusualError(Exception):
    pass


def parse_json(text: bytes | str) -> Any:
    """Bare `NaN` and `Infinity` come out as the strings that spell them. A key that appears twice is refused."""
    # A hook written in Python lets other threads have the GIL during a long parse.
    hooks: Any = {"parse_float": lambda s: float(s), "parse_int": lambda s: int(s)} if len(text) > 2**20 else {}
    try:
        return json.loads(text, parse_constant=str, object_pairs_hook=_without_repeats, **hooks)
    except RecursionError as error:
        raise InvalidArgumentError("the JSON is nested too deeply") from error
    except ValueError as error:
        raise InvalidArgumentError(f"not valid JSON: {error}") from error


def parse_object(body: bytes, complaint: str) -> dict[str, Any]:
    _count_lists(body)
    parsed = parse_json(body) if body.strip() else {}
    if not isinstance(parsed, dict):
        raise InvalidArgumentError(complaint)
    return parsed


def parse_call(body: bytes) -> dict[str, Any]:
    """As `parse_object`, except that the data of a tensor under "inputs" may come as `Numbers`."""
    try:
        return _parse_small(body) if len(body) < _LARGE else _Large(body).parse()
    except (_UnusualError, msgspec.DecodeError, ValueError, TypeError, LookupError, RuntimeError):
        return parse_object(body, 'the body must be a JSON object such as {"inputs": [...]}')


def _parse_small(body: bytes) -> dict[str, Any]:
    parsed = msgspec.json.decode(body)
    if type(parsed) is not dict or _count_keys(parsed) != body.count(b":"):  # a key may have been repeated
        raise _UnusualError
    return parsed


def _count_keys(found: dict[str, Any]) -> int:
    """It may miss some, but never counts too many."""
    count = len(found)
    for value in found.values():
        if type(value) is dict:
            count += _count_keys(value)
        elif type(value) is list and value and type(value[0]) is dict:
            for item in value:
                count += _count_keys(item) if type(item) is dict else 0
    return count


class _Large:
    """Reads tensors' data straight into arrays."""

    def __init__(self, body: bytes) -> None:
        self._body, self._lifted = lift(body)
        self._lists_left = _count_lists(self._body)

    def parse(self) -> dict[str, Any]:
        parsed = self._convert(simdjson.Parser().parse(self._body), ())
        # `as_buffer` flattens ragged data silently, so every bracket must be one that was expected.
        if self._lists_left or self._lifted or not isinstance(parsed, dict):
            raise _UnusualError
        return parsed

    def _convert(self, node: Any, place: tuple[str | int, ...]) -> Any:
        is_data = place[:1] == ("inputs",) and place[1:] and place[2:] in ((), ("data",))
        if not isinstance(node, simdjson.Object | simdjson.Array):
            return self._lifted.pop(node, node) if is_data else node
        if isinstance(node, simdjson.Array) and is_data:
            return self._numbers(node)
        if len(node) > _MAX_ITEMS or len(place) > 4:
            raise _UnusualError
        if isinstance(node, simdjson.Array):
            self._lists_left -= 1
            return [self._convert(item, (*place, index)) for index, item in enumerate(node)]
        found = {key: self._convert(node[key], (*place, key)) for key in node}
        if len(found) < len(node):
            raise _UnusualError
        return found

    def _numbers(self, node: Any) -> Numbers | list[Any]:
        level, shape = [node], [len(node)]
        self._lists_left -= 1
        while isinstance(first := level[0][0], simdjson.Array):
            level, length = list(itertools.chain.from_iterable(level)), len(first)
            if len(shape) == MAX_RANK or any(type(row) is not simdjson.Array or len(row) != length for row in level):
                raise _UnusualError
            shape.append(length)
            self._lists_left -= len(level)
        if isinstance(first, bool | str) and len(shape) == 1:
            return list(node.as_list())  # a list inside it is a bracket that was not expected
        return Numbers(numbers_in(node).reshape(shape))


def _count_lists(body: bytes) -> int:
    letters = np.frombuffer(body, np.uint8)
    lists = int(np.count_nonzero(letters == ord("[")))
    if len(body) > 2 * _MAX_CONTAINERS and lists + np.count_nonzero(letters == ord("{")) > _MAX_CONTAINERS:
        raise InvalidArgumentError(f"the JSON has over {_MAX_CONTAINERS:,} lists and objects; send flat data")
    return lists


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidArgumentError(f"the key {shown(key)} appears twice in one object")
        found[key] = value
    return found
