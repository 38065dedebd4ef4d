"""Finds the dtypes and ranks for which a method is compiled at load, since its file may not record them."""

from collections.abc import Sequence

import numpy as np

from torchless._compiler.straight.assumptions import Example
from torchless._core.dtypes import FLOAT32, INT64
from torchless._core.signature import Signature, Value

_IMAGES = Example(FLOAT32, (2, 3, 224, 224), is_guess=True)
_TOKENS = Example(INT64, (2, 16), is_guess=True)
_ROWS = Example(FLOAT32, (2, 16), is_guess=True)
_FIRST_LAYERS = {
    "aten::embedding": _TOKENS,
    "aten::_convolution": _IMAGES,
    "aten::conv2d": _IMAGES,
    "prepacked::conv2d_clamp_run": _IMAGES,
    "aten::linear": _ROWS,
    "prepacked::linear_clamp_run": _ROWS,
}


def of_call(inputs: Sequence[Value]) -> list[Example] | None:
    """None unless all inputs are tensors with elements."""
    tensors = [value for value in inputs if isinstance(value, np.ndarray) and value.size]
    return [Example(tensor.dtype, tensor.shape) for tensor in tensors] if len(tensors) == len(inputs) else None


def guessed(signature: Signature) -> list[Example] | None:
    """What the method's first layer takes. A wrong guess costs only time, since other types compile again."""
    layers = (name.partition(".")[0] for name in signature.operators)  # in the order in which they are first called
    example = next((_FIRST_LAYERS[name] for name in layers if name in _FIRST_LAYERS), None)
    if example is None or (len(signature.inputs) > 1 and example is not _TOKENS):
        return None
    return [Example(*example) for _ in signature.inputs]
