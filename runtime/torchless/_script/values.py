"""What bytecode computes with, besides Python's own scalars, strings and containers."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias

from torchless._core.dtypes import DTYPES, Array, DType
from torchless._script.plans import Kernel, Operand

clock = itertools.count()
"""Numbers memories and writes in the order that they happen."""


class Varying(float):
    """A float that came from an input or a tensor. It is an input of graphs, so a new value needs no compiling."""


class Several(tuple[Any, ...]):
    """The results of an operator that has none, or more than one. Each is pushed on the stack."""


class Memory:
    """The elements that a tensor shares with its views. A write replaces `data`, and never changes the array."""

    __slots__ = ("__weakref__", "born", "data", "family", "is_contiguous", "is_known", "serial", "type", "weight")

    def __init__(self, type_: Operand, data: Array | None, is_contiguous: bool) -> None:
        self.type = type_
        self.data = data
        """None until the segment that computes it has run."""
        self.is_contiguous = is_contiguous
        """PyTorch is certain to have it in row-major order."""
        self.is_known = False
        """It is one number that follows from sizes and constants alone."""
        self.weight: int | None = None
        """Its index among the file's weights, until something writes to it."""
        self.born = next(clock)
        self.serial = self.born
        """Identifies it within a segment. It changes when the segment must take the data as a new input."""
        self.family = self.born
        """Memories have the same family if they are copies here, but PyTorch might have made them views."""


class Quantization(NamedTuple):
    """A quantised tensor's parameters. Each integer level stands for `(level - zero_point) * scale`."""

    scale: float
    zero_point: int
    dtype: str


Recipe: TypeAlias = tuple[tuple[Kernel, int], ...]
"""The view operators that lead from a memory to a tensor, each with which of its results to take."""


@dataclass(eq=False, slots=True)
class Tensor:
    """A view of a memory. A quantised tensor holds the real numbers that it stands for, and has a `quantization`."""

    memory: Memory
    type: Operand
    recipe: Recipe = ()
    quantization: Quantization | None = None

    @classmethod
    def of(cls, data: Array, *, is_known: bool = False, weight: int | None = None) -> Tensor:
        memory = Memory(Operand(_NAMES[data.dtype], data.shape), data, weight is None or data.flags.c_contiguous)
        memory.is_known = is_known and not data.ndim
        memory.weight = weight
        return cls(memory, memory.type)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return DTYPES[str(self.type.dtype)]

    def __eq__(self, _: object = None) -> NoReturn:
        raise TypeError("tensors cannot be compared inside containers")

    def __hash__(self) -> int:
        return id(self)


@dataclass(eq=False)
class ScriptObject:
    """An object of a scripted class. One that `__setstate__` or a method made has no names for its slots."""

    type: str
    slots: list[Any] = field(default_factory=list)
    names: tuple[str, ...] = ()


_NAMES = {dtype: name for name, dtype in DTYPES.items()}  # numpy takes microseconds to spell a dtype's name
