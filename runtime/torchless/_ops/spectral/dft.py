"""The discrete Fourier transform along the last dimension, of any length.

A short one is a product with a matrix, which onnxruntime does many times faster than its own DFT. A long one is split
into short ones. Its DFT is left with long lengths that are prime or vary, in float64, since in float32 it loses digits.
"""

import math

import numpy as np

from torchless._core.dtypes import FLOAT64, INT64, DType
from torchless._ops.support.numbers import Number, in_precision, padded, parts, product, real
from torchless._trace import Complex, Size, arange, as_tensor, bounds, branch, larger, matmul, op, where

MAX_BY_MATRIX = 1024


def dft(signal: Number, length: Size, count: Size, sign: int) -> Complex:
    """The first `count` terms of the transform of `length` points, unscaled. `sign` is that of the exponent.

    The signal may be shorter than `length`, and then counts as padded with zeros.
    """
    if bounds(length)[1] <= MAX_BY_MATRIX:
        return _by_matrix(signal, length, count, sign)
    if isinstance(length, int):
        factor = next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)
        if factor == 1:
            return _by_kernel(signal, length, count, sign)
        return _in_two_steps(signal, factor, length // factor, sign).narrow(-1, 0, count)
    is_short = (as_tensor(length, INT64) <= MAX_BY_MATRIX) | as_tensor(real(signal).numel, INT64).eq(0)
    results = branch(
        is_short,
        lambda: parts(_by_matrix(signal, length, count, sign)),
        lambda: parts(_by_kernel(signal, length, count, sign)),
    )
    return Complex(*results).with_shape([*signal.shape[:-1], count])


def roots_of_unity(rows: Size, columns: Size, length: Size, sign: int, dtype: DType) -> Complex:
    """The matrix of `exp(sign * 2πi * row * column / length)`. It is exact at every quarter turn."""
    if isinstance(rows, int) and isinstance(columns, int) and isinstance(length, int):
        steps = np.arange(length)
        circle = np.exp(sign * 2j * np.pi * steps / length)
        circle = np.where(steps * 4 % length == 0, np.round(circle), circle)
        matrix = circle[np.outer(np.arange(rows), np.arange(columns)) % length]
        return Complex(as_tensor(matrix.real, dtype), as_tensor(matrix.imag, dtype))
    length = larger(length, 1)  # a length of 0 fails the call, but must not divide meanwhile
    turns = arange(length).to(FLOAT64) / as_tensor(length, FLOAT64)
    is_exact = op.Mod(arange(length) * 4, length).eq(0)
    points = Complex(op.Cos(turns * math.tau), op.Sin(turns * (sign * math.tau)))
    points = points.map(lambda part: where(is_exact, op.Round(part), part).to(dtype))
    return points.take(0, op.Mod(arange(rows).unsqueeze(1) * arange(columns), length))


def _by_matrix(signal: Number, length: Size, count: Size, sign: int) -> Complex:
    matrix = roots_of_unity(signal.shape[-1], count, length, sign, real(signal).dtype)
    rows = signal.unsqueeze(0) if signal.ndim == 1 else signal
    result = product(rows, matrix) if isinstance(rows, Complex) else matrix.map(lambda part: matmul(rows, part))
    return result.reshape([*signal.shape[:-1], count])


def _in_two_steps(signal: Number, rows: int, columns: int, sign: int) -> Complex:
    """Cooley and Tukey's split: the signal as a matrix is transformed along one side, turned, and along the other."""
    batch = signal.shape[:-1]
    grid = _padded_to(signal, rows * columns).reshape([*batch, rows, columns]).transpose(-1, -2)
    turned = dft(grid, rows, rows, sign) * roots_of_unity(columns, rows, rows * columns, sign, real(signal).dtype)
    return dft(turned.transpose(-1, -2), columns, columns, sign).transpose(-1, -2).reshape([*batch, rows * columns])


def _by_kernel(signal: Number, length: Size, count: Size, sign: int) -> Complex:
    batch = signal.shape[:-1]
    points = Complex.of(_padded_to(signal, length).reshape([math.prod(batch), length]))
    points = in_precision(points if sign < 0 else points.conj(), FLOAT64)
    pairs = points.pairs()
    result = Complex.from_pairs(op.DFT(pairs, shape=pairs.shape)).narrow(-1, 0, count)
    return in_precision(result if sign < 0 else result.conj(), signal.dtype).reshape([*batch, count])


def _padded_to(signal: Number, length: Size) -> Number:
    return padded(signal, -1, 0, length - signal.shape[-1])
