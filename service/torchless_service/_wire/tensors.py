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

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in ["bool", "uint8", "int8", "int16", "int32", "int64", "float16"]},
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    **{name: np.dtype(name) for name in ["float32", "float64"]},
}
MAX_RANK = 32
HEADER_LENGTH = "Inference-Header-Content-Length"

_LARGEST = {dtype: float(ml_dtypes.finfo(dtype).max) for dtype in DTYPES.values() if dtype.kind not in "biu"}
_RANGES = {
    d: (0, 1) if d.kind == "b" else (np.iinfo(d).min, np.iinfo(d).max) for d in DTYPES.values() if d.kind in "biu"
}


@dataclass(frozen=True, eq=False)
class Numbers:
    """JSON lists, regular and not empty, of numbers alone: int64 if all were written as integers, else float64."""

    array: Array


class Tail:
    """The bytes after a body's JSON."""

    def __init__(self, rest: memoryview) -> None:
        self.rest = rest

    def take(self, count: int) -> memoryview:
        if count > len(self.rest):
            raise InvalidArgumentError(f"nbytes is {count}, but {len(self.rest)} bytes are left after {HEADER_LENGTH}")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def require_end(self) -> None:
        if self.rest:
            raise InvalidArgumentError(f"{len(self.rest)} bytes after the JSON belong to no tensor")


def shown(value: object) -> str:
    """A piece of a request, short enough for a message."""
    try:
        text = "a list" if isinstance(value, list) and len(value) > 8 else json.dumps(value)
    except (TypeError, RecursionError):  # it holds Numbers, or is nested almost as deeply as can be parsed
        text = "a list or an object"
    return text if len(text) <= 60 else f"{text[:57]}..."


def from_lists(data: object, dtype: np.dtype[Any], shape: list[int] | None) -> Array:
    """`data` is flat, or nested. Without `shape`, the nesting gives it."""
    if isinstance(data, Numbers):
        _require_shape(shape, list(data.array.shape), data.array.size)
        if _all_fit(data.array, dtype):
            exact = data.array if dtype.kind in "biu" else data.array.astype(np.float64, copy=False)
            return exact.astype(dtype).reshape(data.array.shape if shape is None else shape)
        data = data.array.tolist()  # to find the one that does not
    items, nesting, kinds = _flattened(data)
    _require_shape(shape, nesting, len(items))
    flat = _integers(items, kinds, dtype) if dtype.kind in "biu" else _floats(items, kinds, dtype)
    return _shaped(flat, nesting if shape is None else shape)


def is_finite(flat: Array) -> bool:
    return all(map(math.isfinite, flat.tolist())) if flat.size <= 32 else bool(np.isfinite(flat).all())


def has_float(data: object) -> bool:
    if isinstance(data, Numbers):
        return data.array.dtype.kind == "f"
    return not _flattened(data)[2].isdisjoint((float, str))  # the text of a NaN or an infinity


def from_bytes(data: memoryview, dtype: np.dtype[Any], shape: list[int]) -> Array:
    if len(data) != (wanted := math.prod(shape) * dtype.itemsize):
        raise InvalidArgumentError(f"{dtype}{shape} takes {wanted} bytes, but {len(data)} were given")
    return checked(_shaped(np.frombuffer(data, dtype), shape))


def checked(array: Array) -> Array:
    if array.dtype.kind == "b" and array.size and (highest := array.view(np.uint8).max()) > 1:
        raise InvalidArgumentError(f"expected bool bytes of 0 or 1, got {highest}")
    return array


def _require_shape(shape: list[int] | None, nesting: list[int], count: int) -> None:
    if shape is not None and len(nesting) > 1 and nesting != shape[: None if count else len(nesting)]:
        raise InvalidArgumentError(f"shape is {shape}, but data is nested as {nesting}")
    if shape is not None and math.prod(shape) != count:
        raise InvalidArgumentError(f"shape {shape} has {math.prod(shape)} elements, but data has {count}")


def _all_fit(numbers: Array, dtype: np.dtype[Any]) -> bool:
    if dtype.kind in "biu" and numbers.dtype.kind == "f":
        return False
    low, high = _RANGES.get(dtype) or (-_LARGEST[dtype], _LARGEST[dtype])
    return bool(low <= numbers.min().item() and numbers.max().item() <= high)


def _shaped(flat: Array, shape: list[int]) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError as error:  # an empty tensor whose other sizes overflow
        raise InvalidArgumentError(f"shape {shape} is too large") from error


def _flattened(data: object) -> tuple[list[Any], list[int], set[type]]:
    """The leaves, the length at each level of nesting, and the leaves' types."""
    level, nesting = (data, [len(data)]) if isinstance(data, list) else ([data], [])
    while list in (kinds := set(map(type, level))):
        if len(kinds) > 1 or len(lengths := set(map(len, level))) > 1:
            raise InvalidArgumentError(f"data is ragged: at depth {len(nesting)}, its items differ in length")
        if len(nesting) == MAX_RANK:
            raise InvalidArgumentError(f"data is nested more than {MAX_RANK} deep")
        nesting.append(lengths.pop())
        level = level[0] if len(level) == 1 else list(itertools.chain.from_iterable(level))
    return level, nesting, kinds


def _integers(items: list[Any], kinds: set[type], dtype: np.dtype[Any]) -> Array:
    low, high = _RANGES[dtype]
    allowed = {int, bool} if dtype.kind == "b" else {int}
    if not kinds <= allowed or (items and not low <= min(items) <= max(items) <= high):
        for index, item in enumerate(items):
            if not ((type(item) in allowed or is_whole(item)) and low <= item <= high):
                raise _misfit(index, item, dtype)
        items = [int(item) for item in items]
    return np.array(items, dtype)


def is_whole(item: object) -> bool:
    """Whether it is a float such as `2.0`, and small enough that parsing it cannot have rounded it."""
    return isinstance(item, float) and item.is_integer() and abs(item) < 2**53


def _floats(items: list[Any], kinds: set[type], dtype: np.dtype[Any]) -> Array:
    numbers, largest = items, _LARGEST[dtype]
    if kinds <= {float, int} and items and -largest <= min(items) and max(items) <= largest:
        return np.array(items, np.float64).astype(dtype, copy=False)
    if not kinds <= {float}:
        numbers = [to_double(item) for item in items]
        if None in numbers:
            raise _misfit(numbers.index(None), items[numbers.index(None)], dtype)
    with np.errstate(over="ignore"):
        array = np.array(numbers, np.float64).astype(dtype, copy=False)
    for index in np.flatnonzero(np.isinf(array)).tolist():
        if not isinstance(items[index], str):
            raise _misfit(index, items[index], dtype)
    return array


def to_double(item: object) -> float | None:
    """The number that a JSON value spells, if any. An infinite float can only be a literal that overflowed."""
    if isinstance(item, str):
        return NON_FINITE.get(item)
    is_number = isinstance(item, int | float) and not isinstance(item, bool)
    return float(item) if is_number and abs(item) <= sys.float_info.max else None  # type: ignore[arg-type]


def _misfit(index: int, item: object, dtype: np.dtype[Any]) -> InvalidArgumentError:
    found = "a number too large for any dtype" if isinstance(item, float) and math.isinf(item) else shown(item)
    return InvalidArgumentError(f"expected {dtype} data, but element {index} is {found}")
