"""Tagged values. A request may leave out whatever the method's metadata already says."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from torchless import InvalidArgumentError, Value
from torchless_service._wire import tensors
from torchless_service._wire.dtypes import DTYPES, NAMES
from torchless_service._wire.tensors import Array, BinaryData, Numbers, excerpt

Json: TypeAlias = dict[str, Any]

_TAGS = ["None", "Tensor", "Double", "Int", "Bool", "String"]  # in the order of their numbers
_SPELLINGS = {spelling: tag for number, tag in enumerate(_TAGS) for spelling in (tag.lower(), str(number))}
_SCALAR_TAGS = {type(None): "None", float: "Double", int: "Int", bool: "Bool", str: "String"}
_TENSOR_KEYS = {"tag", "name", "dtype", "shape", "data", "nbytes"}
_SCALAR_KEYS = {"tag", "name", "value"}

PIECE_ELEMENTS = 2**16
"""As many as take about a millisecond to write as JSON."""


class LongList:
    """A tensor's elements, for `dump_json` to write a piece at a time."""

    def __init__(self, flat: Array) -> None:
        self.flat = flat


def decode(given: object, spec: Mapping[str, Any], binary: BinaryData) -> Value:
    """`spec` is the input's metadata. Whether the value suits the method is for the module to say."""
    if not isinstance(given, dict):
        return _decode_untagged(given, spec)
    tag = _tag(given, spec)
    if unknown := given.keys() - (_TENSOR_KEYS if tag == "Tensor" else _SCALAR_KEYS):
        raise InvalidArgumentError(f"a value tagged {tag} has no key {excerpt(min(unknown))}")
    if tag == "Tensor":
        return decode_tensor(given, spec, binary)
    if tag == "None" and given.get("value") is None:
        return None
    value = _scalar(tag, given.get("value"))
    if value is None:
        raise InvalidArgumentError(f"a value tagged {tag} cannot be {excerpt(given.get('value'))}")
    return value


def encode(value: Value, chunks: list[Array] | None = None) -> Json:
    """With `chunks`, a tensor's bytes are appended to it instead of being spelled out."""
    if not isinstance(value, np.ndarray):
        if value is None:
            return {"tag": "None"}
        return {"tag": _SCALAR_TAGS[type(value)], "value": json_safe(value)}
    tagged: Json = {"tag": "Tensor", "dtype": NAMES[value.dtype], "shape": list(value.shape)}
    flat = value.ravel()
    if chunks is not None:
        chunks.append(flat.view(np.uint8))
        tagged["nbytes"] = flat.nbytes
        return tagged
    tagged["data"] = LongList(flat) if flat.size > PIECE_ELEMENTS else json_list(flat)
    return tagged


def json_list(flat: Array) -> Array | list[Any]:
    """The elements in a form that orjson can write."""
    if flat.dtype.kind == "c":
        pairs = np.stack([flat.real, flat.imag], axis=1)
        return pairs if np.isfinite(pairs).all() else [*map(json_safe, pairs.tolist())]
    if flat.dtype.kind not in "biu" and flat.itemsize == 2:
        flat = flat.astype(np.float32)
    return flat if tensors.is_finite(flat) else [*map(json_safe, flat.tolist())]


def summarize(value: Value) -> Json:
    """A value for a person to look at: a tensor's range and its first elements, in place of all its data."""
    if not isinstance(value, np.ndarray):
        return encode(value)
    flat = value.reshape(-1)
    if flat.dtype.kind == "c":  # its parts are shown as numbers of their own
        flat = np.stack([flat.real, flat.imag], axis=1).reshape(-1)
    if flat.dtype.kind not in "biu":
        flat = flat.astype(np.float64)
    finite = flat[np.isfinite(flat)]
    return encode(value, []) | {
        "min": finite.min().item() if finite.size else None,
        "max": finite.max().item() if finite.size else None,
        "nan": int(np.isnan(flat).sum()),
        "infinite": int(np.isinf(flat).sum()),
        "first": json_safe(flat[:8].tolist()),
    }


def json_safe(item: Any) -> Any:
    """The same JSON, with strings for the numbers that JSON cannot hold."""
    if isinstance(item, float) and not math.isfinite(item):
        if math.isnan(item):
            return "NaN"
        return "Infinity" if item > 0 else "-Infinity"
    if isinstance(item, dict):
        return {key: json_safe(inner) for key, inner in item.items()}
    if isinstance(item, list):
        return [json_safe(inner) for inner in item]
    return item


def _decode_untagged(given: Any, spec: Mapping[str, Any]) -> Value:
    if spec["tag"] == "Tensor" and given is not None:
        return tensors.from_lists(given, DTYPES[_implied_dtype(given, spec)], None)
    if isinstance(given, list | Numbers):
        raise InvalidArgumentError(f"expected {spec['tag']}, got a list")
    value = _scalar(spec["tag"], given)
    return given if value is None else value


def _implied_dtype(data: object, spec: Mapping[str, Any]) -> str:
    """A .ptl records no dtypes. Whole numbers alone could be meant as indices or as floats, so they imply none."""
    recorded = spec["dtype"] or spec.get("sample_dtype")
    if recorded:
        return str(recorded)
    if tensors.has_float(data):
        return "float32"
    raise InvalidArgumentError(
        'the program does not record its dtype; send {"dtype": "int64", "data": [...]} or the like'
    )


def _tag(given: Json, spec: Mapping[str, Any]) -> str:
    if "tag" not in given or (given["tag"] is None and len(given) > 1):
        if not given.keys() & {"data", "nbytes", "value"}:
            raise InvalidArgumentError(
                f"expected a value with a tag, got an object with the keys {excerpt(list(given))}"
            )
        if "value" not in given:
            return "Tensor"
        return str(spec["tag"] or _SCALAR_TAGS.get(type(given["value"])))
    if tag := _SPELLINGS.get(str(given["tag"]).lower()):
        return tag
    raise InvalidArgumentError(f"unknown tag {excerpt(given['tag'])}; the tags are {', '.join(_TAGS)}")


def _scalar(tag: str, given: Any) -> bool | int | float | str | None:
    """`given` as a scalar of that tag, or None if it is not one."""
    if tag == "Double":
        return tensors.to_double(given)
    if tag == "Int" and tensors.is_whole(given):
        return int(given)
    return given if _SCALAR_TAGS.get(type(given)) == tag else None


def decode_tensor(given: Json, spec: Mapping[str, Any], binary: BinaryData) -> Array:
    if spec["tag"] != "Tensor":
        raise InvalidArgumentError(f"expected {spec['tag']}, got a Tensor")
    name = given["dtype"] if "dtype" in given else _implied_dtype(given.get("data"), spec)
    dtype = DTYPES.get(str(name).lower())
    if dtype is None:
        raise InvalidArgumentError(
            f"expected {spec['dtype'] or 'a tensor'}, got dtype {excerpt(name)}; the dtypes are {', '.join(DTYPES)}"
        )
    shape = _decode_shape(given.get("shape"))
    if ("data" in given) == ("nbytes" in given):
        raise InvalidArgumentError('a Tensor needs either "data" or, if it is sent as bytes, "nbytes"')
    if "data" in given:
        return tensors.from_lists(given["data"], dtype, shape)
    if shape is None or not _is_count(given["nbytes"]):
        raise InvalidArgumentError('a binary tensor needs a "shape", and a count of bytes in "nbytes"')
    return tensors.from_bytes(binary.take(given["nbytes"]), dtype, shape)


def _decode_shape(shape: object) -> list[int] | None:
    if shape is None:
        return None
    if isinstance(shape, list):
        shape = [int(size) if tensors.is_whole(size) else size for size in shape]
        if len(shape) <= tensors.MAX_RANK and all(map(_is_count, shape)):
            return shape
    raise InvalidArgumentError(f"shape must be a list of integers, none negative, but is {excerpt(shape)}")


def _is_count(item: object) -> bool:
    return type(item) is int and 0 <= item < 2**63
