"""The body of a call, in each of its forms."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors

from torchless import InvalidArgumentError, MethodMeta, Value
from torchless_service._wire import tensors, values
from torchless_service._wire.tensors import DTYPES, Array, shown

HEADER_LENGTH = "Inference-Header-Content-Length"
NPY, SAFETENSORS = "application/x-npy", "application/x-safetensors"

_SAFETENSORS_DTYPES = dict(zip("BOOL U8 I8 I16 I32 I64 F16 BF16 F32 F64".split(), DTYPES.values(), strict=True))
_KEYS = ("inputs", "num_outputs", "outputs")


@dataclass(frozen=True)
class Call:
    inputs: list[Value]
    outputs: Sequence[int]
    """Which outputs to send back, if the method's metadata lists them."""
    count: object = None
    """How many outputs the caller expects."""

    def specs(self, meta: MethodMeta) -> list[values.Json] | None:
        """Those of the outputs to send back, or None if only the call will show what they are."""
        return None if meta["outputs"] is None else [meta["outputs"][index] for index in self.outputs]

    def select(self, outputs: Sequence[Value], meta: MethodMeta) -> dict[str, Value]:
        if meta["outputs"] is not None:
            return {meta["outputs"][index]["name"]: outputs[index] for index in self.outputs}
        _require_count(self.count, len(outputs), meta)
        return {f"output_{index}": value for index, value in enumerate(outputs)}


def decode_call(body: bytes, meta: MethodMeta, content_type: str = "", header_length: str | None = None) -> Call:
    """The form is known by the bytes, so curl's default Content-Type does no harm."""
    if "uncallable" in meta:
        raise InvalidArgumentError(f"{meta.name()} cannot be called: {meta['uncallable']}", "NotSupported")
    every_output = range(meta.num_outputs() or 0)
    if body.startswith(np.lib.format.MAGIC_PREFIX) or content_type.startswith(NPY):
        return Call(by_name(_npy(body, meta), meta), every_output)
    if is_safetensors(body, content_type):
        return Call(by_name(read_safetensors(body), meta), every_output)
    if header_length is not None and not (header_length.isdecimal() and int(header_length[:20]) <= len(body)):
        raise InvalidArgumentError(f"{HEADER_LENGTH} is {shown(header_length)}, but the body has {len(body)} bytes")
    split = len(body) if header_length is None else int(header_length[:20])
    request = parse_object(body[:split], 'the body must be a JSON object such as {"inputs": [...]}')
    if unknown := request.keys() - _KEYS:
        raise InvalidArgumentError(f"unknown key {shown(min(unknown))}; the keys are {', '.join(_KEYS)}")
    count = request.get("num_outputs")
    if (known := meta.num_outputs()) is not None:
        _require_count(count, known, meta)
    outputs = every_output if request.get("outputs") is None else _chosen(request["outputs"], meta)
    return Call(decode_inputs(request.get("inputs", []), meta, memoryview(body)[split:]), outputs, count)


def is_safetensors(body: bytes, content_type: str) -> bool:
    has_header = body[8:9] == b"{" and int.from_bytes(body[:8], "little") <= len(body)
    return has_header or content_type.startswith(SAFETENSORS)


def parse_json(text: bytes | str) -> Any:
    """Bare `NaN` and `Infinity` come out as the strings that spell them."""
    try:
        return json.loads(text, parse_constant=str, object_pairs_hook=_without_repeats)
    except RecursionError as error:
        raise InvalidArgumentError("the JSON is nested too deeply") from error
    except ValueError as error:
        raise InvalidArgumentError(f"not valid JSON: {error}") from error


def parse_object(body: bytes, complaint: str) -> values.Json:
    parsed = parse_json(body) if body.strip() else {}
    if not isinstance(parsed, dict):
        raise InvalidArgumentError(complaint)
    return parsed


def decode_inputs(given: object, meta: MethodMeta, tail: memoryview) -> list[Value]:
    """`given` is a list, or an object keyed by name. `tail` has the binary tensors, in the order they are mentioned."""
    names = [spec["name"] for spec in meta["inputs"]]
    required = [spec["name"] for spec in meta["inputs"] if "default" not in spec]
    if isinstance(given, dict):
        _require_names(given, names, required)
        items = [(names.index(name), item) for name, item in given.items()]
    elif not isinstance(given, list):
        raise InvalidArgumentError(f'"inputs" must be a list or an object keyed by name, but is {shown(given)}')
    elif len(given) > len(names) or set(required) - set(names[: len(given)]):
        raise InvalidArgumentError(
            f"{meta.name()} takes {len(names)} input{'s' * (len(names) != 1)} {names}, got {len(given)}"
        )
    else:
        items = list(enumerate(given))

    def take_bytes(count: int) -> memoryview:
        nonlocal tail
        if count > len(tail):
            raise InvalidArgumentError(f"nbytes is {count}, but {len(tail)} bytes are left after {HEADER_LENGTH}")
        taken, tail = tail[:count], tail[count:]
        return taken

    count = max((index + 1 for index, _ in items), default=0)
    inputs: list[Value] = [spec.get("default") for spec in meta["inputs"][:count]]
    for index, item in items:
        with _about(index, names[index]):
            if isinstance(item, dict) and item.get("name") in names and item["name"] != names[index]:
                raise InvalidArgumentError(f'it is named {shown(item["name"])}; reorder them, or key "inputs" by name')
            inputs[index] = (
                item if isinstance(item, np.ndarray) else values.decode(item, meta["inputs"][index], take_bytes)
            )
    if len(tail):
        raise InvalidArgumentError(f"{len(tail)} bytes after the JSON belong to no tensor")
    return inputs


def read_npy(data: bytes) -> Array:
    stream = io.BytesIO(data)
    try:
        array: Array = np.lib.format.read_array(stream, allow_pickle=False)
    except Exception as error:  # numpy raises whatever its parsing of the header happens to
        raise InvalidArgumentError(f"not a valid .npy file: {str(error)[:200]}") from error
    if stream.tell() != len(data):
        raise InvalidArgumentError(f"{len(data) - stream.tell()} bytes follow the .npy file's array")
    if array.dtype == np.dtype("V2"):  # all that the format can say of bfloat16
        return array.view(DTYPES["bfloat16"])
    return tensors.checked(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))


@contextmanager
def _about(index: int, name: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"input {index} ({name}): {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> values.Json:
    found: values.Json = {}
    for key, value in pairs:
        if key in found:
            raise InvalidArgumentError(f"the key {shown(key)} appears twice in one object")
        found[key] = value
    return found


def _require_names(given: Mapping[str, object], names: list[str], required: list[str]) -> None:
    if unknown := [name for name in given if name not in names]:
        raise InvalidArgumentError(f"there is no input {shown(unknown[0])}; the inputs are {names}")
    if absent := [name for name in required if name not in given]:
        raise InvalidArgumentError(f"input {names.index(absent[0])} ({absent[0]}) is missing; the inputs are {names}")


def _require_count(count: object, actual: int, meta: MethodMeta) -> None:
    if count is not None and (isinstance(count, bool) or count != actual):
        raise InvalidArgumentError(f"num_outputs is {shown(count)}, but {meta.name()} gives {actual}")


def _chosen(wanted: object, meta: MethodMeta) -> list[int]:
    names = [spec["name"] for spec in meta["outputs"] or ()]
    if not isinstance(wanted, list) or any(name not in names for name in wanted):
        raise InvalidArgumentError(f'"outputs" must be a list of names from {names}, but is {shown(wanted)}')
    if len(set(wanted)) < len(wanted):
        raise InvalidArgumentError(f'"outputs" names an output twice: {shown(wanted)}')
    return [names.index(name) for name in wanted]


def _open_inputs(meta: MethodMeta) -> list[str]:
    """The inputs that the export did not fix, which a file of tensors must therefore have."""
    return [spec["name"] for spec in meta["inputs"] if not spec.keys() & {"value", "default"} and spec["tag"] != "None"]


def by_name(arrays: Mapping[str, Array], meta: MethodMeta) -> list[Value]:
    _require_names(arrays, [spec["name"] for spec in meta["inputs"]], _open_inputs(meta))
    return [
        value_of(arrays[s["name"]], s) if s["name"] in arrays else s.get("value", s.get("default"))
        for s in meta["inputs"]
    ]


def value_of(array: Array, spec: Mapping[str, Any]) -> Value:
    """In a file of tensors, a number is a 0-d tensor."""
    is_scalar = spec["tag"] != "Tensor" and array.ndim == 0 and array.dtype.kind in "biuf"
    return array.item() if is_scalar else array


def _npy(body: bytes, meta: MethodMeta) -> dict[str, Array]:
    if len(names := _open_inputs(meta)) != 1:
        raise InvalidArgumentError(
            f"a .npy file is one input, but {meta.name()} takes {names}; send safetensors instead"
        )
    return {names[0]: read_npy(body)}


def read_safetensors(body: bytes) -> dict[str, Array]:
    try:
        entries = safetensors.deserialize(body)
    except safetensors.SafetensorError as error:
        raise InvalidArgumentError(f"not a valid safetensors file: {str(error)[:200]}") from error
    arrays = {}
    for name, entry in entries:
        if entry["dtype"] not in _SAFETENSORS_DTYPES or len(entry["shape"]) > tensors.MAX_RANK:
            raise InvalidArgumentError(
                f"{shown(name)} is {entry['dtype']}{shown(entry['shape'])}, which no input can be"
            )
        arrays[name] = tensors.from_bytes(
            memoryview(entry["data"]), _SAFETENSORS_DTYPES[entry["dtype"]], entry["shape"]
        )
    return arrays
