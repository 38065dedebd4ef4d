"""What the interpreter asks of the compiler. It is all hashable, as the answers are filed under it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


class Operand(NamedTuple):
    """A tensor's type, with None for a size that depends on data. With no dtype, a float that is given at run time."""

    dtype: str | None
    shape: tuple[Any, ...]


Pattern: TypeAlias = tuple[Any, ...]
"""Arguments, with Operands for tensors and tuples for lists. Bools and floats are text, as 1 == 1.0 == True."""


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
    """Each with the weight that it is, or None if it is fed."""
    nodes: tuple[tuple[Kernel, tuple[int, ...]], ...]
    outputs: tuple[int, ...]


def filled(pattern: Pattern, operands: Iterator[Any]) -> list[Any]:
    """The arguments that `pattern` stands for."""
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
        return item == b"True" if item in (b"True", b"False") else float(item)
    return filled(item, operands) if isinstance(item, tuple) else item
