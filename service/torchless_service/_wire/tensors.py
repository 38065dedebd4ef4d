"""Tensor data from JSON lists and from raw bytes. A value that would have to be changed to fit is refused."""

import itertools
import json
import math
import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from torchless import InvalidArgumentError
from torchless_service._wire.dtypes import DTYPES, Dtype

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
MAX_RANK = 32
HEADER_LENGTH = "Inference-Header-Content-Length"

_BYTES_PER_PARSED_NUMBER = 34
_SAMPLE_STRIDE = 251  # a prime, so that it does not follow the numbers' width


def _range_of(dtype: Dtype) -> tuple[float, float]:
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    largest = float(ml_dtypes.finfo(dtype).max)
    return -largest, largest


_RANGES = {dtype: _range_of(dtype) for dtype in DTYPES.values()}


@dataclass(frozen=True, eq=False)
class Numbers:
    """A JSON list of numbers, or a regular nest of such lists, that has been parsed straight into an array.

    The array is never empty. It is int64 if every number was written as an integer, and otherwise float64.
    """

    array: Array


class BinaryData:
    """The bytes that follow a body's JSON. Each binary tensor takes its own from the front."""

    def __init__(self, rest: memoryview) -> None:
        self.rest = rest

    def take(self, count: int) -> memoryview:
        if count > len(self.rest):
            raise InvalidArgumentError(f"nbytes is {count}, but {len(self.rest)} bytes are left after {HEADER_LENGTH}")
        taken = self.rest[:count]
        self.rest = self.rest[count:]
        return taken

    def require_end(self) -> None:
        if self.rest:
            raise InvalidArgumentError(f"{len(self.rest)} bytes after the JSON belong to no tensor")


def parsing_bytes(body: bytes, header_length: str | None) -> int:
    """About the most that parsing a body's JSON takes. A sample of its commas tells how many numbers it has."""
    length = int(header_length[:20]) if header_length and header_length.isdecimal() else len(body)
    return body[:length:_SAMPLE_STRIDE].count(b",") * _SAMPLE_STRIDE * _BYTES_PER_PARSED_NUMBER


def excerpt(value: object) -> str:
    """A piece of a request, short enough for a message."""
    try:
        text = "a list" if isinstance(value, list) and len(value) > 8 else json.dumps(value)
    except (TypeError, RecursionError):  # it holds Numbers, or is nested almost as deeply as can be parsed
        text = "a list or an object"
    return text if len(text) <= 60 else f"{text[:57]}..."


def from_lists(data: object, dtype: Dtype, shape: list[int] | None) -> Array:
    """`data` is flat, or nested. Without `shape`, the nesting gives it."""
    if dtype.kind == "c":
        return _from_pairs(data, dtype, shape)
    if isinstance(data, Numbers):
        _require_shape(shape, list(data.array.shape), data.array.size)
        if _all_fit(data.array, dtype):
            exact = data.array if dtype.kind in "biu" else data.array.astype(np.float64, copy=False)
            return exact.astype(dtype).reshape(data.array.shape if shape is None else shape)
        data = data.array.tolist()  # to find the number that does not fit
    items, nesting, types = _flattened(data)
    _require_shape(shape, nesting, len(items))
    flat = _integers(items, types, dtype) if dtype.kind in "biu" else _floats(items, types, dtype)
    return _shaped(flat, nesting if shape is None else shape)


def _from_pairs(data: object, dtype: Dtype, shape: list[int] | None) -> Array:
    """Each complex number is its real and its imaginary part. With a `shape`, the pairs need no brackets."""
    parts = from_lists(data, np.finfo(dtype).dtype, None)
    if parts.size and parts.shape[-1:] != (2,) and (shape is None or parts.shape != (2 * math.prod(shape),)):
        raise InvalidArgumentError(f"expected {dtype} data as pairs [real, imaginary], but it is {list(parts.shape)}")
    nesting = list(parts.shape[:-1] if parts.size else parts.shape)
    _require_shape(shape, nesting, parts.size // 2)
    return _shaped(parts.reshape(-1).view(dtype), nesting if shape is None else shape)


def is_finite(flat: Array) -> bool:
    if flat.size <= 32:  # for so few, Python is quicker than numpy
        return all(map(math.isfinite, flat.tolist()))
    return bool(np.isfinite(flat).all())


def has_float(data: object) -> bool:
    if isinstance(data, Numbers):
        return data.array.dtype.kind == "f"
    _, _, types = _flattened(data)
    return float in types or str in types  # a string spells a NaN or an infinity


def from_bytes(data: memoryview, dtype: Dtype, shape: list[int]) -> Array:
    wanted = math.prod(shape) * dtype.itemsize
    if len(data) != wanted:
        raise InvalidArgumentError(f"{dtype}{shape} takes {wanted} bytes, but {len(data)} were given")
    return with_valid_bools(_shaped(np.frombuffer(data, dtype), shape))


def with_valid_bools(array: Array) -> Array:
    """Returns the array, unless it is of bools and holds a byte other than 0 or 1."""
    if array.dtype.kind == "b" and array.size and (highest := array.view(np.uint8).max()) > 1:
        raise InvalidArgumentError(f"expected bool bytes of 0 or 1, got {highest}")
    return array


def _require_shape(shape: list[int] | None, nesting: list[int], count: int) -> None:
    if shape is None:
        return
    visible = shape if count else shape[: len(nesting)]  # empty lists cannot show the sizes that follow a 0
    if len(nesting) > 1 and nesting != visible:
        raise InvalidArgumentError(f"shape is {shape}, but data is nested as {nesting}")
    if math.prod(shape) != count:
        raise InvalidArgumentError(f"shape {shape} has {math.prod(shape)} elements, but data has {count}")


def _all_fit(numbers: Array, dtype: Dtype) -> bool:
    if dtype.kind in "biu" and numbers.dtype.kind == "f":
        return False
    low, high = _RANGES[dtype]
    return bool(low <= numbers.min().item() and numbers.max().item() <= high)


def _shaped(flat: Array, shape: list[int]) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError as error:  # an empty tensor whose other sizes overflow
        raise InvalidArgumentError(f"shape {shape} is too large") from error


def _flattened(data: object) -> tuple[list[Any], list[int], set[type]]:
    """The leaves, the length at each level of nesting, and the leaves' types."""
    if not isinstance(data, list):
        return [data], [], {type(data)}
    level = data
    nesting = [len(data)]
    while list in (types := set(map(type, level))):
        if len(types) > 1 or len(set(map(len, level))) > 1:
            raise InvalidArgumentError(f"data is ragged: at depth {len(nesting)}, its items differ in length")
        if len(nesting) == MAX_RANK:
            raise InvalidArgumentError(f"data is nested more than {MAX_RANK} deep")
        nesting.append(len(level[0]))
        level = level[0] if len(level) == 1 else list(itertools.chain.from_iterable(level))
    return level, nesting, types


def _integers(items: list[Any], types: set[type], dtype: Dtype) -> Array:
    low, high = _RANGES[dtype]
    allowed = {int, bool} if dtype.kind == "b" else {int}
    if not types <= allowed or (items and not low <= min(items) <= max(items) <= high):
        for index, item in enumerate(items):
            if not ((type(item) in allowed or is_whole(item)) and low <= item <= high):
                raise _element_error(index, item, dtype)
        items = [int(item) for item in items]
    return np.array(items, dtype)


def is_whole(item: object) -> bool:
    """Whether it is a float such as `2.0`, and small enough that parsing it cannot have rounded it."""
    return isinstance(item, float) and item.is_integer() and abs(item) < 2**53


def _floats(items: list[Any], types: set[type], dtype: Dtype) -> Array:
    low, high = _RANGES[dtype]
    if types <= {float, int} and items and low <= min(items) and max(items) <= high:
        return np.array(items, np.float64).astype(dtype, copy=False)
    numbers = items
    if not types <= {float}:
        numbers = [to_double(item) for item in items]
        if None in numbers:
            index = numbers.index(None)
            raise _element_error(index, items[index], dtype)
    with np.errstate(over="ignore"):
        array = np.array(numbers, np.float64).astype(dtype, copy=False)
    for index in np.flatnonzero(np.isinf(array)).tolist():
        if not isinstance(items[index], str):
            raise _element_error(index, items[index], dtype)
    return array


def to_double(item: object) -> float | None:
    """The number that a JSON value spells, if any. An infinite float can only be a literal that overflowed."""
    if isinstance(item, str):
        return NON_FINITE.get(item)
    if isinstance(item, int | float) and not isinstance(item, bool) and abs(item) <= sys.float_info.max:
        return float(item)
    return None


def _element_error(index: int, item: object, dtype: Dtype) -> InvalidArgumentError:
    found = "a number too large for any dtype" if isinstance(item, float) and math.isinf(item) else excerpt(item)
    return InvalidArgumentError(f"expected {dtype} data, but element {index} is {found}")
