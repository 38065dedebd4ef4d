"""The small types of the export schema."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from torchless._core.dtypes import DType, from_scalar_type
from torchless._core.errors import UnsupportedError
from torchless._formats.source import require, require_addressable
from torchless._graph.ir import Layout, TensorType

Json: TypeAlias = Mapping[str, Any]

STRIDED = 7


def member(union: Json) -> tuple[str, Any]:
    """The name and value of the one member of a union that is set."""
    members = [(kind, value) for kind, value in union.items() if value is not None]
    require(len(members) == 1, "a union in its graph does not have exactly one value")
    return members[0]


def dtype_of(code: int) -> DType:
    """The dtype for the schema's ScalarType, which unlike c10's counts from 1 and has no gap before bfloat16."""
    return from_scalar_type(15 if code == 13 else code - 1)


def hint_of(size: Json) -> int | None:
    """A size's value when it was traced. One that depends on data has none."""
    if size.get("as_int") is not None:
        return int(size["as_int"])
    hint: int | None = (_symbolic(size).get("hint") or {}).get("as_int")
    return hint


def text_of(size: Json) -> int | str:
    """A size as a number, or as the text of its expression if it varies."""
    if size.get("as_int") is not None:
        return int(size["as_int"])
    return str(_symbolic(size)["expr_str"])


def _symbolic(size: Json) -> Json:
    require(size.get("as_expr"), "a size is neither a number nor an expression")
    expression: Json = size["as_expr"]
    return expression


def tensor_type(meta: Json) -> TensorType:
    if meta["layout"] != STRIDED:
        raise UnsupportedError("sparse and other non-strided tensors are not supported")
    hints: list[Any] = [hint_of(size) for size in (*meta["sizes"], *meta["strides"], meta["storage_offset"])]
    rank = len(meta["sizes"])
    require(len(meta["strides"]) == rank, "a tensor does not have a stride for each dimension")
    layout = None if None in hints else Layout(tuple(hints[:rank]), tuple(hints[rank:-1]), hints[-1])
    shape = tuple(text_of(size) for size in meta["sizes"])
    dtype = dtype_of(meta["dtype"])
    require_addressable([size for size in shape if isinstance(size, int)], dtype, "a tensor")
    return TensorType(dtype, shape, layout, device=_device_of(meta["device"]))


def _device_of(device: Json) -> str:
    if device["type"] == "cpu":
        return "cpu"
    return f"{device['type']}:{device.get('index') or 0}"
