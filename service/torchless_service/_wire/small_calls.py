"""A shortcut for the commonest small call: flat tensors, fully described and in order. All its checks run in C.

It gives None for anything else, and for anything wrong, which the general decoders then explain.
"""

import struct
from typing import Annotated, Any, Generic, Literal, TypeAlias, TypeVar

import msgspec
import numpy as np

from torchless import MethodMeta, Value
from torchless_service._wire.tensors import MAX_RANK

_Shape: TypeAlias = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=MAX_RANK)]
_Tensor = TypeVar("_Tensor")

_SMALL = 2**12
_CODES = {"float32": "f", "FP32": "f", "int64": "q", "INT64": "q", "int32": "i", "INT32": "i"}
_DTYPES: dict[str, np.dtype[Any]] = {"f": np.dtype("float32"), "q": np.dtype("int64"), "i": np.dtype("int32")}


class _Tagged(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    tag: Literal["Tensor"]
    dtype: Literal["float32", "int64", "int32"]
    shape: _Shape
    data: list[int | float]


class _Named(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    name: str
    dtype: Literal["FP32", "INT64", "INT32"] = msgspec.field(name="datatype")
    shape: _Shape
    data: list[int | float]


class _Call(msgspec.Struct, Generic[_Tensor], forbid_unknown_fields=True, gc=False):
    inputs: list[_Tensor]


_NATIVE, _OIP = msgspec.json.Decoder(_Call[_Tagged]), msgspec.json.Decoder(_Call[_Named])


def plain_inputs(body: bytes, meta: MethodMeta, is_oip: bool) -> list[Value] | None:
    specs = meta["inputs"]
    # One colon for each key that is required, so none is repeated.
    if len(body) > _SMALL or not specs or body.count(b":") != 1 + 4 * len(specs):
        return None
    inputs: list[Value] = []
    try:
        tensors: list[Any] = (_OIP if is_oip else _NATIVE).decode(body).inputs
        for tensor, spec in zip(tensors, specs, strict=True):
            if spec["tag"] != "Tensor" or (is_oip and tensor.name != spec["name"]):
                return None
            code = _CODES[tensor.dtype]
            packed = struct.pack(f"<{len(tensor.data)}{code}", *tensor.data)  # it refuses what does not fit
            inputs.append(np.frombuffer(packed, _DTYPES[code]).reshape(tensor.shape))
    except (msgspec.DecodeError, struct.error, OverflowError, ValueError):
        return None
    return inputs
