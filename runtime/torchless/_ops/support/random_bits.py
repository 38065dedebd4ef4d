"""Random bits, and the uniform and exponential values that are made from them.

onnxruntime 1.32 has no RandomUniform or RandomNormal from opset 22 on. Dropout does run, but its streams for
successive calls start almost alike, so it only supplies a key. The bits are SplitMix64's: a hash of key and position.
"""

import math
from collections.abc import Sequence

import numpy as np

from torchless._core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, epsilon
from torchless._trace import Size, Tensor, arange, as_tensor, matmul, op

_UINT64: DType = np.dtype(np.uint64)
_KEY_BITS = 63
_STRIDE = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def random_bits(shape: Sequence[Size], count: int) -> Tensor:
    """Int64 values of `count` random bits, up to 64. Every node draws afresh on every call."""
    state = (arange(math.prod(shape)) * _STRIDE + _key()).to(_UINT64)
    for shift, factor in _ROUNDS:
        state = (state ^ op.BitShift(state, shift, direction="RIGHT")) * factor
    return op.BitShift(state, 64 - count, direction="RIGHT").to(INT64).reshape(shape)


def unit_uniform(shape: Sequence[Size], dtype: DType = FLOAT64) -> Tensor:
    """Values in [0, 1), with as many bits as `dtype` holds exactly, so that none rounds to 1."""
    spacing = epsilon(dtype) / 2
    bits = random_bits(shape, round(-math.log2(spacing)))
    return (bits.to(FLOAT64 if dtype == FLOAT64 else FLOAT32) * spacing).to(dtype)


def unit_exponential(shape: Sequence[Size], dtype: DType = FLOAT64) -> Tensor:
    """Finite values that are not negative, and in float64 never 0."""
    return -op.Log(((random_bits(shape, 52).to(FLOAT64) + 0.5) * 2.0**-52).to(dtype))


def _key() -> Tensor:
    """A random int64, whose bits are the mask of a Dropout."""
    ones = as_tensor(np.ones((1, _KEY_BITS)), FLOAT32)
    _, mask = op.several("Dropout", ones, 0.5, as_tensor(True, BOOL), shapes=[None, None])
    return matmul(mask.to(INT64), as_tensor(1 << np.arange(_KEY_BITS)[:, None], INT64)).reshape([])
