"""A random program, held as lines of Python so that it can be printed, shrunk and pasted into a test."""

import re
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

CALLS = 3
"""How many times a program is called. The first call's inputs are the exporter's sample."""

Size: TypeAlias = int | tuple[int, ...]
"""A fixed size, or a dynamic one as its value in each call."""
Shape: TypeAlias = tuple[Size, ...]

HEADER = """\
import torch
import torch.nn.functional as F

from fuzzing.vocabulary import dequantized, rounded, rounded_channels, values
"""


def shape_in_call(shape: Shape, call: int) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else size[call] for size in shape)


def names_in(code: str) -> set[str]:
    """The inputs, buffers and variables that the code mentions."""
    return set(re.findall(r"\b(?:self\.[cs]|[xv])\d+\b", code))


@dataclass(frozen=True)
class Value:
    """A tensor of the program. In an f-string it is its name."""

    name: str
    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Input:
    value: Value
    seed: int
    options: str = ""
    """More arguments for `vocabulary.values`, each with a comma before it."""

    def code(self, call: int) -> str:
        shape = shape_in_call(self.value.shape, call)
        return f"values({self.seed + call}, {shape}, torch.{self.value.dtype}{self.options})"


@dataclass(frozen=True)
class Buffer:
    """A constant `self.cN`, or a state `self.sN` that the program writes to."""

    name: str
    code: str


@dataclass(frozen=True)
class Statement:
    code: str
    result: Value | None
    """None for a write to an existing tensor."""

    def __str__(self) -> str:
        return f"{self.result} = {self.code}" if self.result else self.code


@dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple[Input, ...]
    buffers: tuple[Buffer, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]

    @property
    def is_stateful(self) -> bool:
        return any(buffer.name.startswith("self.s") for buffer in self.buffers)

    def dynamic_axes(self) -> list[list[int]]:
        """For each input, the axes whose sizes differ between calls."""
        shapes = [item.value.shape for item in self.inputs]
        return [[axis for axis, size in enumerate(shape) if not isinstance(size, int)] for shape in shapes]

    def source(self) -> str:
        """Python that defines `Model` and `CALLS`, given `HEADER`."""
        parameters = ", ".join(item.value.name for item in self.inputs)
        lines = [
            "class Model(torch.nn.Module):",
            "    def __init__(self):",
            "        super().__init__()",
            *(f"        {buffer.name} = torch.nn.Buffer({buffer.code})" for buffer in self.buffers),
            "",
            f"    def forward(self, {parameters}):",
            *(f"        {statement}" for statement in self.statements),
            f"        return ({', '.join(self.outputs)},)",
            "",
            "",
            "CALLS = [",
            *(f"    ({', '.join(item.code(call) for item in self.inputs)},)," for call in range(CALLS)),
            "]",
        ]
        return "\n".join(lines)

    def pruned(self) -> Self:
        """The program without what no output and no write depends on."""
        needed = set(self.outputs)
        statements: list[Statement] = []
        for statement in reversed(self.statements):
            if statement.result is None or statement.result.name in needed:
                statements.insert(0, statement)
                needed |= names_in(statement.code)
        inputs = tuple(item for item in self.inputs if item.value.name in needed)
        buffers = tuple(buffer for buffer in self.buffers if buffer.name in needed)
        return replace(self, inputs=inputs, buffers=buffers, statements=tuple(statements))
