"""The Open Inference Protocol's `infer`, with Triton's binary extension."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from torchless import InvalidArgumentError, MethodMeta, NotFoundError, Value
from torchless_service._wire import values
from torchless_service._wire.requests import about, by_name, require_callable, split_body
from torchless_service._wire.responses import Body, dump_json, framed
from torchless_service._wire.small_calls import plain_inputs
from torchless_service._wire.tensors import DTYPES, Array, Tail, shown
from torchless_service._wire.values import Json

DATATYPES = dict(zip(DTYPES, "BOOL UINT8 INT8 INT16 INT32 INT64 FP16 BF16 FP32 FP64".split(), strict=True))

_DTYPES = {datatype: name for name, datatype in DATATYPES.items()}
_TENSOR = {"tag": "Tensor", "dtype": None}
_REFUSED = {
    "sequence_id": "state belongs to a handle; POST /v1/modules/{handle}/clone for each sequence, and call the clone",
    "classification": "ask for the scores themselves",
    "shared_memory_region": "send the bytes in the body",
}


def method_for(version: str | None, methods: Collection[str]) -> str:
    """A model's versions are its methods. No version, or 1, is `forward` or else the only method."""
    if version is not None and (version in methods or version != "1"):
        return version
    if "forward" not in methods and len(methods) != 1:
        raise NotFoundError(f"there is no forward; name one of {list(methods)} as the model's version")
    return "forward" if "forward" in methods else next(iter(methods))


def decode_infer(
    body: bytes, meta: MethodMeta, header_length: str | None, model: str, version: str | None
) -> tuple[list[Value], Callable[[list[Value]], Body]]:
    """The inputs, and what will encode the outputs."""
    head: Json = {"model_name": model, "model_version": version or "1"}
    if header_length is None and (inputs := plain_inputs(body, meta, is_oip=True)):
        return inputs, lambda outputs: _answer(head, outputs, meta, None, False)
    require_callable(meta)
    request, tail = split_body(body, header_length)
    specs = {spec["name"]: (index, spec) for index, spec in enumerate(meta["inputs"])}
    given: dict[str, Any] = {}
    for name, item in _named(request.get("inputs"), "inputs").items():
        if name not in specs:
            raise InvalidArgumentError(f"there is no input {shown(name)}; the inputs are {list(specs)}")
        try:
            given[name] = _input(item, specs[name][1], tail)
        except InvalidArgumentError as error:
            raise about(specs[name][0], name, error) from error
    tail.require_end()
    is_binary = _parameters(request).get("binary_data_output") is True
    wanted = _wanted(request.get("outputs"), meta, is_binary)
    if (id_ := request.get("id")) is not None:
        if not isinstance(id_, str) or not id_.isprintable():
            raise InvalidArgumentError(f'"id" must be printable text, but is {shown(id_)}')
        head["id"] = id_
    return by_name(given, meta), lambda outputs: _answer(head, outputs, meta, wanted, is_binary)


def _named(items: object, key: str) -> dict[str, Json]:
    if not isinstance(items, list) or not all(type(i) is dict and type(i.get("name")) is str for i in items):
        raise InvalidArgumentError(f'"{key}" must be a list of objects, each with a "name"')
    named = {item["name"]: item for item in items}
    if len(named) < len(items):
        raise InvalidArgumentError(f'"{key}" has a name twice')
    return named


def _parameters(holder: Json) -> Json:
    if not (parameters := holder.get("parameters")):
        return {}
    if not isinstance(parameters, dict):
        raise InvalidArgumentError(f'"parameters" must be an object, but is {shown(parameters)}')
    for key, advice in _REFUSED.items():
        if parameters.get(key):
            raise InvalidArgumentError(f"the parameter {key} is not supported; {advice}", "NotSupported")
    return parameters


def _input(item: Json, spec: Mapping[str, Any], tail: Tail) -> Array | str:
    datatype, size = item.get("datatype"), _parameters(item).get("binary_data_size")
    if datatype == "BYTES":
        return _text(item.get("data"), size, tail)
    if not isinstance(datatype, str) or datatype.upper() not in _DTYPES:
        raise InvalidArgumentError(f"the datatype is {shown(datatype)}; the datatypes are {', '.join(_DTYPES)}, BYTES")
    if (size is None) == (item.get("data") is None):
        raise InvalidArgumentError('it needs either "data" or, if it is sent as bytes, the parameter binary_data_size')
    tagged = {"dtype": _DTYPES[datatype.upper()], "shape": item.get("shape")}
    tensor = values.decode_tensor(
        tagged | ({"data": item["data"]} if size is None else {"nbytes": size}), _TENSOR, tail
    )
    return tensor.reshape(()) if spec["tag"] != "Tensor" and tensor.shape == (1,) else tensor


def _text(data: object, size: object, tail: Tail) -> str:
    """As bytes, a string is its length in four bytes and then its UTF-8."""
    if type(size) is int and size >= 4 and int.from_bytes(tail.take(4), "little") == size - 4:
        try:
            return str(tail.take(size - 4), "utf-8")
        except UnicodeDecodeError as error:
            raise InvalidArgumentError(f"it is not UTF-8: {error.reason}") from error
    if size is None and isinstance(text := data[0] if isinstance(data, list) and len(data) == 1 else data, str):
        return text
    raise InvalidArgumentError("BYTES must hold exactly one string")


def _wanted(asked: object, meta: MethodMeta, is_binary: bool) -> dict[str, bool] | None:
    """Whether each output that is asked for goes as bytes, or None for them all."""
    if asked is None or asked == []:
        return None
    wanted = {
        n: _parameters(item).get("binary_data", is_binary) is True for n, item in _named(asked, "outputs").items()
    }
    if meta["outputs"] is not None:
        _require_outputs(wanted, [spec["name"] for spec in meta["outputs"] if spec["tag"] != "None"])
    return wanted


def _require_outputs(wanted: Collection[str], names: Collection[str]) -> None:
    if unknown := [name for name in wanted if name not in names]:
        raise InvalidArgumentError(f"there is no output {shown(unknown[0])}; the outputs are {list(names)}")


def _answer(head: Json, outputs: list[Value], meta: MethodMeta, wanted: dict[str, bool] | None, binary: bool) -> Body:
    specs = meta["outputs"] or [{"name": f"output_{index}"} for index in range(len(outputs))]
    named = {spec["name"]: value for spec, value in zip(specs, outputs, strict=True) if value is not None}
    _require_outputs(wanted or (), named)
    chunks: list[Array] = []
    forms = wanted or dict.fromkeys(named, binary)
    items = [_output(name, named[name], chunks if as_bytes else None) for name, as_bytes in forms.items()]
    text = dump_json(head | {"outputs": items})
    return framed(text, chunks) if chunks else Body(text)


def _output(name: str, value: Value, chunks: list[Array] | None) -> Json:
    if isinstance(value, str):
        item: Json = {"name": name, "datatype": "BYTES", "shape": [], "data": [value]}
        if chunks is not None:
            chunks.append(np.frombuffer(len(raw := value.encode()).to_bytes(4, "little") + raw, np.uint8))
    else:
        tagged = values.encode(np.asarray(value), chunks)
        item = {
            "name": name,
            "datatype": DATATYPES[tagged["dtype"]],
            "shape": tagged["shape"],
            "data": tagged.get("data"),
        }
    if chunks is not None:
        del item["data"]
        item["parameters"] = {"binary_data_size": chunks[-1].nbytes}
    return item
