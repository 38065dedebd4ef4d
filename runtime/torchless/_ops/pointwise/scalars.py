"""Sizes, Python's arithmetic on scalars, and the export's own assertions."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchless._core.dtypes import BOOL, FLOAT64, INT64, DType
from torchless._core.errors import UnsupportedError
from torchless._ops.support.arguments import axis_of
from torchless._ops.support.promotion import scalar_dtype
from torchless._ops.support.registry import lowers
from torchless._trace import (
    Scalar,
    Size,
    SymInt,
    Tensor,
    as_tensor,
    bounds,
    check,
    larger,
    op,
    same_size,
    smaller,
    where,
)


@lowers("aten.sym_size.int", "aten.size.int")
def size(self: Tensor, dim: int) -> Size:
    return self.shape[axis_of(dim, self.ndim)]


@lowers("aten.sym_numel", "aten.numel")
def numel(self: Tensor) -> Size:
    return self.numel


@lowers("aten.item", "aten._local_scalar_dense")
def item(self: Tensor) -> Scalar:
    first = self.flatten().take(0, 0) if self.ndim else self
    if self.is_float:
        return _scalar(first.to(FLOAT64))
    return _scalar(first.to(BOOL if self.dtype == BOOL else INT64))


@lowers("aten.is_nonzero")
def is_nonzero(self: Tensor) -> Scalar:
    return item(self.to(BOOL))


@lowers("aten._assert_scalar")
def assert_scalar(self: Scalar, assert_msg: str) -> None:
    check(self if isinstance(self, bool) else as_tensor(self, BOOL), assert_msg)


@lowers("aten._assert_async.msg", "aten._assert_async")
def assert_async(self: Tensor, assert_msg: str = "an assertion of the model failed") -> None:
    check(self.to(BOOL), assert_msg)


@lowers("aten.sym_constrain_range", "aten.sym_constrain_range_for_size")
def constrain_range(size: Size, min: int | None = None, max: int | None = None) -> None:
    if min is not None:
        check(size >= min, f"a value that depends on the data is below {min}")
    if max is not None:
        check(size <= max, f"a value that depends on the data is above {max}")


@lowers("aten._assert_tensor_metadata")
def assert_tensor_metadata(
    a: Tensor,
    size: list[Size] | None = None,
    stride: list[Size] | None = None,
    dtype: DType | None = None,
    *_placement: object,
) -> None:
    """Export adds this before each `to`, with the dtype and size that it saw. Strides are ignored."""
    check(dtype is None or dtype == a.dtype, f"expected {dtype}, got {a.dtype}")
    for found, wanted in zip(a.shape, size or (), strict=False):
        check(same_size(found, wanted), "a tensor does not have the size that it was exported with")


@lowers("aten._print")
def print_nothing(s: str) -> None:
    """A server has nowhere to print to."""


def _is_size(*scalars: Scalar) -> bool:
    return all(isinstance(scalar, int | SymInt) for scalar in scalars)


def _scalar(tensor: Tensor) -> Scalar:
    """A 0-d tensor as the Python number that it stands for, or as a weak tensor if that is known only at run time."""
    if tensor.dtype == INT64:
        return tensor.item()
    return replace(tensor, weak=True) if tensor.data is None else tensor.data.item()


def _numbers(*scalars: Scalar) -> list[Tensor]:
    """The scalars in the dtype that Python would compute in."""
    dtype = INT64 if all(scalar_dtype(scalar) in (BOOL, INT64) for scalar in scalars) else FLOAT64
    return [as_tensor(scalar, dtype) for scalar in scalars]


def _arithmetic(on_sizes: Callable[..., Any], on_tensors: Callable[..., Tensor]) -> Callable[[Scalar, Scalar], Scalar]:
    def lowering(a: Scalar, b: Scalar) -> Scalar:
        result = on_sizes(a, b) if _is_size(a, b) else on_tensors(*_numbers(a, b))
        return _scalar(result) if isinstance(result, Tensor) else result

    return lowering


def _unequal(a: Size, b: Size) -> bool | Tensor:
    equal = same_size(a, b)
    return ~equal if isinstance(equal, Tensor) else not equal


for _name in ("add", "sub", "mul", "lt", "le", "gt", "ge"):
    lowers(f"python.{_name}")(_arithmetic(getattr(operator, _name), getattr(operator, _name)))
lowers("python.eq")(_arithmetic(same_size, Tensor.eq))
lowers("python.ne")(_arithmetic(_unequal, Tensor.ne))
lowers("python.sym_max")(_arithmetic(larger, op.Max))
lowers("python.sym_min")(_arithmetic(smaller, op.Min))


def _divisible(a: Size, b: Size) -> tuple[Size, Size]:
    """A pair with the same quotient that is safe to divide: the least int64 over -1 would kill the process."""
    if b == -1:
        return -a, 1
    if b != 0 and (isinstance(b, int) or bounds(b)[0] > 0):
        return a, b
    divisor = as_tensor(b, INT64)
    check(divisor.ne(0), "integer division by zero")
    if bounds(b)[0] >= 0:
        return a, larger(b, 1)
    sign = where(divisor.eq(-1), divisor, 1)
    return a * sign.item(), where(divisor.eq(0), 1, divisor * sign).item()


@lowers("python.floordiv")
def floor_divide(a: Any, b: Any) -> Scalar:
    if _is_size(a, b):
        dividend, divisor = _divisible(a, b)
        return dividend // divisor
    return _scalar(op.Floor(as_tensor(true_divide(a, b), FLOAT64)))


@lowers("python.mod")
def modulo(a: Any, b: Any) -> Scalar:
    quotient = floor_divide(a, b)
    if _is_size(a, b):
        return a - quotient * b  # type: ignore[no-any-return]
    dividend, divisor, whole = _numbers(a, b, quotient)
    return _scalar(dividend - whole * divisor)


@lowers("executorch_prim.truncdiv")
def truncating_divide(a: Size, b: Size) -> Size:
    """C's division, which ExecuTorch uses for `floordiv.int`."""
    a, b = _divisible(a, b)
    if bounds(a)[0] >= 0 and bounds(b)[0] >= 0:
        return a // b
    return as_tensor(a, INT64).truncated_div(b).item()


@lowers("executorch_prim.truncmod")
def truncating_modulo(a: Size, b: Size) -> Size:
    return a - truncating_divide(a, b) * b


@lowers("python.truediv")
def true_divide(a: Scalar, b: Scalar) -> Scalar:
    divisor = as_tensor(b, FLOAT64)
    if not isinstance(b, int | float) or b == 0:
        check(divisor.ne(0.0), "division by zero")
    return _scalar(as_tensor(a, FLOAT64) / divisor)


@lowers("python.pow")
def power(a: Any, b: Any) -> Scalar:
    if _is_size(a) and isinstance(b, int) and 0 <= b <= 64:
        return math.prod([a] * b)
    result = op.Pow(as_tensor(a, FLOAT64), as_tensor(b, FLOAT64))
    if not _is_size(a, b) or (isinstance(b, int) and b < 0):
        return _scalar(result)
    check(as_tensor(b, INT64) >= 0, "an integer is raised to a negative power")
    check(abs(result) <= 2.0**53, "an integer power is too large")
    return op.Round(result).item()


@lowers("python.lshift")
def shift_left(a: Any, b: Size) -> Scalar:
    return a * power(2, b)  # type: ignore[no-any-return]


@lowers("python.rshift")
def shift_right(a: Size, b: Size) -> Scalar:
    return floor_divide(a, power(2, b))


def _bitwise(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Scalar, Scalar], Scalar]:
    def lowering(a: Scalar, b: Scalar) -> Scalar:
        dtype = BOOL if scalar_dtype(a) == scalar_dtype(b) == BOOL else INT64
        return _scalar(function(as_tensor(a, dtype), as_tensor(b, dtype)))

    return lowering


for _name, _function in (("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)):
    lowers(f"python.{_name}")(_bitwise(_function))


def _rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Scalar], Scalar]:
    def lowering(a: Scalar) -> Scalar:
        (number,) = _numbers(a)
        if not number.is_float:
            return a if isinstance(a, SymInt) else number.item()
        check(abs(number) < 2.0**63, "cannot convert NaN, infinity or a huge float to an integer")
        return function(number).item()

    return lowering


lowers("python.floor")(_rounding(op.Floor))
lowers("python.ceil")(_rounding(op.Ceil))
lowers("python.trunc", "python.sym_int")(_rounding(lambda number: number))


@lowers("python.round")
def round_half_even(number: Scalar, ndigits: int | None = None) -> Scalar:
    if ndigits is not None:
        raise UnsupportedError("ndigits is not supported")
    return _rounding(op.Round)(number)


@lowers("python.neg")
def negate(a: Scalar) -> Scalar:
    return _scalar(-a) if isinstance(a, Tensor) else -a


@lowers("python.pos")
def positive(a: Scalar) -> Scalar:
    return a


@lowers("python.abs")
def absolute(a: Scalar) -> Scalar:
    return larger(a, -a) if isinstance(a, int | SymInt) else _scalar(abs(as_tensor(a, FLOAT64)))


@lowers("python.sym_float")
def to_float(a: Scalar) -> Scalar:
    return _scalar(as_tensor(a, FLOAT64))


@lowers("python.sym_sqrt", "python.sqrt")
def square_root(a: Scalar) -> Scalar:
    number = as_tensor(a, FLOAT64)
    check(~(number < 0.0), "the square root of a negative number")
    return _scalar(op.Sqrt(number))


@lowers("python.sym_not", "python.not")
def logical_not(a: Scalar) -> Scalar:
    return _scalar(~as_tensor(a, BOOL))


@lowers("python.sym_ite")
def choose(b: Scalar, t: Scalar, f: Scalar) -> Scalar:
    choices = [as_tensor(t, BOOL), as_tensor(f, BOOL)] if scalar_dtype(t) == BOOL else _numbers(t, f)
    return _scalar(where(as_tensor(b, BOOL), *choices))
