"""Turns the values table, which is a register file over planned memory, into IR values.

Three things are only implied by addresses. A static view has no instruction: it is a value that nothing writes, at
its base's address. State is planned memory that is read before it is written. And state that methods share is at
the same offset of memory 2 in each.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from torchless._core.dtypes import Array
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.pte.container import Container
from torchless._formats.pte.plan import Address, ListSlot, Plan, TensorSlot
from torchless._formats.source import strided
from torchless._graph.ir import Argument, Value

SHARED_MEMORY_ID = 2
OUT_OF_SCOPE = object()
"""Stands for a value that was written on only some paths."""


@dataclass
class Memory:
    """What the methods of one program have in common."""

    container: Container
    shared: dict[object, Value] = field(default_factory=dict)
    absent: dict[str, None] = field(default_factory=dict)
    """The keys of external data that no file has."""

    def contents(self, slot: TensorSlot) -> Array:
        """A constant's elements, or the start value of state. ExecuTorch's own runtimes start the rest at zero."""
        if slot.external:
            data = self._external(slot)
        elif slot.data_index and slot.address:
            data = self.container.start_value(slot.data_index)
        elif slot.data_index:
            data = self.container.constant(slot.data_index)
        else:
            data = None
        if data is None:
            return np.broadcast_to(np.zeros((), slot.dtype), slot.sizes)
        return strided(
            data, slot.dtype, slot.sizes, slot.layout.strides, 0, f"the constant {slot.name or slot.data_index}"
        )

    def blob(self, key: str) -> memoryview | None:
        blob = self.container.named(key)
        if blob is None:
            self.absent[key] = None
        return None if blob is None else blob.data

    def _external(self, slot: TensorSlot) -> memoryview | None:
        blob = self.container.named(slot.name or "")
        if blob and blob.layout and blob.layout != (slot.scalar_type, list(slot.sizes), list(slot.dim_order)):
            wanted = f"{slot.dtype}{list(slot.sizes)}"
            raise InvalidProgramError(
                f"{slot.name} in {blob.file} is not the program's {wanted}", "InvalidExternalData"
            )
        return self.blob(slot.name or "")


@dataclass
class Registers:
    """The values of one method at one point of its instructions."""

    plan: Plan
    memory: Memory
    view: Callable[[Value, TensorSlot], Value]
    """Emits a view of a value with a slot's sizes."""
    state: dict[Address, Value] = field(default_factory=dict)
    constants: dict[int, Value] = field(default_factory=dict)
    bound: dict[int, Argument] = field(default_factory=dict)
    last_written: dict[Address, Argument] = field(default_factory=dict)
    assigned: set[int] = field(default_factory=set)
    """The indices written since this scope began."""
    inherited: set[int] = field(default_factory=set)
    """The indices that this scope read before it had written them."""

    def fork(self) -> Registers:
        """The registers of a nested scope."""
        return replace(
            self, bound=dict(self.bound), last_written=dict(self.last_written), assigned=set(), inherited=set()
        )

    def read(self, index: int) -> Argument:
        if index not in self.assigned:
            self.inherited.add(index)
        slot = self.plan.values[index]
        if index in self.bound:
            return _in_scope(self.bound[index])
        if isinstance(slot, ListSlot):
            if any(item >= 0 and isinstance(self.plan.values[item], ListSlot) for item in slot.items):
                raise InvalidProgramError(f"value {index} is a list of lists")
            return [None if item < 0 else self.read(item) for item in slot.items]
        if not isinstance(slot, TensorSlot):
            return slot
        if slot.address is None or slot.numel == 0:
            return self._constant(index, slot)
        base = (
            self.state.get(slot.address) or _in_scope(self.last_written.get(slot.address)) or self.declare_state(slot)
        )
        return base if base.type == slot.type else self.view(base, slot)

    def write(self, index: int, value: Argument) -> None:
        self.bound[index] = value
        self.assigned.add(index)
        slot = self.plan.values[index]
        if isinstance(slot, TensorSlot) and slot.address and slot.numel:  # an empty tensor owns none of its address
            self.last_written[slot.address] = value

    def is_state(self, index: int) -> bool:
        slot = self.plan.values[index]
        return isinstance(slot, TensorSlot) and slot.numel > 0 and slot.address in self.state

    def declare_state(self, slot: TensorSlot) -> Value:
        if slot.address is None:
            raise InvalidProgramError(f"the buffer {slot.name} has no memory")
        if slot.address not in self.state:
            start = self.memory.contents(slot)
            value = Value.constant(slot.name or f"state at {slot.address}", start, slot.layout)
            if slot.address[0] == SHARED_MEMORY_ID:
                value = self.memory.shared.setdefault((slot.address, slot.scalar_type, slot.numel), value)
                if (slot.data_index or slot.external) and value.data is not None:
                    value.data = start.reshape(value.data.shape)
            self.state[slot.address] = value
        return self.state[slot.address]

    def _constant(self, index: int, slot: TensorSlot) -> Value:
        if not (slot.data_index or slot.external or slot.numel == 0):
            raise InvalidProgramError(f"value {index} of {self.plan.name} is read before anything writes it")
        if index not in self.constants:
            self.constants[index] = Value.constant(slot.name or f"%{index}", self.memory.contents(slot), slot.layout)
        return self.constants[index]


def _in_scope(value: Argument) -> Argument:
    if value is OUT_OF_SCOPE:
        raise UnsupportedError("a value is written inside a branch or a loop, and read outside it")
    return value
