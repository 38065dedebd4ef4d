"""Keeps weights out of the protobuf. Most already lie in the entry's copy of the user's files, and stay there."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from torchless._core.dtypes import Array
from torchless._core.manifest import Stored, StoredBundle
from torchless._core.signature import Bundle
from torchless._trace.tensor import SMALL

_ALIGNMENT = 64


class WeightStore:
    """Says where each weight is stored.

    One that lies in none of `files`, because it was transposed or repacked, is appended to the file `derived`.
    """

    def __init__(self, derived: Path, files: Mapping[str, memoryview]) -> None:
        self._path = derived
        self._files = {name: _extent(np.frombuffer(data, np.uint8)) for name, data in files.items() if len(data)}
        self._written: dict[object, tuple[Array, int]] = {}

    def store(self, array: Array) -> Stored:
        start, stop = _extent(array)
        for name, (first, last) in self._files.items():
            if first <= start and stop <= last and array.flags.c_contiguous and array.flags.aligned:
                return Stored(array.dtype.name, array.shape, name, start - first)
        key = (start, array.dtype, array.shape, array.strides)
        if key not in self._written:
            with self._path.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._written[key] = array, file.tell()  # holding the array keeps its address from being reused
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return Stored(array.dtype.name, array.shape, self._path.name, self._written[key][1])

    def start_value(self, array: Array) -> Stored:
        """Like `store`, but a tensor of zeros, such as an empty cache, takes no room."""
        # An array that repeats a single element, with strides of 0, is judged by that element.
        elements = array if any(array.strides) else array[(slice(1),) * array.ndim]
        is_zero = not np.ascontiguousarray(elements).reshape(-1).view(np.uint8).any()
        return Stored(array.dtype.name, array.shape) if is_zero else self.store(array)

    def bundle(self, bundle: Bundle) -> StoredBundle:
        def stored(values: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(self.store(value) if isinstance(value, np.ndarray) else value for value in values)

        return StoredBundle(stored(bundle.inputs), None if bundle.expected is None else stored(bundle.expected))

    def external(self, name: str | None, array: Array) -> ir.TensorProtocol:
        """The array as an ONNX tensor that refers to the entry's files, unless it is small."""
        dtype = ir.DataType.from_numpy(array.dtype)
        if array.size <= SMALL:
            return ir.Tensor(array, dtype, name=name)
        stored = self.store(array)
        shape = ir.Shape(array.shape)
        return ir.ExternalTensor(str(stored.file), stored.offset, array.nbytes, dtype, shape=shape, name=name or "")


def _extent(array: Array) -> tuple[int, int]:
    return np.lib.array_utils.byte_bounds(array)
