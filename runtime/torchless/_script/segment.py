"""The tensor operators that have been called and have yet to run."""

import weakref
from collections.abc import Sequence

from torchless._core.dtypes import Array
from torchless._script.plans import Kernel, Operand, Plan
from torchless._script.values import Memory, Recipe, Tensor


class Segment:
    """It holds no tensor, so whatever the bytecode has dropped by the end is never computed as an output."""

    def __init__(self) -> None:
        self.nodes: list[tuple[Kernel, tuple[int, ...]]] = []
        self.feed: list[Array] = []
        self._inputs: list[tuple[Operand, int | None]] = []
        self._results = 0
        self._numbers: dict[tuple[int, Recipe], int] = {}
        self._pending: dict[int, weakref.ref[Memory]] = {}

    def add(self, kernel: Kernel, operands: Sequence[Tensor]) -> int:
        """Returns the number of the node's first result."""
        return self._add(kernel, tuple([self._number(operand) for operand in operands]))

    def define(self, memory: Memory, number: int) -> None:
        self._numbers[memory.serial, ()] = number
        self.invalidate(memory)

    def invalidate(self, memory: Memory) -> None:
        """Notes that a node computes or writes to `memory`."""
        memory.data = None
        self._pending[memory.serial] = weakref.ref(memory)

    def live(self) -> list[Memory]:
        return [memory for reference in self._pending.values() if (memory := reference()) is not None]

    def plan(self, outputs: Sequence[Tensor]) -> Plan:
        numbers = tuple([self._number(output) for output in outputs])
        return Plan(tuple(self._inputs), tuple(self.nodes), numbers)

    def _add(self, kernel: Kernel, operands: tuple[int, ...]) -> int:
        self.nodes.append((kernel, operands))
        self._results += len(kernel.results)
        return self._results - len(kernel.results)

    def _number(self, tensor: Tensor) -> int:
        """A view is taken here, when it is first used."""
        memory = tensor.memory
        recipe = tensor.recipe
        numbers = self._numbers
        serial = memory.serial
        if (number := numbers.get((serial, recipe))) is not None:
            return number
        if (serial, ()) not in numbers:
            self._inputs.append((memory.type, memory.weight))
            if memory.weight is None and memory.data is not None:
                self.feed.append(memory.data)
            numbers[serial, ()] = -len(self._inputs)
        for depth, (kernel, _) in enumerate(recipe):
            if (serial, recipe[: depth + 1]) not in numbers:
                first = self._add(kernel, (numbers[serial, recipe[:depth]],))
                for index in range(len(kernel.results)):
                    numbers[serial, (*recipe[:depth], (kernel, index))] = first + index
        return numbers[serial, recipe]
