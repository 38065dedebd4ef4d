"""Keeps onnxruntime's fusions away from the operands that they would mishandle, so that the rest can still fuse."""

from collections.abc import Callable

import numpy as np

from torchless._trace import Tensor, made_by, op, size_vector

_ORDINARY = 1e12
"""A matrix product absorbs three factors into one float32, which must neither overflow nor underflow."""


def fenced(tensor: Tensor) -> Tensor:
    """The same tensor, behind a Reshape that no pattern looks through."""
    if tensor.data is not None:
        return tensor
    return op.Reshape(tensor, size_vector(tensor.shape), allowzero=1, shape=tensor.shape)


def combined(operator: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor, scales: bool = False) -> Tensor:
    """`operator(left, right)`. With `scales`, it is one that a product or a convolution beside it might absorb."""
    if _adds_rank(left, right) or _adds_rank(right, left) or (scales and (_is_extreme(left) or _is_extreme(right))):
        return fenced(operator(fenced(left), fenced(right)))
    return operator(left, right)


def convolution_weight(weight: Tensor) -> Tensor:
    """A Pad before a convolution is taken for padding of the image, whichever input it feeds."""
    return fenced(weight) if made_by(weight, "Pad") or made_by(weight, "Cast") else weight


def _adds_rank(single: Tensor, other: Tensor) -> bool:
    """The fusions of GELU, SiLU and RMS norm take any one element for a scalar, and lose its dimensions."""
    return single.numel == 1 and single.ndim > other.ndim and other.data is None


def _is_extreme(factor: Tensor) -> bool:
    """Whether applying `factor` after a sum and applying it to each term can differ by more than rounding."""
    if factor.data is None or not factor.is_float:
        return False
    if factor.data.size == 1:
        return not 1 / _ORDINARY < abs(float(factor.data.item())) < _ORDINARY
    return not np.isfinite(factor.data).all()
