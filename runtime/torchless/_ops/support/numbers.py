"""Functions that take real and complex tensors alike, so that a routine is written once for both."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast

from torchless._core.dtypes import FLOAT32, FLOAT64, DType, real_dtype
from torchless._ops.support.lanes import reduce
from torchless._trace import Complex, Size, Tensor, concat, matmul, notes, op, pad, where

Number: TypeAlias = Tensor | Complex
N = TypeVar("N", Tensor, Complex)
"""Real throughout a call, or complex throughout."""
_Either = TypeVar("_Either", bound=Number)


class Magnitude(NamedTuple):
    """The note on a tensor that is the magnitude of a complex one."""

    of: Complex


def parts(value: Number) -> list[Tensor]:
    return [value.real, value.imag] if isinstance(value, Complex) else [value]


def flattened(values: Sequence[Number]) -> list[Tensor]:
    """The parts of all values, as a branch or a loop takes them."""
    return [part for value in values for part in parts(value)]


def regrouped(tensors: Sequence[Tensor], models: Sequence[Number]) -> list[Number]:
    """The inverse of `flattened`. Each value is complex if its model is."""
    rest = iter(tensors)
    values: list[Number] = []
    for model in models:
        first = next(rest)
        values.append(Complex(first, next(rest).with_shape(first.shape)) if isinstance(model, Complex) else first)
    return values


def partwise(function: Callable[..., Tensor], first: _Either, *others: _Either) -> _Either:
    """Applies a function to the real parts, and then to the imaginary parts if there are any."""
    results = list(map(function, parts(first), *map(parts, others)))
    return cast(_Either, Complex(*results) if isinstance(first, Complex) else results[0])


def like(real: Tensor, model: N) -> N:
    """Real numbers in the dtype of `model`."""
    converted = real.to(real_dtype(model.dtype))
    return Complex.of(converted) if isinstance(model, Complex) else converted


def in_precision(value: _Either, dtype: DType) -> _Either:
    """`value` with the precision of `dtype`. It stays real or complex."""
    return partwise(lambda part: part.to(real_dtype(dtype)), value)


def real(value: Number) -> Tensor:
    return parts(value)[0]


def conj(value: N) -> N:
    return value.conj() if isinstance(value, Complex) else value


def adjoint(matrix: N) -> N:
    return conj(matrix.transpose(-1, -2))


def squared_magnitude(value: Number) -> Tensor:
    if isinstance(value, Complex):
        return value.real * value.real + value.imag * value.imag
    return value * value


def magnitude(value: Number) -> Tensor:
    if not isinstance(value, Complex):
        return abs(value)
    if value.real.dtype == FLOAT32:  # no square of a float32 overflows or vanishes in float64
        result = op.Sqrt(squared_magnitude(in_precision(value, FLOAT64))).to(FLOAT32)
        notes()[result.value] = Magnitude(value)
        return result
    longer = op.Max(abs(value.real), abs(value.imag))
    scale = where(longer.eq(0) | op.IsInf(longer), 1, longer)
    return scale * op.Sqrt(squared_magnitude(value / scale))


def phase(value: N) -> N:
    """`value` over its magnitude, and 0 for 0."""
    length = magnitude(value)
    return value / where(length.eq(0), 1, length)


def choose(condition: Tensor, chosen: N, otherwise: N) -> N:
    return partwise(lambda first, second: where(condition, first, second), chosen, otherwise)


def masked(value: N, kept: Tensor) -> N:
    """`value` with zeros where `kept` is false."""
    return partwise(lambda part: where(kept, part, 0), value)


def product(left: N, right: N) -> N:
    """The batched product of matrices."""
    if isinstance(left, Complex):
        real_part = matmul(left.real, right.real) - matmul(left.imag, right.imag)
        return Complex(real_part, matmul(left.real, right.imag) + matmul(left.imag, right.real))
    return matmul(left, right)


def total(value: N, dim: int, keepdim: bool = False) -> N:
    return partwise(lambda part: reduce("ReduceSum", part, [dim % part.ndim], keepdim), value)


def joined(values: Sequence[N], dim: int) -> N:
    return partwise(lambda *pieces: concat(pieces, dim), *values)


def padded(value: _Either, dim: int, before: Size, after: Size) -> _Either:
    """`value` with zeros around one dimension."""
    amounts = [[amount if axis == dim % value.ndim else 0 for axis in range(value.ndim)] for amount in (before, after)]
    return partwise(lambda part: pad(part, amounts[0], amounts[1]), value)
