"""The values that stand for tensors and sizes while a method is recorded."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from torchless._core.dtypes import DType
from torchless._graph.ir import Value
from torchless._ops.support.numbers import Number
from torchless._trace import Size, SymInt, bounds

Emit: TypeAlias = Callable[[str, list[Any], Size], "int | Symbol"]
"""Records an operator that gives an integer. It takes the operator, its arguments, and the integer's formula."""


class NotStraightError(Exception):
    """The method cannot be one graph. Unless that `is_lasting`, it may be for other inputs of the same ranks."""

    def __init__(self, reason: str, is_lasting: bool = True) -> None:
        super().__init__(reason)
        self.is_lasting = is_lasting


@dataclass(frozen=True, eq=False)
class Symbol:
    """An integer that follows from the inputs. It answers a comparison only if the answer is always the same."""

    value: Value
    size: SymInt
    emit: Emit

    def _with(self, function: Callable[[Any, Any], Size], left: object, right: object) -> int | Symbol:
        formula = function(size_of(left), size_of(right))
        return self.emit(f"python.{function.__name__}.default", [left, right], formula)

    def __add__(self, other: object) -> int | Symbol:
        return self._with(operator.add, self, other)

    def __sub__(self, other: object) -> int | Symbol:
        return self._with(operator.sub, self, other)

    def __rsub__(self, other: object) -> int | Symbol:
        return self._with(operator.sub, other, self)

    def __mul__(self, other: object) -> int | Symbol:
        return self._with(operator.mul, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> int | Symbol:
        return self * -1

    def __floordiv__(self, other: object) -> int | Symbol:
        return self._with(operator.floordiv, self, _divisor(other))

    def __mod__(self, other: object) -> int | Symbol:
        return self._with(operator.mod, self, _divisor(other))

    def __eq__(self, other: object) -> bool:
        low, high = bounds(self.size - size_of(other))
        return _decided(low == high == 0, low > 0 or high < 0)

    def __lt__(self, other: object) -> bool:
        low, high = bounds(self.size - size_of(other))
        return _decided(high < 0, low >= 0)

    def __gt__(self, other: object) -> bool:
        low, high = bounds(self.size - size_of(other))
        return _decided(low > 0, high <= 0)

    def __le__(self, other: object) -> bool:
        return not self > other

    def __ge__(self, other: object) -> bool:
        return not self < other

    def __bool__(self) -> NoReturn:
        raise NotStraightError("its path depends on a size")

    __hash__ = __index__ = __float__ = __bool__


@dataclass(eq=False)
class SizeTensor:
    """A 0-d int64 tensor that holds a size, which is how a trace does its arithmetic on sizes."""

    size: int | Symbol


@dataclass(eq=False)
class SymbolicTensor:
    """It has those attributes of the interpreter's tensors that need no elements."""

    value: Value
    traced: Number
    """The result of its lowering, which has its dtype and the formulas of its sizes."""
    emit: Emit
    quantization: None = None

    @property
    def dtype(self) -> DType:
        return self.traced.dtype

    @property
    def shape(self) -> tuple[int | Symbol, ...]:
        return tuple(map(self.size, range(self.traced.ndim)))

    def size(self, axis: int) -> int | Symbol:
        return self.emit("aten.sym_size.int", [self, axis % self.traced.ndim], self.traced.shape[axis])

    def __eq__(self, _: object = None) -> NoReturn:
        raise NotStraightError("it compares tensors inside containers")

    def __hash__(self) -> int:
        return id(self)


def size_of(number: object) -> Size:
    if isinstance(number, Symbol):
        return number.size
    if type(number) is not int:
        raise NotStraightError(f"it combines a size with a {type(number).__name__}")
    return number


def _divisor(number: object) -> object:
    if type(number) is not int or number <= 0:
        raise NotStraightError("it divides a size by a number that is not fixed and positive")
    return number


def _decided(is_true: bool, is_false: bool) -> bool:
    if not is_true and not is_false:
        raise NotStraightError("its path depends on a size")
    return is_true
