"""One method of a program, as the file has it: a table of values, and instructions that name them by index."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from torchless._core.dtypes import FLOAT64, DType, from_scalar_type
from torchless._core.errors import InvalidProgramError
from torchless._core.signature import Literal
from torchless._formats.flatbuffer import Table
from torchless._formats.source import MAX_RANK, entry, require, require_addressable
from torchless._graph.ir import Layout, TensorType

Address: TypeAlias = tuple[int, int]
"""A memory id and an offset."""


@dataclass(frozen=True)
class TensorSlot:
    scalar_type: int
    sizes: tuple[int, ...]
    """Upper bounds, if it is dynamic. The file does not say which of them vary."""
    dim_order: tuple[int, ...]
    dynamic: bool
    data_index: int
    address: Address | None
    name: str | None
    external: bool

    @property
    def dtype(self) -> DType:
        return from_scalar_type(self.scalar_type)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def layout(self) -> Layout:
        strides = {}
        stride = 1
        for axis in reversed(self.dim_order):
            strides[axis] = stride
            stride *= self.sizes[axis]
        return Layout(self.sizes, tuple(strides[axis] for axis in range(len(self.sizes))))

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, (None,) * len(self.sizes) if self.dynamic else self.sizes, self.layout)


@dataclass(frozen=True)
class ListSlot:
    """A list of other values by their indices, with -1 for None. They are read when the list is."""

    items: list[int]


Slot: TypeAlias = TensorSlot | ListSlot | Literal | list[float] | list[bool]


@dataclass(frozen=True)
class KernelCall:
    name: str
    overload: str
    args: list[int]


@dataclass(frozen=True)
class DelegateCall:
    backend: str
    processed: Table | None
    args: list[int]


@dataclass(frozen=True)
class Move:
    source: int
    destination: int


@dataclass(frozen=True)
class JumpFalse:
    condition: int
    target: int


@dataclass(frozen=True)
class Free:
    pass


PlanInstruction: TypeAlias = KernelCall | DelegateCall | Move | JumpFalse | Free


class Plan:
    def __init__(self, table: Table) -> None:
        self.name = table.string(0)
        containers = table.table(1)
        self.input_tree = containers.string(0) if containers else ""
        self.output_tree = containers.string(1) if containers else ""
        self.values = [_slot(*value.union(0)) for value in table.tables(2)]
        self.inputs = self._checked(table.numbers(3))
        self.outputs = self._checked(table.numbers(4))
        for slot in self.values:
            if isinstance(slot, ListSlot):
                self._checked([item for item in slot.items if item != -1])
        self.buffer_sizes = tuple(table.numbers(8, "q")[1:])  # entry 0 is reserved
        self._operators = [(operator.string(0), operator.string(1)) for operator in table.tables(6)]
        self.delegates = [(delegate.string(0), delegate.table(1)) for delegate in table.tables(7)]
        # Chains run one after another, so they are joined, and their jumps moved to match.
        self.instructions: list[PlanInstruction] = []
        for chain in table.tables(5):
            first = len(self.instructions)
            self.instructions += [self._instruction(*item.union(0), first) for item in chain.tables(2)]

    def _checked(self, indices: list[int]) -> list[int]:
        for index in indices:
            entry(self.values, index, "value")
        return indices

    def _instruction(self, kind: int, table: Table, first: int) -> PlanInstruction:
        match kind:
            case 1:
                name, overload = entry(self._operators, table.number(0), "operator")
                args = self._checked(table.numbers(1))
                require(args, f"a call of {name} has no arguments")
                return KernelCall(name, overload, args)
            case 2:
                backend, processed = entry(self.delegates, table.number(0), "delegate")
                return DelegateCall(backend, processed, self._checked(table.numbers(1)))
            case 3:
                return Move(*self._checked([table.number(0), table.number(1)]))
            case 4:
                (condition,) = self._checked([table.number(0)])
                return JumpFalse(condition, first + table.number(1))
            case 5:
                return Free()
        raise InvalidProgramError(f"{self.name} has an instruction of unknown kind {kind}")


def _slot(kind: int, table: Table) -> Slot:
    match kind:
        case 1:
            return None
        case 2 | 3 | 4:
            number: Literal = table.number(0, "q?d"[kind - 2])
            return number
        case 5:
            return _tensor(table)
        case 6:
            return table.string(0)
        case 8 | 9:
            return table.numbers(0, "d" if kind == 8 else "?")
        case 7 | 10 | 11:
            return ListSlot(table.numbers(0, "q" if kind == 7 else "i"))
    raise InvalidProgramError(f"a value is of unknown kind {kind}")


def _tensor(table: Table) -> TensorSlot:
    sizes = table.numbers(2, "i")
    allocation = table.table(6)
    extra = table.table(9)
    order = table.numbers(3, "B") or list(range(len(sizes)))
    if (
        len(sizes) > MAX_RANK
        or min(sizes, default=0) < 0
        or sorted(order) != list(range(len(sizes)))
        or table.number(1)
    ):
        raise InvalidProgramError(f"a tensor has sizes {sizes}, dim order {order} and offset {table.number(1, 'i')}")
    require_addressable(sizes, FLOAT64, "a tensor")
    return TensorSlot(
        scalar_type=table.number(0, "b"),
        sizes=tuple(sizes),
        dim_order=tuple(order),
        dynamic=table.number(8, "b") != 0,
        data_index=table.number(5),
        address=(allocation.number(0), allocation.number(1) | allocation.number(2) << 32) if allocation else None,
        name=extra.string(1) if extra and extra.has(1) else None,
        external=extra is not None and extra.number(2, "b") == 1,
    )
