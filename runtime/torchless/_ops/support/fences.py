"""Fences that hide an operand from onnxruntime's fusions where they would mishandle it. The rest can still fuse."""

from collections.abc import Callable

import numpy as np

from torchless._trace import Tensor, made_by, op, size_vector

_LARGEST_SAFE_FACTOR = 1e12
"""A fused matrix product multiplies three factors into one float32, which must neither overflow nor underflow."""


def fenced(tensor: Tensor) -> Tensor:
    """The same tensor, behind a Reshape that no pattern looks through."""
    if tensor.data is not None:
        return tensor
    return op.Reshape(tensor, size_vector(tensor.shape), allowzero=1, shape=tensor.shape)


def fusion_safe(
    operator: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor, scales: bool = False
) -> Tensor:
    """`operator(left, right)`, fenced if a fusion would get it wrong.

    `scales` marks a multiplication or division, which a matrix product or a convolution beside it might absorb.
    """
    changes_rank = _adds_rank(left, right) or _adds_rank(right, left)
    if changes_rank or (scales and (_is_extreme(left) or _is_extreme(right))):
        return fenced(operator(fenced(left), fenced(right)))
    return operator(left, right)


def convolution_weight(weight: Tensor) -> Tensor:
    """The weight, fenced if it may come from a Pad, which onnxruntime would take for padding of the image."""
    return fenced(weight) if made_by(weight, "Pad") or made_by(weight, "Cast") else weight


def _adds_rank(single: Tensor, other: Tensor) -> bool:
    """Whether `single` has one element, but more dimensions than `other`.

    The fusions of GELU, SiLU and RMS norm take any one element for a scalar, and lose its dimensions.
    """
    return single.numel == 1 and single.ndim > other.ndim and other.data is None


def _is_extreme(factor: Tensor) -> bool:
    """Whether applying `factor` after a sum and applying it to each term can differ by more than rounding."""
    if factor.data is None or not factor.is_float:
        return False
    if factor.data.size == 1:
        return not 1 / _LARGEST_SAFE_FACTOR < abs(float(factor.data.item())) < _LARGEST_SAFE_FACTOR
    return not np.isfinite(factor.data).all()
