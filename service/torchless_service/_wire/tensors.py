"""Tensor data from JSON lists and from raw bytes. A value that would have to be changed to fit is refused."""

import itertools
import json
import math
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


def shown(value: object) -> str:
    """A piece of a request, short enough for a message."""
    text = "a list" if isinstance(value, list) and len(value) > 8 else json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def from_lists(data: object, dtype: np.dtype[Any], shape: list[int] | None) -> Array:
    """`data` is flat, or nested. Without `shape`, the nesting gives it."""
    items, nesting, kinds = _flattened(data)
    if shape is not None and len(nesting) > 1 and nesting != shape[: len(nesting) if not items else None]:
        raise InvalidArgumentError(f"shape is {shape}, but data is nested as {nesting}")
    if shape is not None and math.prod(shape) != len(items):
        raise InvalidArgumentError(f"shape {shape} has {math.prod(shape)} elements, but data has {len(items)}")
    flat = _integers(items, kinds, dtype) if dtype.kind in "biu" else _floats(items, kinds, dtype)
    return _shaped(flat, nesting if shape is None else shape)


def has_float(data: object) -> bool:
    return not _flattened(data)[2].isdisjoint((float, str))  # the text of a NaN or an infinity


def from_bytes(data: memoryview, dtype: np.dtype[Any], shape: list[int]) -> Array:
    if len(data) != (wanted := math.prod(shape) * dtype.itemsize):
        raise InvalidArgumentError(f"{dtype}{shape} takes {wanted} bytes, but {len(data)} were given")
    return checked(_shaped(np.frombuffer(data, dtype), shape))


def checked(array: Array) -> Array:
    if array.dtype.kind == "b" and array.size and (highest := array.view(np.uint8).max()) > 1:
        raise InvalidArgumentError(f"expected bool bytes of 0 or 1, got {highest}")
    return array


def _shaped(flat: Array, shape: list[int]) -> Array:
    try:
        return flat.reshape(shape)
    except ValueError as error:  # an empty tensor whose other sizes overflow
        raise InvalidArgumentError(f"shape {shape} is too large") from error


def _flattened(data: object) -> tuple[list[Any], list[int], set[type]]:
    """The leaves, the length at each level of nesting, and the leaves' types."""
    level: list[Any] = [data]
    nesting: list[int] = []
    while list in (kinds := set(map(type, level))):
        if len(kinds) > 1 or len(lengths := set(map(len, level))) > 1:
            raise InvalidArgumentError(f"data is ragged: at depth {len(nesting)}, its items differ in length")
        if len(nesting) == MAX_RANK:
            raise InvalidArgumentError(f"data is nested more than {MAX_RANK} deep")
        nesting.append(lengths.pop())
        level = level[0] if len(level) == 1 else list(itertools.chain.from_iterable(level))
    return level, nesting, kinds


def _integers(items: list[Any], kinds: set[type], dtype: np.dtype[Any]) -> Array:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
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
    numbers = items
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
    return float(item) if is_number and abs(item) <= np.finfo(float).max.item() else None  # type: ignore[arg-type]


def _misfit(index: int, item: object, dtype: np.dtype[Any]) -> InvalidArgumentError:
    found = "a number too large for any dtype" if isinstance(item, float) and math.isinf(item) else shown(item)
    return InvalidArgumentError(f"expected {dtype} data, but element {index} is {found}")
