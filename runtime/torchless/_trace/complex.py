"""A complex tensor as a pair of real ones. onnxruntime has no kernels for complex numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torchless._core.dtypes import Array, DType, complex_dtype
from torchless._trace.context import current
from torchless._trace.functions import full, stack, where
from torchless._trace.operators import op
from torchless._trace.size import Size
from torchless._trace.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Complex:
    """Both parts have the same dtype and shape. In arithmetic, a real operand goes on the right."""

    real: Tensor
    imag: Tensor

    @classmethod
    def constant(cls, data: Array) -> Complex:
        return cls(current().constant(data.real), current().constant(data.imag))

    @classmethod
    def of(cls, value: Tensor | Complex) -> Complex:
        return value if isinstance(value, Complex) else cls(value, full(value.shape, 0, value.dtype))

    @classmethod
    def from_pairs(cls, pairs: Tensor) -> Complex:
        """The last dimension of `pairs` has each number's real and imaginary part."""
        return cls(pairs.take(-1, 0), pairs.take(-1, 1))

    def pairs(self) -> Tensor:
        return stack([self.real, self.imag], -1)

    @property
    def dtype(self) -> DType:
        return complex_dtype(self.real.dtype)

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        """Applies a function to each part."""
        return Complex(function(self.real), function(self.imag))

    def with_shape(self, shape: Sequence[Size]) -> Complex:
        return self.map(lambda part: part.with_shape(shape))

    def reshape(self, shape: Sequence[Size]) -> Complex:
        return self.map(lambda part: part.reshape(shape))

    def expand(self, shape: Sequence[Size]) -> Complex:
        return self.map(lambda part: part.expand(shape))

    def unsqueeze(self, dim: int) -> Complex:
        return self.map(lambda part: part.unsqueeze(dim))

    def squeeze(self, dim: int) -> Complex:
        return self.map(lambda part: part.squeeze(dim))

    def permute(self, dims: Sequence[int]) -> Complex:
        return self.map(lambda part: part.permute(dims))

    def transpose(self, first: int, second: int) -> Complex:
        return self.map(lambda part: part.transpose(first, second))

    def movedim(self, source: int, destination: int) -> Complex:
        return self.map(lambda part: part.movedim(source, destination))

    def narrow(self, dim: int, start: Size, length: Size) -> Complex:
        return self.map(lambda part: part.narrow(dim, start, length))

    def take(self, dim: int, index: Tensor | Size) -> Complex:
        return self.map(lambda part: part.take(dim, index))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def times_i(self) -> Complex:
        return Complex(-self.imag, self.real)

    def over_i(self) -> Complex:
        return Complex(self.imag, -self.real)

    def eq(self, other: float) -> Tensor:
        return self.real.eq(other) & self.imag.eq(0)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: _Operand) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        real = self.real + other
        return Complex(real, self.imag.expand(real.shape))

    def __sub__(self, other: _Operand) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.real - other.real, self.imag - other.imag)
        return self + -other

    def __mul__(self, other: _Operand) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def __truediv__(self, other: _Operand) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real / other, self.imag / other)
        # The divisor is scaled to about 1, so that its square neither overflows nor vanishes.
        scale = op.Max(abs(other.real), abs(other.imag))
        unit = other / scale
        quotient = self * unit.conj() / (unit.real * unit.real + unit.imag * unit.imag) / scale
        is_extreme = scale.eq(0) | scale.eq(math.inf)
        extreme = self / scale
        return Complex(where(is_extreme, extreme.real, quotient.real), where(is_extreme, extreme.imag, quotient.imag))


_Operand: TypeAlias = Complex | Tensor | float
