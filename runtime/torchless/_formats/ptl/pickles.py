"""The zip form. Its pickles are read as data: a class in them is only a name, and no other global is looked up."""

from collections.abc import Callable
from typing import Any

from torchless._dtypes import DTYPES, Array, DType
from torchless._errors import InvalidProgramError, UnsupportedError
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
from torchless._formats.source import strided
from torchless._formats.torch_save import STORAGES
from torchless._formats.unpickling import Unpickler

_NAMES = {name: dtype.name for name, dtype in STORAGES.items()} | {
    "QUInt8Storage": "uint8",
    "QInt8Storage": "int8",
    "QInt32Storage": "int32",
    **{scheme: scheme for scheme in ("per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams")},
}
_CONTAINERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): dict,
    ("torch", "device"): str,
    ("torch.jit._pickle", "restore_type_tag"): lambda value, _type: value,
    **{("torch.jit._pickle", f"build_{kind}list"): list for kind in ("int", "double", "bool", "tensor")},
}


def read(archive: Archive) -> Bytecode:
    if not archive.enter("bytecode.pkl"):
        raise UnsupportedError(
            "this is full TorchScript, which has no mobile bytecode; convert it with "
            'torch.jit.load("model.pt")._save_for_lite_interpreter("model.ptl")'
        )
    weights: list[Array] = []
    version, *functions = _Unpickler(archive, "bytecode", weights).load()
    require_version(version if isinstance(version, int) else 3)  # which began with its first function
    module = _Unpickler(archive, "data", weights).load()
    if not isinstance(module, Object):
        raise InvalidProgramError("the file's data.pkl holds no module")
    operator_version = archive.read(".data/version" if ".data/version" in archive.entries else "version")
    return Bytecode(
        {function.name: function for function in (_function(*parts) for parts in functions)},
        module,
        weights,
        int(bytes(operator_version)),
    )


def _function(name: str, labelled_code: Any, labelled_schema: Any = ()) -> Function:
    if not labelled_schema:
        raise UnsupportedError(f"{name} has no schema; save the model again with PyTorch 1.8 or later")
    code, schema = dict(labelled_code), dict(labelled_schema)
    (returned,) = map(dict, schema["returns"])
    return Function(
        str(name),
        [Instruction(str(opcode), int(x), int(n)) for opcode, x, n in code["instructions"]],
        [_operator(*parts) for parts in code["operators"]],
        list(code["constants"]),
        list(map(str, code["types"])),
        [Parameter(str(p["name"]), str(p["type"]), p["default_value"]) for p in map(dict, schema["arguments"])],
        str(returned["type"]),
    )


def _operator(name: str, overload: str, given: int = -1) -> Operator:
    return Operator(str(name), str(overload), None if given < 0 else int(given))


class _Pickled(Object):
    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(Unpickler):
    def __init__(self, archive: Archive, name: str, weights: list[Array]) -> None:
        super().__init__(archive.document(f"{name}.pkl"))
        self._archive, self._folder, self._weights = archive, name, weights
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
        return lambda *arguments: self._callables[module, name](*arguments)  # fresh, as BUILD may scribble on it

    def persistent_load(self, identity: Any) -> tuple[DType, memoryview]:
        _, dtype, key, *_ = identity
        name = f"{self._folder}/{key}"
        is_shared = self._folder == "bytecode" and name not in self._archive.entries  # from bytecode 5 on
        return DTYPES[dtype], self._archive.read(f"constants/{key}" if is_shared else name)

    def _tensor(self, storage: Any, offset: int, sizes: list[int], strides: list[int], *rest: Any) -> Weight:
        if len(rest) > 2 and any(rest[2].values()):
            raise UnsupportedError("a saved tensor has its negation or conjugation pending; call resolve_neg() on it")
        self._weights.append(strided(storage[1], storage[0], sizes, strides, offset, "a saved tensor"))
        return Weight(len(self._weights) - 1, self._weights[-1])

    def _quantized(self, *arguments: Any) -> QuantizedWeight:
        _scheme, *parameters = arguments[4]
        return QuantizedWeight(self._tensor(*arguments[:4]), *parameters)
