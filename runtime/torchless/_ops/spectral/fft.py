"""`torch.fft`: complex, real and Hermitian transforms along one dimension or several."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from torchless._core.dtypes import FLOAT32, FLOAT64, HALVES, DType
from torchless._core.errors import InvalidProgramError
from torchless._ops.spectral.dft import MAX_BY_MATRIX, dft
from torchless._ops.support.arguments import axis_of
from torchless._ops.support.numbers import Number, masked, real
from torchless._ops.support.registry import lowers
from torchless._trace import Complex, Size, Tensor, arange, as_tensor, bounds, check, larger, op, smaller, where

FORWARD = -1
INVERSE = 1
"""The sign of the exponent."""

_Lengths: TypeAlias = dict[int, Size]
"""The number of points along each axis. The last is the one that a real transform halves."""
_Transform: TypeAlias = Callable[[Number, _Lengths, int], Number]


def complex_transform(signal: Number, lengths: _Lengths, sign: int) -> Number:
    for axis, length in lengths.items():
        signal = _along(signal, axis, length, length, sign)
    return signal


def from_real(signal: Number, lengths: _Lengths, sign: int) -> Number:
    """Leaves out the half of the spectrum that mirrors the other."""
    if isinstance(signal, Complex):
        raise InvalidProgramError("it takes a real tensor")
    *others, (axis, length) = lengths.items()
    spectrum = _along(signal, axis, length, length // 2 + 1, sign)
    if bounds(length)[1] > MAX_BY_MATRIX:
        # Rounding would leave these with an imaginary part of either sign, and so with a phase of π or -π.
        is_paired = _has_mirror(spectrum, axis, length)
        spectrum = Complex(spectrum.real, masked(spectrum.imag, is_paired))
    return complex_transform(spectrum, dict(others), sign)


def to_real(spectrum: Number, lengths: _Lengths, sign: int) -> Tensor:
    """Takes half a spectrum. Each term that has a mirror image counts twice."""
    *others, (axis, length) = lengths.items()
    spectrum = complex_transform(spectrum, dict(others), sign)
    spectrum = spectrum.narrow(axis, 0, smaller(spectrum.shape[axis], length // 2 + 1))
    weights = where(_has_mirror(spectrum, axis, length), as_tensor(2, real(spectrum).dtype), 1)
    return _along(spectrum * weights, axis, length, length, sign).real


def scaled(result: Number, count: Size, power: float) -> Number:
    """`result` over `count` to the `power`."""
    if not power:
        return result
    dtype = real(result).dtype
    if isinstance(count, int):
        return result * as_tensor(max(count, 1) ** -power, dtype)
    return result * op.Pow(as_tensor(count, FLOAT64), -power).to(dtype)


def _along(signal: Number, axis: int, length: Size, count: Size, sign: int) -> Complex:
    check(length > 0, "a transform needs at least one point")
    kept = signal.narrow(axis, 0, smaller(signal.shape[axis], length))
    return dft(kept.movedim(axis, -1), larger(length, 1), count, sign).movedim(-1, axis)


def _has_mirror(spectrum: Number, axis: int, length: Size) -> Tensor:
    """False for the frequency 0, and for the highest one of an even length."""
    frequencies = arange(spectrum.shape[axis]).reshape([-1, *[1] * (spectrum.ndim - 1 - axis)])
    return (frequencies > 0) & (frequencies * 2 < length)


def _transformed(
    transform: _Transform,
    sign: int,
    self: Number,
    sizes: Sequence[Size] | None,
    dims: Sequence[int] | None,
    power: float,
) -> Number:
    if isinstance(self, Tensor) and self.dtype in HALVES:
        raise InvalidProgramError(f"it cannot take {self.dtype}")
    signal = self.to(FLOAT32) if isinstance(self, Tensor) and not self.is_float else self
    if dims is None:
        dims = range(-(self.ndim if sizes is None else len(sizes)), 0)
    axes = [axis_of(dim, self.ndim) for dim in dims]
    if len(set(axes)) < len(axes) or (axes and not self.ndim) or not (axes or transform is complex_transform):
        raise InvalidProgramError(f"it cannot transform the dimensions {list(dims)} of a {self.ndim}-d tensor")
    lengths = {axis: self.shape[axis] for axis in axes}
    if transform is to_real:
        lengths[axes[-1]] = 2 * (lengths[axes[-1]] - 1)
    lengths |= {axis: size for axis, size in zip(axes, sizes or (), strict=False) if size != -1}
    result = scaled(transform(signal, lengths, sign), math.prod(lengths.values()), power)
    return result if transform is to_real else Complex.of(result)


def _register(name: str, transform: _Transform, sign: int) -> None:
    """Registers a transform along one dimension, two, and any number. Those whose names start with i are inverses."""

    @lowers(f"aten.fft_{name}n", takes_complex=True)
    def along_any(
        self: Number, s: Sequence[Size] | None = None, dim: Sequence[int] | None = None, norm: str | None = None
    ) -> Number:
        if norm not in (None, "backward", "forward", "ortho"):
            raise InvalidProgramError(f"there is no norm {norm!r}")
        is_divided = (norm == "forward") != name.startswith("i")
        return _transformed(transform, sign, self, s, dim, 0.5 if norm == "ortho" else is_divided)

    @lowers(f"aten.fft_{name}2", takes_complex=True)
    def along_two(
        self: Number, s: Sequence[Size] | None = None, dim: Sequence[int] = (-2, -1), norm: str | None = None
    ) -> Number:
        return along_any(self, s, dim, norm)

    @lowers(f"aten.fft_{name}", takes_complex=True)
    def along_one(self: Number, n: Size | None = None, dim: int = -1, norm: str | None = None) -> Number:
        return along_any(self, None if n is None else [n], [dim], norm)


_register("fft", complex_transform, FORWARD)
_register("ifft", complex_transform, INVERSE)
_register("rfft", from_real, FORWARD)
_register("ihfft", from_real, INVERSE)
_register("irfft", to_real, INVERSE)
_register("hfft", to_real, FORWARD)


# The transforms above decompose into these. Their `normalization` is 0 for none, 1 for the root and 2 for the count.


@lowers("aten._fft_c2c", takes_complex=True)
def fft_c2c(self: Complex, dim: Sequence[int], normalization: int, forward: bool) -> Number:
    return _transformed(complex_transform, FORWARD if forward else INVERSE, self, None, dim, normalization / 2)


@lowers("aten._fft_r2c", takes_complex=True)
def fft_r2c(self: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Number:
    return _transformed(from_real if onesided else complex_transform, FORWARD, self, None, dim, normalization / 2)


@lowers("aten._fft_c2r", takes_complex=True)
def fft_c2r(self: Complex, dim: Sequence[int], normalization: int, last_dim_size: Size) -> Number:
    check(self.shape[dim[-1]] > last_dim_size // 2, "there are too few frequencies for a signal of this length")
    sizes = [*[-1] * (len(dim) - 1), last_dim_size]
    return _transformed(to_real, INVERSE, self, sizes, dim, normalization / 2)


@lowers("aten.fft_fftfreq")
def fftfreq(n: Size, d: float = 1.0, dtype: DType | None = None, *_placement: object) -> Tensor:
    steps = arange(n)
    return _frequencies(where(steps * 2 < n, steps, steps - n), n, d, dtype)


@lowers("aten.fft_rfftfreq")
def rfftfreq(n: Size, d: float = 1.0, dtype: DType | None = None, *_placement: object) -> Tensor:
    return _frequencies(arange(n // 2 + 1), n, d, dtype)


def _frequencies(steps: Tensor, count: Size, spacing: float, dtype: DType | None) -> Tensor:
    return (steps.to(FLOAT64) / (as_tensor(count, FLOAT64) * spacing)).to(dtype or FLOAT32)
