"""Arithmetic on sizes, as data: what an export demands of its inputs. Nothing here is ever `eval`ed."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import msgspec


class Size(msgspec.Struct, frozen=True, tag=True):
    """One dimension of a tensor input, or with no `axis`, the value of an Int input."""

    input: int
    axis: int | None = None


class Call(msgspec.Struct, frozen=True, tag=True):
    function: str
    operands: tuple[Expression, ...]


Expression: TypeAlias = int | float | Size | Call


def _power(base: float, exponent: float) -> Any:
    if abs(exponent) > 64 or abs(base) > 2**64:
        raise OverflowError("exponent too large for a size")
    return base**exponent


def _shift_left(number: int, places: int) -> Any:
    return number * _power(2, places)


INFIX: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    "<<": _shift_left,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda left, right: left and right,
    "or": lambda left, right: left or right,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "not": operator.not_,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "int": int,
    "float": float,
    **{name: getattr(math, name) for name in "sqrt exp log log2 sin cos tan asin acos atan sinh cosh tanh".split()},
}
CHOICE = "if"
"""`(condition, chosen, otherwise)`. Only the operand that is chosen is evaluated."""


def evaluate(expression: Expression, size_of: Callable[[Size], int]) -> Any:
    """May raise ArithmeticError or ValueError, as the same arithmetic would in Python."""
    if isinstance(expression, Size):
        return size_of(expression)
    if not isinstance(expression, Call):
        return expression
    if expression.function == CHOICE:
        condition, chosen, otherwise = expression.operands
        return evaluate(chosen if evaluate(condition, size_of) else otherwise, size_of)
    operands = [evaluate(operand, size_of) for operand in expression.operands]
    if expression.function in INFIX:
        return functools.reduce(INFIX[expression.function], operands)
    return FUNCTIONS[expression.function](*operands)


def extent(expression: Expression, extent_of: Callable[[Size], tuple[int, int]]) -> tuple[Any, Any]:
    """Bounds on the value, from the least and the most that each size can be. Raises ValueError if it knows none."""
    if isinstance(expression, Size):
        return extent_of(expression)
    if not isinstance(expression, Call):
        return expression, expression
    function = expression.function
    if function == CHOICE:
        ends = [end for operand in expression.operands[1:] for end in extent(operand, extent_of)]
        return min(ends), max(ends)
    extents = [extent(operand, extent_of) for operand in expression.operands]
    if len(extents) == 1:
        return _mapped(function, extents[0])
    return functools.reduce(functools.partial(_combined, function), extents)


def _combined(function: str, left: tuple[Any, Any], right: tuple[Any, Any]) -> tuple[Any, Any]:
    if function == "%" and right[0] > 0:
        return 0, right[1] - 1
    is_monotonic = (
        function in ("+", "-", "*", "min", "max", "<<", ">>")
        or (function in ("/", "//") and right[0] > 0)
        or (function == "**" and left[0] >= 0)
    )
    if not is_monotonic:
        raise ValueError(f"no bounds are known for {function}")
    corners = [(INFIX | FUNCTIONS)[function](a, b) for a in left for b in right]
    return min(corners), max(corners)


def _mapped(function: str, operand: tuple[Any, Any]) -> tuple[Any, Any]:
    if function not in ("floor", "ceil", "trunc", "round", "sqrt", "log2", "int", "float"):
        raise ValueError(f"no bounds are known for {function}")
    return FUNCTIONS[function](operand[0]), FUNCTIONS[function](operand[1])


def sizes_in(expression: Expression) -> Iterator[Size]:
    if isinstance(expression, Size):
        yield expression
    elif isinstance(expression, Call):
        for operand in expression.operands:
            yield from sizes_in(operand)


def spell(expression: Expression, name_of: Callable[[Size], str], nested: bool = False) -> str:
    """The expression as a person would write it."""
    if isinstance(expression, Size):
        return name_of(expression)
    if not isinstance(expression, Call):
        return str(expression)
    if expression.function == CHOICE:
        condition, chosen, otherwise = (spell(operand, name_of, nested=True) for operand in expression.operands)
        return f"({chosen} if {condition} else {otherwise})"
    if expression.function not in INFIX:
        return f"{expression.function}({', '.join(spell(operand, name_of) for operand in expression.operands)})"
    text = f" {expression.function} ".join(spell(operand, name_of, nested=True) for operand in expression.operands)
    return f"({text})" if nested else text
