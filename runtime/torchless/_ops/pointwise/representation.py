"""The mantissas, exponents and bits of numbers. This opset has no bit cast, so they are found by exact arithmetic."""

import functools
import math
import operator

import ml_dtypes
import numpy as np

from torchless._core.dtypes import BOOL, FLOAT64, FLOATS, INT32, INT64, DType, limits
from torchless._ops.pointwise.arithmetic import copysign, mul, signbit
from torchless._ops.pointwise.bitwise import left_shift, right_shift
from torchless._ops.pointwise.comparison import isfinite
from torchless._ops.pointwise.elementary import exp2
from torchless._ops.support.promotion import exact, result_type
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, as_tensor, check, op, same_size, stack, where


@lowers("aten.frexp.Tensor")
def frexp(self: Tensor) -> tuple[Tensor, Tensor]:
    x = self.to(FLOAT64)
    exponent = where(isfinite(x) & x.ne(0), _exponent(abs(x)) + 1, 0)
    return _times_power_of_two(x, -exponent).to(self.dtype), exponent.to(INT32)


@lowers("aten.ldexp.Tensor")
def ldexp(self: Tensor, other: Tensor) -> Tensor:
    if self.is_float and not other.is_float:
        return _times_power_of_two(self.to(FLOAT64), other.to(FLOAT64)).to(self.dtype)
    return mul(self, exp2(other.to(result_type(self, other))))


@lowers("aten.nextafter", promote=exact("self", "other"))
def nextafter(self: Tensor, other: Tensor) -> Tensor:
    layout = ml_dtypes.finfo(self.dtype)
    highest = limits(self.dtype)[1]
    x = self.to(FLOAT64)
    target = other.to(FLOAT64)
    exponent = _exponent(abs(x))
    # Just below a power of two, numbers are twice as close together.
    denser = ((target > x) ^ (x > 0)) & exp2(exponent).eq(abs(x))
    gap = exp2(op.Max(exponent - denser.to(FLOAT64), layout.minexp) - layout.nmant)
    moved = where(op.IsInf(x), op.Sign(x) * highest, x + copysign(gap, target - x))
    return where((x < target) | (x > target), moved, where(op.IsNaN(x), x, target)).to(self.dtype)


@lowers("aten.view.dtype", "aten.view_copy.dtype")
def bit_cast(self: Tensor, dtype: DType) -> Tensor:
    """Reinterprets the bits, in little-endian order. A NaN fails the call, since no arithmetic reveals its bits."""
    if dtype == self.dtype:
        return self
    old_width = 8 * self.dtype.itemsize
    new_width = 8 * dtype.itemsize
    if self.data is not None and dtype != BOOL:
        return as_tensor(np.array(self.data, order="C", copy=None).view(dtype), dtype)
    bits = _encoded(self) if self.is_float else self.to(INT64)
    if new_width < old_width:
        pieces = stack([right_shift(bits, shift) for shift in range(0, old_width, new_width)], -1)
        bits = pieces.reshape([*self.shape[:-1], self.shape[-1] * (old_width // new_width)])
    elif new_width > old_width:
        group = new_width // old_width
        count = self.shape[-1] // group
        check(same_size(group * count, self.shape[-1]), f"the last size must be a multiple of {group}")
        parts = (bits.narrow(-1, index, count, group) & (2**old_width - 1) for index in range(group))
        bits = functools.reduce(operator.or_, (left_shift(part, old_width * index) for index, part in enumerate(parts)))
    if dtype in FLOATS:
        return _decoded(bits, dtype)
    return (bits & 255 if dtype == BOOL else bits).to(dtype)


def _encoded(number: Tensor) -> Tensor:
    """The bits of a float, as the low ones of an int64."""
    check(~op.IsNaN(number), "the bits of a NaN cannot be read")
    layout = ml_dtypes.finfo(number.dtype)
    x = number.to(FLOAT64)
    finite = where(isfinite(x), abs(x), 0)
    exponent = op.Max(_exponent(finite), layout.minexp)
    # The leading 1 of a normal number's mantissa carries into the exponent's field.
    mantissa = _times_power_of_two(finite, layout.nmant - exponent).to(INT64)
    magnitude = (exponent - layout.minexp).to(INT64) * 2**layout.nmant + mantissa
    infinity = (2**layout.nexp - 1) << layout.nmant
    return where(op.IsInf(x), infinity, magnitude) | left_shift(signbit(x).to(INT64), layout.bits - 1)


def _decoded(bits: Tensor, dtype: DType) -> Tensor:
    """The float whose bits are the low ones of an int64."""
    layout = ml_dtypes.finfo(dtype)
    top = 2**layout.nexp - 1
    field = right_shift(bits, layout.nmant) & top
    fraction = bits & (2**layout.nmant - 1)
    mantissa = where(field.eq(0), fraction, fraction + 2**layout.nmant).to(FLOAT64)
    magnitude = mantissa * exp2((op.Max(field, 1) + (layout.minexp - 1 - layout.nmant)).to(FLOAT64))
    sign = 1 - 2 * (right_shift(bits, layout.bits - 1) & 1).to(FLOAT64)
    return (where(field.eq(top) & fraction.ne(0), math.nan, magnitude) * sign).to(dtype)


def _exponent(magnitude: Tensor) -> Tensor:
    """The floor of a float64's binary logarithm."""
    nearest = op.Round(op.Log(magnitude) / math.log(2))
    return nearest - (magnitude < exp2(nearest)).to(FLOAT64)


def _times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    """`x * 2 ** exponent` in three steps, since the power alone may not fit a float64 although the product does."""
    exponent = op.Clip(exponent, -2200, 2200)
    third = op.Round(exponent / 3)
    return x * exp2(third) * exp2(third) * exp2(exponent - 2 * third)
