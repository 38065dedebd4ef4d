"""Reads what `torch.save` wrote, as data: the only globals that a pickle may name are the ones in the tables here."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torchless import _dtypes
from torchless._dtypes import Array, DType
from torchless._errors import InvalidProgramError, UnsupportedError
from torchless._formats.archive import Archive
from torchless._formats.source import strided
from torchless._formats.unpickling import Unpickler

STORAGES = {
    "BoolStorage": _dtypes.BOOL,
    "ByteStorage": _dtypes.UINT8,
    "CharStorage": _dtypes.INT8,
    "ShortStorage": _dtypes.INT16,
    "IntStorage": _dtypes.INT32,
    "LongStorage": _dtypes.INT64,
    "HalfStorage": _dtypes.FLOAT16,
    "BFloat16Storage": _dtypes.BFLOAT16,
    "FloatStorage": _dtypes.FLOAT32,
    "DoubleStorage": _dtypes.FLOAT64,
}


def _tensor(storage: tuple[DType, memoryview], offset: int, sizes: list[int], strides: list[int], *rest: Any) -> Array:
    if len(rest) > 2 and any(rest[2].values()):
        raise UnsupportedError("a saved tensor has its negation or conjugation pending; call resolve_neg() on it")
    return strided(storage[1], storage[0], sizes, strides, offset, "a saved tensor")


_CALLABLES: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
    # A plain tensor with Python attributes. A subclass would have to name its class, which is refused.
    ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, _type, arguments, _state: rebuild(*arguments),
    ("torch", "Tensor"): lambda: None,
}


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
        if (module, name) not in _CALLABLES:
            raise UnsupportedError(f"a pickle names {module}.{name}, and only plain tensors are read from pickles")
        return lambda *arguments: _CALLABLES[module, name](*arguments)  # a fresh object, which BUILD may scribble on

    def persistent_load(self, identity: Any) -> tuple[DType, memoryview]:
        _, dtype, key, *_ = identity
        return _dtypes.DTYPES[dtype], self._archive.read(f"data/{key}")
