"""Resizes, crops and normalises an image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchless_service._errors import BodyTooLargeError
from torchless_service._tasks.images.decoding import MAX_PIXELS
from torchless_service._tasks.signature import Array

if TYPE_CHECKING:
    from PIL.Image import Image


class Extent(NamedTuple):
    height: int
    width: int


@dataclass(frozen=True)
class Preprocessing:
    resize: Extent | int | None
    """A number is the length of the shorter side, with the proportions kept."""
    resample: int
    """One of Pillow's filters."""
    crops: Sequence[Extent]
    scale: float
    mean: Sequence[float]
    std: Sequence[float]
    flips_channels: bool = False
    rounds_crop_to_even: bool = False
    """When a crop cannot be centred, transformers rounds its corner down, and torchvision to an even number."""

    @property
    def extent(self) -> Extent | None:
        """That of the result, or None if it depends on the image."""
        if self.crops:
            return self.crops[-1]
        return self.resize if isinstance(self.resize, Extent) else None

    def apply(self, image: Image) -> Array:
        """Returns float32[channels, height, width]."""
        if self.resize is not None:
            resized = self._resized_extent(image, self.resize)
            image = image.resize((resized.width, resized.height), self.resample)
        for crop in self.crops:
            left = self._corner(image.width - crop.width)
            top = self._corner(image.height - crop.height)
            image = image.crop((left, top, left + crop.width, top + crop.height))  # black where it overhangs
        pixels = np.atleast_3d(np.asarray(image, np.float32))
        pixels = (pixels * np.float32(self.scale) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        channels: Array = pixels.transpose(2, 0, 1)
        return channels[::-1] if self.flips_channels else channels

    def _corner(self, excess: int) -> int:
        return round(excess / 2) if self.rounds_crop_to_even else excess // 2

    @staticmethod
    def _resized_extent(image: Image, resize: Extent | int) -> Extent:
        if isinstance(resize, Extent):
            return resize
        longer = int(resize * max(image.size) / min(image.size))
        if longer * resize > MAX_PIXELS:
            size = f"{image.width} by {image.height}"
            raise BodyTooLargeError(f"the image is {size}, which is too long and narrow to scale for this model")
        return Extent(longer, resize) if image.width <= image.height else Extent(resize, longer)
