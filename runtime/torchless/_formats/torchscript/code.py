"""The bytecode of one method as it is being written."""

from dataclasses import dataclass
from typing import Any

from torchless._core.errors import TooLargeError
from torchless._formats.annotations import Annotation
from torchless._formats.bytecode import Instruction, Operator
from torchless._formats.torchscript.library import MAX_INSTRUCTIONS, Library


@dataclass
class Variable:
    register: int
    type: Annotation
    loop: int
    """Where the innermost loop around its first assignment starts, or -1."""


class Code:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.instructions: list[Instruction] = []
        self.operators: dict[Operator, int] = {}
        self.constants: list[Any] = []
        self.types: list[str] = []
        self.loop = -1
        self._num_registers = 0
        self._last_loads: dict[int, int | None] = {}

    def emit(self, opcode: str, x: int = 0, n: int = 0) -> int:
        """Returns the instruction's position."""
        self.library.instructions_left -= 1
        if self.library.instructions_left < 0:
            raise TooLargeError(f"its methods have more than {MAX_INSTRUCTIONS:,} instructions once calls are inlined")
        self.instructions.append(Instruction(opcode, x, n))
        return len(self.instructions) - 1

    def constant(self, value: Any, opcode: str = "LOADC", n: int = 0) -> None:
        self.constants.append(value)
        self.emit(opcode, len(self.constants) - 1, n)

    def operate(self, name: str, overload: str, count: int, is_resolved: bool = True) -> None:
        operator = Operator(name, overload, count, is_resolved)
        self.emit("OP", self.operators.setdefault(operator, len(self.operators)))

    def with_types(self, opcode: str, names: list[str]) -> None:
        self.emit(opcode, len(self.types), len(names))
        self.types += names

    def jump_back(self, target: int) -> None:
        self.emit("JMP", target - len(self.instructions))

    def land(self, jump: int) -> None:
        """Has an earlier jump lead to the next instruction."""
        self.instructions[jump] = self.instructions[jump]._replace(x=len(self.instructions) - jump)

    def new_variable(self, kind: Annotation) -> Variable:
        """Takes its value from the stack."""
        self._num_registers += 1
        self.emit("STORE", self._num_registers)
        return Variable(self._num_registers, kind, self.loop)

    def load(self, variable: Variable) -> Annotation:
        position = self.emit("LOAD", variable.register)
        self._last_loads[variable.register] = position if variable.loop == self.loop else None
        return variable.type

    def finished(self) -> list[Instruction]:
        """Each value is dropped at its last use, since a tensor that is still held would have to be computed."""
        moves = set(self._last_loads.values())
        instructions = []
        for position, instruction in enumerate(self.instructions):
            if position in moves:
                instructions.append(instruction._replace(opcode="MOVE"))
            elif instruction.opcode == "STORE" and instruction.x not in self._last_loads:
                instructions.append(Instruction("DROP", 0, 0))
            else:
                instructions.append(instruction)
        return instructions
