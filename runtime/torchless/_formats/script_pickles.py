"""The pickles of a TorchScript or mobile archive, as data: a class is only a name, and no other global is looked up."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchless._core.dtypes import Array
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.archive import Archive
from torchless._formats.bytecode import Object, QuantizedWeight, Weight
from torchless._formats.source import malformed_as, require, typed
from torchless._formats.torch_save import QUANTIZED_STORAGES, STORAGES, Storage, rebuild_tensor, storage_named
from torchless._formats.unpickling import Unpickler, fresh

_SCHEMES = ("per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams")
# The globals of `torch` that are read as text: a storage class as its dtype's name, and a scheme as its own.
_NAMES = {name: dtype.name for name, dtype in (STORAGES | QUANTIZED_STORAGES).items()}
_NAMES |= {scheme: scheme for scheme in _SCHEMES}
_CONTAINERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): dict,
    ("builtins", "complex"): complex,
    ("torch", "device"): str,
    ("torch.jit._pickle", "restore_type_tag"): lambda value, _type: value,
    **{("torch.jit._pickle", f"build_{kind}list"): list for kind in ("int", "double", "bool", "tensor")},
}


def load(archive: Archive, name: str, weights: list[Array]) -> Any:
    """The value in `name.pkl`. Its tensors are appended to `weights`."""
    return _Unpickler(archive, name, weights).load()


def module_in(archive: Archive, weights: list[Array]) -> Object:
    module = load(archive, "data", weights)
    if not isinstance(module, Object):
        raise InvalidProgramError("the file's data.pkl holds no module")
    return module


def operator_version(archive: Archive) -> int:
    text = bytes(archive.read(".data/version" if ".data/version" in archive.entries else "version"))
    with malformed_as("the file's operator version", ValueError):
        return int(text)


def traced_inputs(archive: Archive) -> dict[str, Sequence[Array]]:
    """The tensors that each method was traced with, which `torch.jit.trace` has stored since PyTorch 2.0.

    Only their dtypes and shapes are in the file, so here they are zeros that take no memory.
    """
    if "traced_inputs.pkl" not in archive.entries:
        return {}
    found = _ShapeUnpickler(archive, "traced_inputs", []).load()
    examples: dict[str, Sequence[Array]] = {}
    for name, given in found.items() if isinstance(found, dict) else ():
        if isinstance(given, list | tuple) and all(isinstance(value, Weight) for value in given):
            examples[name] = [value.data for value in given]
    return examples


def objects_in(value: Any) -> Iterator[Object]:
    """Every object that a pickled value holds, at any depth."""
    if isinstance(value, Object):
        yield value
        yield from objects_in(value.state)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)


class _Pickled(Object):
    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(Unpickler):
    def __init__(self, archive: Archive, name: str, weights: list[Array]) -> None:
        super().__init__(archive.document(f"{name}.pkl"))
        self._archive = archive
        self._folder = name
        self._weights = weights
        self._callables: dict[tuple[str, str], Callable[..., Any]] = {
            **_CONTAINERS,
            ("torch._utils", "_rebuild_tensor_v2"): self._tensor,
            ("torch._utils", "_rebuild_qtensor"): self._quantized,
        }

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__":
            # An enum's class is called with the member's value, which stands for the member.
            return type(name, (), {"__new__": lambda _, *value: value[0] if value else _Pickled(f"{module}.{name}")})
        if module == "torch" and name in _NAMES:
            return _NAMES[name]
        if (module, name) not in self._callables:
            raise UnsupportedError(f"a pickle names {module}.{name}, which is not among the data that is read from one")
        return fresh(self._callables[module, name])

    def persistent_load(self, identity: Any) -> Storage:
        dtype, key = storage_named(identity)
        name = f"{self._folder}/{key}"
        is_shared = self._folder == "bytecode" and name not in self._archive.entries  # from bytecode 5 on
        return Storage(dtype, self._archive.read(f"constants/{key}" if is_shared else name))

    def _tensor(self, storage: Any, offset: Any, sizes: Any, strides: Any, *rest: Any) -> Weight:
        self._weights.append(rebuild_tensor(storage, offset, sizes, strides, *rest))
        return Weight(len(self._weights) - 1, self._weights[-1])

    def _quantized(self, storage: Any, offset: Any, sizes: Any, strides: Any, scheme: Any, *_: Any) -> QuantizedWeight:
        require(isinstance(scheme, tuple) and len(scheme) in (3, 4), "a quantised tensor has no scale and zero point")
        return QuantizedWeight(self._tensor(storage, offset, sizes, strides), *scheme[1:])


class _ShapeUnpickler(_Unpickler):
    def persistent_load(self, identity: Any) -> Storage:
        dtype, _ = storage_named(identity)
        return Storage(dtype, memoryview(bytes(dtype.itemsize)))

    def _tensor(self, storage: Any, offset: Any, sizes: Any, strides: Any, *rest: Any) -> Weight:
        return super()._tensor(storage, 0, sizes, [0] * len(typed(sizes, list[int], "a traced input")))
