"""Dropout. A model exported in training mode keeps dropping values, as it would in PyTorch."""

import math
from collections.abc import Sequence

from torchless._core.dtypes import BOOL, FLOAT32
from torchless._ops.support.promotion import common
from torchless._ops.support.random_bits import unit_uniform
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, full, where

_SELU_SATURATION = -1.7580993408473766


@lowers("aten.dropout")
def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return _drop_to_zero(input, _keep_mask(input.shape, p), p) if train and p else input


@lowers("aten.feature_dropout")
def feature_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return _drop_to_zero(input, _keep_mask(_channel_mask_shape(input), p), p) if train and p else input


@lowers("aten.alpha_dropout")
def alpha_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return _drop_to_saturation(input, _keep_mask(input.shape, p), p) if train and p else input


@lowers("aten.feature_alpha_dropout")
def feature_alpha_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return _drop_to_saturation(input, _keep_mask(_channel_mask_shape(input), p), p) if train and p else input


@lowers("aten.native_dropout")
def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return input, full(input.shape, True, BOOL)
    kept = _keep_mask(input.shape, p)
    return _drop_to_zero(input, kept, p), kept


def _keep_mask(shape: Sequence[Size], p: float) -> Tensor:
    """A random mask that is false with probability `p`."""
    return unit_uniform(shape, FLOAT32) >= p


def _channel_mask_shape(input: Tensor) -> list[Size]:
    return [*input.shape[:2], *[1] * (input.ndim - 2)]


def _drop_to_zero(input: Tensor, kept: Tensor, p: float) -> Tensor:
    return input * (kept.to(input.dtype) * (0 if p == 1 else 1 / (1 - p)))


@common("input").wrap
def _drop_to_saturation(input: Tensor, kept: Tensor, p: float) -> Tensor:
    """Drops to the value that SELU tends to, then restores a mean of 0 and a variance of 1."""
    if p == 1:
        return input * 0
    scale = 1 / math.sqrt((1 - p) * (1 + p * _SELU_SATURATION**2))
    return (where(kept, input, _SELU_SATURATION) - p * _SELU_SATURATION) * scale
