"""Descriptions of operators and segments for the compiler. They are hashable, since its answers are cached by them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


class Operand(NamedTuple):
    """A tensor's type, with None for a size that depends on data. With no dtype, a float that is given at run time."""

    dtype: str | None
    shape: tuple[Any, ...]


Pattern: TypeAlias = tuple[Any, ...]
"""Arguments, with Operands for tensors and tuples for lists. Other numbers than ints are text, as 1 == 1.0 == True."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """An operator on arguments of known types."""

    op: str
    pattern: Pattern
    results: tuple[Operand, ...]
    is_static: bool
    """The shapes of the results are known without running it."""


class Plan(NamedTuple):
    """A segment. Its values are numbered: the results of its nodes from 0 up, and its inputs from -1 down."""

    inputs: tuple[tuple[Operand, int | None], ...]
    """The type of each input, with its index among the file's weights, or None if it is given at run time."""
    nodes: tuple[tuple[Kernel, tuple[int, ...]], ...]
    """Each kernel, with the numbers of its operands."""
    outputs: tuple[int, ...]


def filled(pattern: Pattern, operands: Iterator[Any]) -> list[Any]:
    """The arguments that `pattern` stands for, with the next of `operands` in place of each Operand."""
    return [_argument(item, operands) for item in pattern]


def operands_in(pattern: Pattern) -> Iterator[Operand]:
    for item in pattern:
        if isinstance(item, Operand):
            yield item
        elif isinstance(item, tuple):
            yield from operands_in(item)


def _argument(item: Any, operands: Iterator[Any]) -> Any:
    if isinstance(item, Operand):
        return next(operands)
    if isinstance(item, bytes):
        if item in (b"True", b"False"):
            return item == b"True"
        return complex(item.decode()) if b"j" in item else float(item)
    return filled(item, operands) if isinstance(item, tuple) else item
