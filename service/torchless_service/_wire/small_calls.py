"""A shortcut for the commonest small call: flat tensors, fully described and in order. All its checks run in C.

It gives None for anything else, and for anything wrong, which the general decoders then explain.
"""

import struct
from typing import Annotated, Any, Generic, Literal, TypeAlias, TypeVar

import msgspec
import numpy as np

from torchless import MethodMeta, Value
from torchless_service._wire.dtypes import DTYPES, OIP_DTYPES
from torchless_service._wire.tensors import MAX_RANK

_Shape: TypeAlias = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=MAX_RANK)]
_Tensor = TypeVar("_Tensor")

_MAX_BYTES = 2**12
_KEYS_PER_TENSOR = 4


class _NativeTensor(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    tag: Literal["Tensor"]
    dtype: Literal["float32", "int64", "int32"]
    shape: _Shape
    data: list[int | float]


class _OipTensor(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    name: str
    datatype: Literal["FP32", "INT64", "INT32"]
    shape: _Shape
    data: list[int | float]


class _Request(msgspec.Struct, Generic[_Tensor], forbid_unknown_fields=True, gc=False):
    inputs: list[_Tensor]


_NATIVE_DECODER = msgspec.json.Decoder(_Request[_NativeTensor])
_OIP_DECODER = msgspec.json.Decoder(_Request[_OipTensor])
# numpy's own letter for int64 is "l", which `struct` takes to be four bytes.
_STRUCT_CODES = {DTYPES["float32"]: "f", DTYPES["int64"]: "q", DTYPES["int32"]: "i"}


def decode_small_call(body: bytes, meta: MethodMeta, is_oip: bool) -> list[Value] | None:
    specs = meta["inputs"]
    # There must be one colon for each key that is required, so that none is repeated.
    if len(body) > _MAX_BYTES or not specs or body.count(b":") != 1 + _KEYS_PER_TENSOR * len(specs):
        return None
    inputs: list[Value] = []
    try:
        tensors: list[Any] = (_OIP_DECODER if is_oip else _NATIVE_DECODER).decode(body).inputs
        for tensor, spec in zip(tensors, specs, strict=True):
            if spec["tag"] != "Tensor" or (is_oip and tensor.name != spec["name"]):
                return None
            dtype = OIP_DTYPES[tensor.datatype] if is_oip else DTYPES[tensor.dtype]
            packed = struct.pack(f"<{len(tensor.data)}{_STRUCT_CODES[dtype]}", *tensor.data)  # refuses what overflows
            inputs.append(np.frombuffer(packed, dtype).reshape(tensor.shape))
    except (msgspec.DecodeError, struct.error, OverflowError, ValueError):
        return None
    return inputs
