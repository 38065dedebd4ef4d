"""A delegate's blob: its values, their constant data and quantisation, and its nodes."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from torchless._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, Array, DType
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.flatbuffer import Table
from torchless._formats.source import entry, require, require_addressable, span

_EXTERNAL_INPUT = 1
_EXTERNAL_OUTPUT = 2
_QCINT4 = 8
_QDINT8 = 9
_QBINT4 = 10
_QPINT8 = 11
_DTYPES = {1: FLOAT32, 2: FLOAT16, 3: INT8, 4: UINT8, 5: INT32, 6: INT8, 7: INT32, 12: INT32, 13: FLOAT32, 14: BFLOAT16}
_DTYPES |= {_QCINT4: UINT8, _QBINT4: UINT8, _QDINT8: FLOAT32, _QPINT8: FLOAT32}


@dataclass(frozen=True)
class PerTensor:
    scale: float
    zero_point: int


@dataclass(frozen=True)
class PerChannel:
    scales: Array
    axis: int


@dataclass(frozen=True)
class FourBit:
    """The data is `[out, in / 2]` bytes, the even element in the low nibble, each 8 too high."""

    scales: Array
    """Their shape is `[out, groups]`."""


@dataclass(frozen=True)
class PerToken:
    """Quantised at run time, each row of the last `dims` dimensions on its own."""

    dims: int


@dataclass(frozen=True)
class Tensor:
    dtype: DType
    dims: list[int]
    """The upper bound of each size."""
    quantization: PerTensor | PerChannel | FourBit | PerToken | None
    data: Array | None
    position: int
    """The tensor's position among the delegate call's arguments, if it is one of them."""
    flags: int


class _Tensors(dict[int, Tensor]):
    def __missing__(self, id_: int) -> Tensor:
        raise InvalidProgramError(f"the file is damaged: it refers to XNNPACK value {id_}, which it does not have")


class Graph:
    """A parsed delegate. `named_data` gives a constant that is stored outside the blob, or None if it is absent."""

    def __init__(self, blob: memoryview, named_data: Callable[[str], memoryview | None]) -> None:
        self._named_data = named_data
        self._constants: memoryview | None = None
        if bytes(blob[4:8]) == b"XH00":
            header = span(blob, 10, 20, "an XNNPACK header")
            start, size, constants_start, constants_size = struct.unpack("<IIIQ", header)
            self._constants = span(blob, constants_start, constants_size, "an XNNPACK delegate's constants")
            blob = span(blob, start, size, "an XNNPACK graph")
        if bytes(blob[4:8]) not in (b"XN00", b"XN01"):
            raise UnsupportedError(f"its identifier is {bytes(blob[4:8])!r}, and only XN00 and XN01 are known")
        root = Table.root(blob)
        self._buffers = root.tables(6 if self._constants is None else 8)
        self.nodes = root.tables(1)
        self.tensors = _Tensors(self._tensor(*value.union(0)) for value in root.tables(2))
        self.input_positions = {t.position: id_ for id_, t in self.tensors.items() if t.flags & _EXTERNAL_INPUT}
        self.output_positions = {t.position: id_ for id_, t in self.tensors.items() if t.flags & _EXTERNAL_OUTPUT}

    def _tensor(self, kind: int, outer: Table) -> tuple[int, Tensor]:
        table = outer if kind == 1 else outer.table(0)
        if table is None:
            raise InvalidProgramError("a quantised XNNPACK value has no tensor")
        datatype = table.number(0, "h")
        dims = table.numbers(2)
        if datatype not in _DTYPES:
            raise UnsupportedError(f"it has a value of XNNPACK datatype {datatype}")
        require_addressable(dims, FLOAT32, "an XNNPACK value")
        if datatype in (_QCINT4, _QBINT4):
            require(len(dims) == 2, f"4-bit weights have the sizes {dims}")
        quantization = None if kind == 1 else self._quantization(*outer.union(1), datatype, dims)
        if table.number(7, "h"):  # the earliest files ask for dynamic quantisation on the float value itself
            quantization = PerToken(1)
        stored = [dims[0], (dims[1] + 1) // 2] if isinstance(quantization, FourBit) else dims
        data = self._constant(table.number(3), _DTYPES[datatype], stored) if table.number(3) else None
        return table.number(6), Tensor(_DTYPES[datatype], dims, quantization, data, table.number(4), table.number(5))

    def _quantization(
        self, kind: int, table: Table, datatype: int, dims: list[int]
    ) -> PerTensor | PerChannel | FourBit | PerToken:
        match kind:
            case 1:
                axis = table.number(1, "i")
                index = table.number(2)
                count = entry(dims, axis, "a quantised dimension")
                scales = self._constant(index, FLOAT32, [count]) if index else np.frombuffer(table.raw(0, 4), FLOAT32)
                if datatype == _QCINT4 and axis != 0:
                    raise UnsupportedError("it has 4-bit weights that are stored transposed")
                return FourBit(scales.reshape(-1, 1)) if datatype == _QCINT4 else PerChannel(scales, axis)
            case 2:
                scale = table.number(0, "f")
                require(0 < scale < math.inf, f"an XNNPACK value has the scale {scale}")
                return PerTensor(scale, table.number(1, "i"))
            case 3:
                return PerToken(table.number(0, "i"))
            case 4 if datatype == _QBINT4:
                group_size = table.number(2, "i")
                require(group_size > 0, f"4-bit weights are in groups of {group_size}")
                return FourBit(self._group_scales(table, [dims[0], dims[1] // group_size]).astype(FLOAT32))
        raise UnsupportedError(f"it has quantisation of kind {kind} on XNNPACK datatype {datatype}")

    def _group_scales(self, table: Table, shape: list[int]) -> Array:
        if table.number(4):
            return self._constant(table.number(4), BFLOAT16, shape)
        if len(table.raw(3)):
            return _shaped(np.frombuffer(table.raw(3, 2), BFLOAT16), shape)
        # Before ExecuTorch 0.7 they were float32, which the runtime scaled up by half a step and cut to bfloat16.
        nudged = np.frombuffer(table.raw(0, 4), FLOAT32) * np.float32(1.00389105)
        cut: Array = (nudged.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
        return _shaped(cut, shape)

    def _constant(self, index: int, dtype: DType, shape: list[int]) -> Array:
        buffer = entry(self._buffers, index, "XNNPACK constant")
        if self._constants is None:
            data: memoryview | None = buffer.raw(0)
        elif buffer.raw(2):
            data = self._named_data(buffer.string(2))
        else:
            data = span(self._constants, buffer.number(0, "Q"), buffer.number(1, "Q"), f"XNNPACK constant {index}")
        if data is None:
            return np.broadcast_to(np.ones((), dtype), shape)
        data = span(data, 0, math.prod(shape) * dtype.itemsize, f"XNNPACK constant {index}")
        return np.frombuffer(data, dtype).reshape(shape)


def _shaped(scales: Array, shape: list[int]) -> Array:
    require(scales.size == math.prod(shape), f"4-bit weights have {scales.size} scales for {shape} groups")
    return scales.reshape(shape)
