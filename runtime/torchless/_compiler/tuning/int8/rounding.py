"""How activations are rounded to 8 bits with a scale that the samples have fixed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchless._compiler.tuning.int8.calibration import Channels
from torchless._compiler.tuning.int8.layers import Layer
from torchless._compiler.tuning.int8.levels import TINY
from torchless._core.dtypes import FLOAT32, Array

_LEAST_POSITIONS = 500
"""A smaller map's channels each stand for some object, which the samples may just not have. They get no factors."""


class Rounding(NamedTuple):
    """A level stands for `(level - zero_point) * scale * factor`, where each channel has a factor of its own."""

    scale: np.float32
    zero_point: np.uint8
    factors: Array

    @classmethod
    def of(cls, channels: Channels, factors: Array, margin: float = 1.0) -> "Rounding":
        lows, highs = _ranges(channels)
        low = min(float((lows / factors).min()), 0) * margin
        high = max(float((highs / factors).max()), 0) * margin
        scale = max((high - low) / 255, float(TINY))
        return cls(np.float32(scale), np.uint8(round(-low / scale)), factors)


def smoothing_factors(tensors: Sequence[Channels], readers: Sequence[Layer]) -> Array:
    """What to divide each channel by, so that a loud one does not leave the others only a few levels.

    The readers' weights are multiplied by the same, and then have that trouble themselves. So the two share it, as in
    SmoothQuant. A depthwise convolution has a scale for each channel, and takes no share.
    """
    is_of_maps = not readers or readers[0].is_convolution
    if is_of_maps and min(each.positions for each in tensors) < _LEAST_POSITIONS:
        return np.ones(len(tensors[0].low), FLOAT32)
    magnitudes = np.max([_relative(np.abs(_ranges(each)).max(axis=0)) for each in tensors], axis=0)
    weights = [_relative(layer.largest_by_input()) for layer in readers if not layer.is_depthwise]
    largest = np.max(weights, axis=0) if weights else np.ones(1)
    return np.asarray(np.sqrt(magnitudes / np.maximum(largest, np.median(largest))), FLOAT32)


def _ranges(channels: Channels) -> tuple[Array, Array]:
    """No channel is taken to be quieter than the median, since the samples may just not have woken it."""
    return np.minimum(channels.low, _typical(channels.low)), np.maximum(channels.high, _typical(channels.high))


def _typical(extremes: Array) -> float:
    """After a ReLU, most channels may have been zero on every sample. They say nothing of how loud a woken one is."""
    woken = extremes[extremes != 0]
    return float(np.median(woken)) if woken.size else 0.0


def _relative(sizes: Array) -> Array:
    return np.asarray(np.maximum(sizes / max(sizes.max(), TINY), 1e-6))
