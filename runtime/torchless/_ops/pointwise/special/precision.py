"""A decorator that computes in float64, which leaves room for the cancellation in a series."""

import functools
from collections.abc import Callable
from typing import Any

from torchless._core.dtypes import FLOAT64
from torchless._trace import Tensor


def in_float64(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Gives `function` its tensors, which share a floating-point dtype, as float64, and rounds its result back."""

    def widened(value: Any) -> Any:
        return value.to(FLOAT64) if isinstance(value, Tensor) else value

    @functools.wraps(function)
    def wrapper(*args: Any) -> Tensor:
        dtype = next(value.dtype for value in args if isinstance(value, Tensor))
        return function(*map(widened, args)).to(dtype)

    return wrapper
