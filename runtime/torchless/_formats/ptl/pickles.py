"""The zip form. Its pickles are read as data: a class in them is only a name, and no other global is looked up."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from torchless._core.dtypes import Array
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.archive import Archive
from torchless._formats.ptl.bytecode import (
    Bytecode,
    Function,
    Instruction,
    Object,
    Operator,
    Parameter,
    QuantizedWeight,
    Weight,
    require_version,
)
from torchless._formats.source import Int64, malformed_as, require, typed
from torchless._formats.torch_save import QUANTIZED_STORAGES, STORAGES, Storage, rebuild_tensor, storage_named
from torchless._formats.unpickling import Unpickler, fresh

_SCHEMES = ("per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams")
# The globals of `torch` that are read as text: a storage class as its dtype's name, and a scheme as its own.
_NAMES = {name: dtype.name for name, dtype in (STORAGES | QUANTIZED_STORAGES).items()}
_NAMES |= {scheme: scheme for scheme in _SCHEMES}
_CONTAINERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): dict,
    ("torch", "device"): str,
    ("torch.jit._pickle", "restore_type_tag"): lambda value, _type: value,
    **{("torch.jit._pickle", f"build_{kind}list"): list for kind in ("int", "double", "bool", "tensor")},
}

_NotEmpty = Annotated[list[Any], msgspec.Meta(min_length=1)]
_Table = list[tuple[str, Any]]
"""The bytecode has pairs of a name and a value where it might have had a dict."""


class _Function(msgspec.Struct, array_like=True):
    name: str
    code: _Table
    schema: _Table = []


class _Operator(msgspec.Struct, array_like=True):
    name: str
    overload: str
    given: Int64 = -1


class _Code(msgspec.Struct):
    instructions: list[tuple[str, Int64, Int64]]
    operators: list[_Operator]
    constants: list[Any]
    types: list[str]


class _Schema(msgspec.Struct):
    arguments: list[_Table]
    returns: tuple[_Table]


class _Parameter(msgspec.Struct):
    name: str
    type: str
    default_value: Any = None


def read(archive: Archive) -> Bytecode:
    if not archive.enter("bytecode.pkl"):
        raise UnsupportedError(
            "this is full TorchScript, which has no mobile bytecode; convert it with "
            'torch.jit.load("model.pt")._save_for_lite_interpreter("model.ptl")'
        )
    weights: list[Array] = []
    version, *functions = typed(_Unpickler(archive, "bytecode", weights).load(), _NotEmpty, "the bytecode")
    require_version(version if isinstance(version, int) else 3)  # bytecode 3 does not start with its version
    module = _Unpickler(archive, "data", weights).load()
    if not isinstance(module, Object):
        raise InvalidProgramError("the file's data.pkl holds no module")
    version_text = bytes(archive.read(".data/version" if ".data/version" in archive.entries else "version"))
    with malformed_as("the file's operator version", ValueError):
        operator_version = int(version_text)
    by_name = {function.name: function for function in map(_function, functions)}
    return Bytecode(by_name, module, weights, operator_version)


def _function(parts: Any) -> Function:
    pickled = typed(parts, _Function, "a function")
    if not pickled.schema:
        raise UnsupportedError(f"{pickled.name} has no schema; save the model again with PyTorch 1.8 or later")
    code = typed(dict(pickled.code), _Code, pickled.name, strict=False)
    schema = typed(dict(pickled.schema), _Schema, pickled.name)
    *arguments, returned = (
        typed(dict(item), _Parameter, pickled.name) for item in (*schema.arguments, *schema.returns)
    )
    return Function(
        pickled.name,
        [Instruction(*instruction) for instruction in code.instructions],
        [Operator(op.name, op.overload, None if op.given < 0 else op.given) for op in code.operators],
        code.constants,
        code.types,
        [Parameter(argument.name, argument.type, argument.default_value) for argument in arguments],
        returned.type,
    )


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
