"""Reads what `torch.save` wrote, as data: the only globals that a pickle may name are the ones in the tables here."""

import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from torchless._core import dtypes
from torchless._core.dtypes import Array, DType
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.archive import Archive
from torchless._formats.source import Int64, require, strided, typed
from torchless._formats.unpickling import Unpickler, fresh

STORAGES = {
    "BoolStorage": dtypes.BOOL,
    "ByteStorage": dtypes.UINT8,
    "CharStorage": dtypes.INT8,
    "ShortStorage": dtypes.INT16,
    "IntStorage": dtypes.INT32,
    "LongStorage": dtypes.INT64,
    "HalfStorage": dtypes.FLOAT16,
    "BFloat16Storage": dtypes.BFLOAT16,
    "FloatStorage": dtypes.FLOAT32,
    "DoubleStorage": dtypes.FLOAT64,
    "ComplexFloatStorage": dtypes.COMPLEX64,
    "ComplexDoubleStorage": dtypes.COMPLEX128,
}
QUANTIZED_STORAGES = {"QInt8Storage": dtypes.INT8, "QUInt8Storage": dtypes.UINT8, "QInt32Storage": dtypes.INT32}
"""These are read only from mobile files."""


class Storage(NamedTuple):
    """A tensor's bytes. It is a tuple so that a pickle cannot change it."""

    dtype: DType
    data: memoryview


class Wrapper(NamedTuple):
    """A tensor subclass that only holds other values, such as integers and their scales."""

    parts: dict[str, Any]


class _Setting:
    """Stands for an object of any of torchao's classes. What it says has been traced into the graph."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def storage_named(identity: Any) -> tuple[DType, str]:
    """The dtype and the key in a pickle's persistent id."""
    match identity:
        case (_, str(dtype), str(key) | int(key), *_) if dtype in dtypes.DTYPES:
            return dtypes.DTYPES[dtype], str(key)
    raise InvalidProgramError("the file is damaged: a pickle refers to something that is not a tensor's storage")


def rebuild_tensor(storage: Any, offset: Any, sizes: Any, strides: Any, *rest: Any) -> Array:
    require(isinstance(storage, Storage), "a saved tensor has no storage")
    offset, sizes, strides = typed((offset, sizes, strides), tuple[Int64, list[Int64], list[Int64]], "a saved tensor")
    if len(rest) > 2 and any(typed(rest[2], dict[str, Any], "a saved tensor").values()):
        raise UnsupportedError("a saved tensor has its negation or conjugation pending; call resolve_conj() on it")
    return strided(storage.data, storage.dtype, sizes, strides, offset, "a saved tensor")


def _rebuild_from_type(rebuild: Any, _type: Any, arguments: Any, state: Any) -> Any:
    """A plain tensor with Python attributes, or one of torchao's wrappers. The name of any other class is refused."""
    require(callable(rebuild) and isinstance(arguments, tuple), "a saved tensor does not say how to rebuild it")
    tensor = rebuild(*arguments)
    return Wrapper(typed(state, dict[str, Any], "a tensor subclass")) if isinstance(tensor, Wrapper) else tensor


_CALLABLES: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): rebuild_tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
    ("torch._tensor", "_rebuild_from_type_v2"): _rebuild_from_type,
    ("torch._utils", "_rebuild_wrapper_subclass"): lambda *_: Wrapper({}),
    ("torch.serialization", "_get_layout"): str,
    ("torch", "device"): lambda *_: None,
    ("torch", "Size"): tuple,
    ("torch", "Tensor"): lambda: None,
}
_DTYPE = re.compile(r"u?int\d+|b?float\d+\w*")


def load(archive: Archive) -> Any:
    """The saved object, with numpy views of the archive for its tensors."""
    if not archive.enter("data.pkl"):
        raise InvalidProgramError("an entry that should hold `torch.save` data has no data.pkl")
    return _Unpickler(archive).load()


class _Unpickler(Unpickler):
    def __init__(self, archive: Archive) -> None:
        super().__init__(archive.document("data.pkl"))
        self._archive = archive

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in STORAGES:
            return STORAGES[name].name
        if module == "torch" and _DTYPE.fullmatch(name):
            return None
        if module.partition(".")[0] == "torchao":
            return type("Setting", (_Setting,), {})  # a new class, since a pickle may set its attributes
        if (module, name) not in _CALLABLES:
            raise UnsupportedError(f"a pickle names {module}.{name}, and only plain tensors are read from pickles")
        return fresh(_CALLABLES[module, name])

    def persistent_load(self, identity: Any) -> Storage:
        dtype, key = storage_named(identity)
        return Storage(dtype, self._archive.read(f"data/{key}"))
