"""The window functions of signal processing, such as Hann's. The length is fixed at export, so each is a constant."""

from collections.abc import Callable

import numpy as np

from torchless._core.dtypes import FLOAT32, Array, DType
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, as_tensor, static


def _window(symmetric: Callable[[int], Array], length: Size, periodic: bool, dtype: DType | None) -> Tensor:
    count = static(length)
    # A periodic window is a symmetric one that is one longer, without its last value.
    values = symmetric(count + periodic)[:count] if count > 1 else np.ones(count)
    return as_tensor(values, dtype or FLOAT32)


def _register(name: str, symmetric: Callable[[int], Array]) -> None:
    @lowers(f"aten.{name}_window.periodic")
    def window(window_length: Size, periodic: bool, dtype: DType | None = None, *_placement: object) -> Tensor:
        return _window(symmetric, window_length, periodic, dtype)

    @lowers(f"aten.{name}_window")
    def periodic_window(window_length: Size, dtype: DType | None = None, *_placement: object) -> Tensor:
        return _window(symmetric, window_length, True, dtype)


_register("bartlett", np.bartlett)
_register("blackman", np.blackman)
_register("hamming", np.hamming)
_register("hann", np.hanning)
_register("kaiser", lambda count: np.kaiser(count, 12.0))


@lowers("aten.hamming_window.periodic_alpha_beta")
def hamming_window(
    window_length: Size, periodic: bool, alpha: float, beta: float, dtype: DType | None = None, *_placement: object
) -> Tensor:
    return _window(lambda n: alpha - beta * np.cos(np.linspace(0, 2 * np.pi, n)), window_length, periodic, dtype)


@lowers("aten.hamming_window.periodic_alpha")
def hamming_window_alpha(
    window_length: Size, periodic: bool, alpha: float, dtype: DType | None = None, *_placement: object
) -> Tensor:
    return hamming_window(window_length, periodic, alpha, 0.46, dtype)


@lowers("aten.kaiser_window.beta")
def kaiser_window(
    window_length: Size, periodic: bool, beta: float, dtype: DType | None = None, *_placement: object
) -> Tensor:
    return _window(lambda count: np.kaiser(count, beta), window_length, periodic, dtype)
