"""A code segment: the tensor operators that the bytecode has called, and that have yet to run as one graph."""

import weakref
from collections.abc import Sequence

from torchless._core.dtypes import Array
from torchless._script.plans import Kernel, Operand, Plan
from torchless._script.values import Memory, Recipe, Tensor


class Segment:
    """Collects operators into a `Plan`.

    It refers to results only weakly, so one that the bytecode has dropped never becomes an output of the graph.
    """

    def __init__(self) -> None:
        self.nodes: list[tuple[Kernel, tuple[int, ...]]] = []
        self.feed: list[Array] = []
        self._inputs: list[tuple[Operand, int | None]] = []
        self._results = 0
        self._numbers: dict[tuple[int, Recipe], int] = {}
        self._pending: dict[int, weakref.ref[Memory]] = {}

    def add(self, kernel: Kernel, operands: Sequence[Tensor]) -> int:
        """Appends a node, and returns the number of its first result."""
        return self._add(kernel, tuple([self._number(operand) for operand in operands]))

    def define(self, memory: Memory, number: int) -> None:
        """Notes that the result with this number is the value of `memory`."""
        self._numbers[memory.serial, ()] = number
        self.invalidate(memory)

    def invalidate(self, memory: Memory) -> None:
        """Notes that a node computes or writes to `memory`."""
        memory.data = None
        self._pending[memory.serial] = weakref.ref(memory)

    def live(self) -> list[Memory]:
        """The memories that this segment computes or writes to, and that are still in use."""
        return [memory for reference in self._pending.values() if (memory := reference()) is not None]

    def plan(self, outputs: Sequence[Tensor]) -> Plan:
        numbers = tuple([self._number(output) for output in outputs])
        return Plan(tuple(self._inputs), tuple(self.nodes), numbers)

    def _add(self, kernel: Kernel, operands: tuple[int, ...]) -> int:
        self.nodes.append((kernel, operands))
        self._results += len(kernel.results)
        return self._results - len(kernel.results)

    def _number(self, tensor: Tensor) -> int:
        """The tensor's number in the plan. On its first use, this adds its input and the nodes that take its view."""
        memory = tensor.memory
        recipe = tensor.recipe
        numbers = self._numbers
        serial = memory.serial
        number = numbers.get((serial, recipe))
        if number is not None:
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
