"""What a mobile or TorchScript file holds. Its values are Python's scalars and containers, and the classes here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchless._core.dtypes import Array
from torchless._core.errors import UnsupportedError
from torchless._formats.source import entry

OLDEST = 4
NEWEST = 9


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor in the file, and its place in `Bytecode.weights`."""

    index: int
    data: Array


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """Integer levels and their parameters. With an `axis`, each slice along it has a scale and a zero point."""

    levels: Any
    scale: Any
    zero_point: Any
    axis: int | None = None


@dataclass(eq=False)
class Object:
    """`state` is what the class's `__setstate__` takes, or if it has none, a dict of the attributes in slot order."""

    type: str
    state: Any = None


class Instruction(NamedTuple):
    opcode: str
    x: int
    n: int


@dataclass(frozen=True)
class Operator:
    name: str
    overload: str
    given: int | None = None
    """How many arguments are on the stack; the others take their defaults. None for all of them."""
    is_resolved: bool = True
    """False for a call in source text that fits none of the operator's schemas."""

    def __str__(self) -> str:
        return f"{self.name}.{self.overload}" if self.overload else self.name


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    default: Any
    """None also when there is no default: the file does not tell the two apart."""


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    """The qualified name, such as `__torch__.Net.forward`."""
    instructions: Sequence[Instruction]
    operators: Sequence[Operator]
    constants: Sequence[Any]
    types: Sequence[str]
    parameters: Sequence[Parameter]
    """The first is `self`."""
    returns: str

    def __post_init__(self) -> None:
        for opcode, x, _ in self.instructions:
            if opcode in ("OP", "OPN"):
                entry(self.operators, x, "operator")


@dataclass(frozen=True)
class Bytecode:
    functions: dict[str, Function]
    module: Object
    weights: Sequence[Array]
    operator_version: int
    traced_inputs: Mapping[str, Sequence[Array]] = field(default_factory=dict)
    is_mobile: bool = True
    """It is for the lite interpreter, and its quantised layers for QNNPACK. Otherwise they are for x86's engines."""

    @property
    def methods(self) -> dict[str, Function]:
        """The functions of the module's own class, except `__getstate__` and `__setstate__`."""
        methods = {}
        for qualified_name, function in self.functions.items():
            owner, _, name = qualified_name.rpartition(".")
            if owner == self.module.type and not name.endswith("state__"):
                methods[name] = function
        return methods


def require_version(version: int) -> None:
    if not OLDEST <= version <= NEWEST:
        raise UnsupportedError(f"mobile bytecode {version} is not supported; the versions are {OLDEST} to {NEWEST}")
