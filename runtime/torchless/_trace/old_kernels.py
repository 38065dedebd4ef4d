"""Other spellings for the kernels that onnxruntime 1.24 gets wrong. Its OpenVINO build is no newer than that.

Each takes an operator's inputs and attributes, and gives its result, or None if the kernel is right for them.
"""

import functools
from collections.abc import Callable
from typing import Any

from torchless._core.dtypes import BOOL, INT64, UINT8
from torchless._core.machine import IS_OLD_ONNXRUNTIME
from torchless._trace.context import current
from torchless._trace.tensor import Tensor


def _where(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return current().emit("Where", [condition, chosen, otherwise])[0]


# These four misorder int64 values that differ in bit 31.
def _max(*inputs: Tensor, **_: Any) -> Tensor | None:
    return functools.reduce(lambda a, b: _where(a > b, a, b), inputs) if inputs[0].dtype == INT64 else None


def _min(*inputs: Tensor, **_: Any) -> Tensor | None:
    return functools.reduce(lambda a, b: _where(a < b, a, b), inputs) if inputs[0].dtype == INT64 else None


def _clip(input: Tensor, low: Tensor | None = None, high: Tensor | None = None, **_: Any) -> Tensor | None:
    raised = _max(input) if low is None else _max(input, low)
    return raised if raised is None or high is None else _min(raised, high)


def _sign(input: Tensor, **_: Any) -> Tensor | None:
    return (input > 0).to(INT64) - (input < 0).to(INT64) if input.dtype == INT64 else None


def _erf(input: Tensor, **_: Any) -> Tensor:
    """The old kernel gives 1 for NaN."""
    return _where(current().emit("IsNaN", [input])[0], input, current().emit("Erf", [input])[0])


def _mod(input: Tensor, divisor: Tensor, fmod: bool = False, **_: Any) -> Tensor | None:
    """With `fmod`, the old kernel computes int64 in float64, which loses bits."""
    if input.dtype != INT64 or not fmod:
        return None
    (rest,) = current().emit("Mod", [input, divisor])
    return _where(~rest.eq(0) & ~(input < 0).eq(divisor < 0), rest - divisor, rest)


def _reduce_min(input: Tensor, *axes: Tensor | None, shapes: Any, **attributes: Any) -> Tensor | None:
    """The old kernel gives 0 as the minimum of no integers, which would make `all` of nothing false."""
    if input.dtype == UINT8 and 0 in input.shape:
        return current().emit("ReduceMax", [input, *axes], attributes, shapes)[0] + 255
    source = current().made_by(input, "Cast")
    if input.dtype != UINT8 or not source or source[0].dtype != BOOL:
        return None
    return current().emit("ReduceMax", [(~source[0]).to(UINT8), *axes], attributes, shapes)[0].eq(0).to(UINT8)


REPAIRS: dict[str, Callable[..., Tensor | None]] = (
    {"Max": _max, "Min": _min, "Clip": _clip, "Sign": _sign, "Erf": _erf, "Mod": _mod, "ReduceMin": _reduce_min}
    if IS_OLD_ONNXRUNTIME
    else {}
)
