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


INFIX: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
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
    "sqrt": math.sqrt,
    "int": int,
    "float": float,
}


def evaluate(expression: Expression, size_of: Callable[[Size], int]) -> Any:
    """May raise ArithmeticError or ValueError, as the same arithmetic would in Python."""
    if isinstance(expression, Size):
        return size_of(expression)
    if not isinstance(expression, Call):
        return expression
    operands = [evaluate(operand, size_of) for operand in expression.operands]
    if expression.function in INFIX:
        return functools.reduce(INFIX[expression.function], operands)
    return FUNCTIONS[expression.function](*operands)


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
    if expression.function not in INFIX:
        return f"{expression.function}({', '.join(spell(operand, name_of) for operand in expression.operands)})"
    text = f" {expression.function} ".join(spell(operand, name_of, nested=True) for operand in expression.operands)
    return f"({text})" if nested else text
