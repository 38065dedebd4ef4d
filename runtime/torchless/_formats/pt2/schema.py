"""The small types of the export schema."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from torchless._dtypes import DType, from_scalar_type
from torchless._errors import UnsupportedError
from torchless._graph.ir import Layout, TensorType

Json: TypeAlias = Mapping[str, Any]

STRIDED = 7


def member(union: Json) -> tuple[str, Any]:
    """The name and value of the one member of a union that is set."""
    ((kind, value),) = ((kind, value) for kind, value in union.items() if value is not None)
    return kind, value


def dtype_of(code: int) -> DType:
    """The schema counts from 1, and has no gap before bfloat16."""
    return from_scalar_type(15 if code == 13 else code - 1)


def hint_of(size: Json) -> int | None:
    """A size's value when it was traced. One that depends on data has none."""
    kind, value = member(size)
    return int(value) if kind == "as_int" else member(value["hint"])[1] if value.get("hint") else None


def text_of(size: Json) -> int | str:
    kind, value = member(size)
    return int(value) if kind == "as_int" else str(value["expr_str"])


def tensor_type(meta: Json) -> TensorType:
    if meta["layout"] != STRIDED:
        raise UnsupportedError("sparse and other non-strided tensors are not supported")
    hints: list[Any] = [hint_of(size) for size in (*meta["sizes"], *meta["strides"], meta["storage_offset"])]
    rank = len(meta["sizes"])
    layout = None if None in hints else Layout(tuple(hints[:rank]), tuple(hints[rank:-1]), hints[-1])
    shape = tuple(text_of(size) for size in meta["sizes"])
    return TensorType(dtype_of(meta["dtype"]), shape, layout, device=_device_of(meta["device"]))


def _device_of(device: Json) -> str:
    if device["type"] == "cpu":
        return "cpu"
    return f"{device['type']}:{device.get('index') or 0}"
