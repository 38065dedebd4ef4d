"""The short-time Fourier transform and its inverse."""

import math

from torchless._core.dtypes import FLOAT32
from torchless._core.errors import InvalidProgramError
from torchless._ops.nn.convolution import conv
from torchless._ops.shape.padding import pad
from torchless._ops.spectral.dft import MAX_BY_MATRIX, roots_of_unity
from torchless._ops.spectral.fft import FORWARD, INVERSE, complex_transform, from_real, scaled, to_real
from torchless._ops.support.numbers import Number, in_precision, magnitude, padded, partwise, real, total
from torchless._ops.support.registry import lowers
from torchless._trace import Complex, Size, Tensor, arange, check, full, larger, same_size, smaller, static

_LEAST_ENVELOPE = 1e-11


@lowers("aten.stft", takes_complex=True)
def stft(
    self: Number,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Number | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Number:
    hop = _hop(n_fft, hop_length)
    width = n_fft if win_length is None else win_length
    if align_to_window:
        margin = (n_fft - width) // 2
        self = padded(self, -1, margin, margin)
    check(self.shape[-1] >= n_fft, "the signal is shorter than n_fft")
    weights = _window(window, width, n_fft, self)
    is_complex = isinstance(self, Complex) or isinstance(weights, Complex)
    is_half = not is_complex if onesided is None else onesided
    if not is_complex and self.dtype == FLOAT32 and n_fft <= MAX_BY_MATRIX:
        spectrum: Number = _by_convolution(real(self), real(weights), hop, n_fft // 2 + 1 if is_half else n_fft)
    else:
        frames = _windowed(partwise(lambda part: _frames(part, n_fft, hop), self), weights)
        transform = from_real if is_half else complex_transform
        spectrum = transform(frames, {frames.ndim - 1: n_fft}, FORWARD).transpose(-1, -2)
    result = Complex.of(scaled(spectrum, n_fft, 0.5 if normalized else 0))
    return result if (is_complex if return_complex is None else return_complex) else result.pairs()


@lowers("aten.stft.center", takes_complex=True)
def centered_stft(
    self: Number,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Number | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Number:
    if center:
        self = partwise(lambda part: pad(part.unsqueeze(0), [n_fft // 2] * 2, pad_mode).squeeze(0), self)
    return stft(self, n_fft, hop_length, win_length, window, normalized, onesided, return_complex, align_to_window)


@lowers("aten.istft", takes_complex=True)
def istft(
    self: Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Number | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Number:
    hop = _hop(n_fft, hop_length)
    weights = _window(window, n_fft if win_length is None else win_length, n_fft, self)
    num_frames = self.shape[-1]
    is_half = self.shape[-2] != n_fft if onesided is None else onesided
    check(same_size(self.shape[-2], n_fft // 2 + 1 if is_half else n_fft), "the frequencies do not fit n_fft")
    transform = complex_transform if return_complex else to_real
    frames = scaled(transform(self.transpose(-1, -2), {self.ndim - 1: n_fft}, INVERSE), n_fft, 0.5 if normalized else 1)
    signal = partwise(lambda part: _overlapped(part, hop), _windowed(frames, weights))
    squares = _windowed(weights, weights).expand([num_frames, n_fft])
    envelope = partwise(lambda part: _overlapped(part, hop), squares)

    start = n_fft // 2 if center else 0
    whole = n_fft + hop * (num_frames - 1)
    count = whole - 2 * start if length is None else smaller(length, whole - start)
    envelope = envelope.narrow(-1, start, count)
    check(magnitude(envelope) >= _LEAST_ENVELOPE, "the windows do not overlap enough to be inverted")
    signal = signal.narrow(-1, start, count)
    result = Complex.of(signal) / envelope if isinstance(envelope, Complex) else signal / envelope
    return result if length is None else padded(result, -1, 0, length - count)


def _hop(n_fft: int, hop_length: int | None) -> int:
    hop = n_fft // 4 if hop_length is None else hop_length
    if n_fft <= 0 or hop <= 0:
        raise InvalidProgramError("n_fft and hop_length must be positive")
    return hop


def _window(window: Number | None, width: int, n_fft: int, signal: Number) -> Number:
    """The window in the middle of `n_fft` points."""
    if window is None:
        window = full([width], 1, real(signal).dtype)
    if window.shape != (width,) or not 0 < width <= n_fft:
        raise InvalidProgramError("the window must have win_length points, and at most n_fft")
    before = (n_fft - width) // 2
    return padded(in_precision(window, signal.dtype), 0, before, n_fft - width - before)


def _windowed(frames: Number, window: Number) -> Number:
    return window * frames if isinstance(window, Complex) else frames * window


def _by_convolution(signal: Tensor, window: Tensor, hop: int, count: int) -> Complex:
    """The first `count` frequencies of each frame. Each is a filter, so the frames are never copied out."""
    width = static(window.shape[0])
    filters = roots_of_unity(count, width, width, FORWARD, FLOAT32) * window
    signal = padded(signal, -1, 0, larger(width - signal.shape[-1], 0))  # too short a signal fails the call
    rows = signal.reshape([math.prod(signal.shape[:-1]), 1, signal.shape[-1]])
    spectrum = filters.map(lambda part: conv(rows, part.unsqueeze(1), None, [hop]))
    return spectrum.reshape([*signal.shape[:-1], *spectrum.shape[1:]])


def _frames(signal: Tensor, width: int, hop: int) -> Tensor:
    """Each run of `width` samples, `hop` apart. They are gathered in the largest blocks that both are made of."""
    count = larger(signal.shape[-1] - width, 0) // hop + 1
    block = math.gcd(width, hop)
    used = width + (count - 1) * hop
    signal = padded(signal, -1, 0, larger(width - signal.shape[-1], 0))  # too short a signal fails the call
    blocks = signal.narrow(-1, 0, used).reshape([*signal.shape[:-1], used // block, block])
    positions = arange(count, 0, hop // block).unsqueeze(1) + arange(width // block)
    return blocks.take(-2, positions).reshape([*signal.shape[:-1], count, width])


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """The sum of the frames, each `hop` samples later than the one before.

    A frame is cut into pieces of `hop` samples, with one row for each piece. Reading the rows with one column less than
    they were written with moves each row one column further than the row above.
    """
    *batch, count, width = frames.shape
    pieces = (width + hop - 1) // hop
    rows = padded(frames, -1, 0, pieces * hop - width).reshape([*batch, count, pieces, hop]).transpose(-2, -3)
    flat = padded(rows, -2, 0, pieces).reshape([*batch, pieces * (count + pieces), hop])
    columns = count + pieces - 1
    moved = flat.narrow(-2, 0, pieces * columns).reshape([*batch, pieces, columns * hop])
    return total(moved, -2)
