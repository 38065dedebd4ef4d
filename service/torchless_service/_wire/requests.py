"""The body of a call, in each of its forms."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors

from torchless import InvalidArgumentError, MethodMeta, Value
from torchless_service._wire import tensors, values
from torchless_service._wire.dtypes import DTYPES, SAFETENSORS_DTYPES
from torchless_service._wire.json_text import parse_call
from torchless_service._wire.misdirected import refuse_if_recognised
from torchless_service._wire.tensors import HEADER_LENGTH, Array, BinaryData, excerpt

NPY = "application/x-npy"
SAFETENSORS = "application/x-safetensors"

_NOTHING = memoryview(b"")
_KEYS = ("inputs", "num_outputs", "outputs")


class DecodedRequest(NamedTuple):
    inputs: list[Value]
    output_indices: Sequence[int]
    """Which outputs to send back, if the method's metadata lists them."""
    num_outputs: object = None
    """How many outputs the caller expects."""

    def output_specs(self, meta: MethodMeta) -> list[values.Json] | None:
        """The metadata of the outputs to send back, or None if only the call will show what they are."""
        return None if meta["outputs"] is None else [meta["outputs"][index] for index in self.output_indices]

    def select(self, outputs: Sequence[Value], meta: MethodMeta) -> dict[str, Value]:
        """The outputs to send back, by name."""
        if meta["outputs"] is not None:
            return {meta["outputs"][index]["name"]: outputs[index] for index in self.output_indices}
        _require_count(self.num_outputs, len(outputs), meta)
        return {f"output_{index}": value for index, value in enumerate(outputs)}


def decode_request(
    body: bytes, meta: MethodMeta, content_type: str = "", header_length: str | None = None
) -> DecodedRequest:
    """The body's form is recognised from its bytes, so curl's default Content-Type does no harm."""
    require_callable(meta)
    content_type = content_type.lower()
    every_output = range(meta.num_outputs() or 0)
    if body.startswith(np.lib.format.MAGIC_PREFIX) or content_type.startswith(NPY):
        return DecodedRequest(inputs_by_name(_npy_input(body, meta), meta), every_output)
    if is_safetensors(body, content_type):
        return DecodedRequest(inputs_by_name(read_safetensors(body), meta), every_output)
    if not body and meta["inputs"] and "default" not in meta["inputs"][0]:
        raise InvalidArgumentError('the body is empty; send {"inputs": [...]}')
    request, binary = split_body(body, header_length)
    if unknown := request.keys() - _KEYS:
        raise InvalidArgumentError(f"unknown key {excerpt(min(unknown))}; the keys are {', '.join(_KEYS)}")
    count = request.get("num_outputs")
    if count is not None and meta["outputs"] is not None:
        _require_count(count, len(meta["outputs"]), meta)
    outputs = every_output if request.get("outputs") is None else _output_indices(request["outputs"], meta)
    return DecodedRequest(decode_inputs(request.get("inputs", []), meta, binary), outputs, count)


def require_callable(meta: MethodMeta) -> None:
    if "uncallable" in meta:
        raise InvalidArgumentError(f"{meta.name()} cannot be called: {meta['uncallable']}", "NotSupported")


def split_body(body: bytes, header_length: str | None) -> tuple[values.Json, BinaryData]:
    """The body's parsed JSON, and the bytes that follow it."""
    if not body.startswith(b"{"):
        refuse_if_recognised(body)
    if header_length is None:
        return parse_call(body), BinaryData(_NOTHING)
    split = int(header_length[:20]) if header_length.isdecimal() else None
    if split is None or split > len(body):
        raise InvalidArgumentError(f"{HEADER_LENGTH} is {excerpt(header_length)}, but the body has {len(body)} bytes")
    return parse_call(body[:split]), BinaryData(memoryview(body)[split:])


def input_error(index: int, name: str, error: InvalidArgumentError) -> InvalidArgumentError:
    return InvalidArgumentError(f"input {index} ({name}): {error}", error.code)


def is_safetensors(body: bytes, content_type: str) -> bool:
    has_header = body[8:9] == b"{" and int.from_bytes(body[:8], "little") <= len(body)
    return has_header or content_type.startswith(SAFETENSORS)


def decode_inputs(given: object, meta: MethodMeta, binary: BinaryData) -> list[Value]:
    """`given` is a list, or an object keyed by name. `binary` has tensors' bytes, in the order they are mentioned."""
    specs = meta["inputs"]
    if isinstance(given, list) and len(given) == len(specs):
        inputs = [_decode_input(index, item, specs, binary) for index, item in enumerate(given)]
    else:
        found = {index: _decode_input(index, item, specs, binary) for index, item in _with_positions(given, meta)}
        inputs = [found.get(index, specs[index].get("default")) for index in range(max(found, default=-1) + 1)]
    binary.require_end()
    return inputs


def _with_positions(given: object, meta: MethodMeta) -> list[tuple[int, object]]:
    names = [spec["name"] for spec in meta["inputs"]]
    required = [spec["name"] for spec in meta["inputs"] if "default" not in spec]
    if isinstance(given, dict):
        _require_names(given, names, required)
        return [(names.index(name), item) for name, item in given.items()]
    if not isinstance(given, list):
        raise InvalidArgumentError(f'"inputs" must be a list or an object keyed by name, but is {excerpt(given)}')
    if len(given) > len(names) or set(required) - set(names[: len(given)]):
        count = "1 input" if len(names) == 1 else f"{len(names)} inputs"
        raise InvalidArgumentError(f"{meta.name()} takes {count} {names}, got {len(given)}")
    return list(enumerate(given))


def _decode_input(index: int, item: object, specs: Sequence[values.Json], binary: BinaryData) -> Value:
    spec = specs[index]
    try:
        name = item.get("name") if isinstance(item, dict) else None
        if name is not None and name != spec["name"]:
            if any(name == other["name"] for other in specs):
                raise InvalidArgumentError(f'it is named {excerpt(name)}; reorder them, or key "inputs" by name')
            if len(specs) > 1 and spec["name"] != f"input_{index}":  # that name means that the file gave it none
                raise InvalidArgumentError(f"it is named {excerpt(name)}; the inputs are {[s['name'] for s in specs]}")
        return item if isinstance(item, np.ndarray) else values.decode(item, spec, binary)
    except InvalidArgumentError as error:
        raise input_error(index, spec["name"], error) from error


def read_npy(data: bytes) -> Array:
    stream = io.BytesIO(data)
    try:
        array: Array = np.lib.format.read_array(stream, allow_pickle=False)
    except Exception as error:  # numpy raises whatever its parsing of the header happens to
        refuse_if_recognised(data)
        raise InvalidArgumentError(f"not a valid .npy file: {str(error)[:200]}") from error
    if stream.tell() != len(data):
        raise InvalidArgumentError(f"{len(data) - stream.tell()} bytes follow the .npy file's array")
    if array.dtype == np.dtype("V2"):  # all that the format can say of bfloat16
        return array.view(DTYPES["bfloat16"])
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return tensors.with_valid_bools(array)


def _require_names(given: Mapping[str, object], names: list[str], required: list[str]) -> None:
    if unknown := [name for name in given if name not in names]:
        raise InvalidArgumentError(f"there is no input {excerpt(unknown[0])}; the inputs are {names}")
    if absent := [name for name in required if name not in given]:
        raise InvalidArgumentError(f"input {names.index(absent[0])} ({absent[0]}) is missing; the inputs are {names}")


def _require_count(count: object, actual: int, meta: MethodMeta) -> None:
    if count is not None and (isinstance(count, bool) or count != actual):
        raise InvalidArgumentError(f"num_outputs is {excerpt(count)}, but {meta.name()} gives {actual}")


def _output_indices(wanted: object, meta: MethodMeta) -> list[int]:
    names = [spec["name"] for spec in meta["outputs"] or ()]
    if not isinstance(wanted, list) or any(name not in names for name in wanted):
        raise InvalidArgumentError(f'"outputs" must be a list of names from {names}, but is {excerpt(wanted)}')
    if len(set(wanted)) < len(wanted):
        raise InvalidArgumentError(f'"outputs" names an output twice: {excerpt(wanted)}')
    return [names.index(name) for name in wanted]


def _required_inputs(meta: MethodMeta) -> list[str]:
    """The inputs that the export did not fix, which a file of tensors must therefore have."""
    return [spec["name"] for spec in meta["inputs"] if not spec.keys() & {"value", "default"} and spec["tag"] != "None"]


def inputs_by_name(arrays: Mapping[str, Array | str], meta: MethodMeta) -> list[Value]:
    """Puts named arrays in the method's order. An input that is left out gets its fixed or default value."""
    _require_names(arrays, [spec["name"] for spec in meta["inputs"]], _required_inputs(meta))
    inputs = []
    for spec in meta["inputs"]:
        if spec["name"] in arrays:
            inputs.append(value_of(arrays[spec["name"]], spec))
        else:
            inputs.append(spec.get("value", spec.get("default")))
    return inputs


def value_of(array: Array | str, spec: Mapping[str, Any]) -> Value:
    """In a file of tensors, a number is a 0-d tensor."""
    if isinstance(array, str):
        return array
    is_scalar = spec["tag"] != "Tensor" and array.ndim == 0 and array.dtype.kind in "biuf"
    return array.item() if is_scalar else array


def _npy_input(body: bytes, meta: MethodMeta) -> dict[str, Array]:
    names = _required_inputs(meta)
    if len(names) != 1:
        raise InvalidArgumentError(
            f"a .npy file is one input, but {meta.name()} takes {names}; send safetensors instead"
        )
    return {names[0]: read_npy(body)}


def read_safetensors(body: bytes) -> dict[str, Array]:
    try:
        entries = safetensors.deserialize(body)
    except safetensors.SafetensorError as error:
        refuse_if_recognised(body)
        raise InvalidArgumentError(f"not a valid safetensors file: {str(error)[:200]}") from error
    arrays = {}
    for name, entry in entries:
        if entry["dtype"] not in SAFETENSORS_DTYPES or len(entry["shape"]) > tensors.MAX_RANK:
            raise InvalidArgumentError(
                f"{excerpt(name)} is {entry['dtype']}{excerpt(entry['shape'])}, which no input can be"
            )
        arrays[name] = tensors.from_bytes(memoryview(entry["data"]), SAFETENSORS_DTYPES[entry["dtype"]], entry["shape"])
    return arrays
