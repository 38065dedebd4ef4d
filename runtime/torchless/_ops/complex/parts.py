"""Operators that make complex numbers from their parts, or take them apart."""

from torchless._core.errors import InvalidProgramError
from torchless._ops.complex.rules import formula
from torchless._ops.pointwise.elementary import atan2
from torchless._ops.support.numbers import N, Number, phase
from torchless._ops.support.registry import lowers
from torchless._trace import Complex, Tensor, broadcast, check, op, same_size


@lowers("aten.complex", takes_complex=True)
def from_parts(real: Tensor, imag: Tensor) -> Complex:
    return Complex(*broadcast(real, imag))


@lowers("aten.polar", takes_complex=True)
def polar(abs: Tensor, angle: Tensor) -> Complex:
    return Complex(abs * op.Cos(angle), abs * op.Sin(angle))


@lowers("aten.view_as_complex", "aten.view_as_complex_copy", takes_complex=True)
def view_as_complex(self: Tensor) -> Complex:
    is_paired = self.ndim > 0 and same_size(self.shape[-1], 2)
    if is_paired is False:
        raise InvalidProgramError("its last dimension must have size 2")
    check(is_paired, "its last dimension must have size 2")
    return Complex.from_pairs(self)


@lowers("aten.view_as_real", "aten.view_as_real_copy", takes_complex=True)
def view_as_real(self: Complex) -> Tensor:
    return self.pairs()


@formula("real")
def real(self: Complex) -> Tensor:
    return self.real


@lowers("aten.imag", takes_complex=True)
def imag(self: Complex) -> Tensor:
    return self.imag


@lowers("torchless.with_real", takes_complex=True)
def with_real(self: Number, real: Tensor) -> Number:
    """What a write to `self.real` makes of `self`."""
    return Complex(real, self.imag) if isinstance(self, Complex) else real


@lowers("torchless.with_imag", takes_complex=True)
def with_imag(self: Complex, imag: Tensor) -> Complex:
    return Complex(self.real, imag)


@lowers("aten._neg_view", "aten._neg_view_copy", takes_complex=True)
def negative_view(self: N) -> N:
    return -self


@formula("angle")
def angle(self: Complex) -> Tensor:
    return atan2(self.imag, self.real)


@formula("sgn")
def sgn(self: Complex) -> Complex:
    return phase(self)
