"""Reads the `pretrained_cfg` in a timm model's `config.json`, as timm's transform for evaluation does."""

from typing import Any, Literal

import msgspec

from torchless_service._host.assets import AssetError
from torchless_service._tasks.images.preprocessing import Extent, Preprocessing
from torchless_service._tasks.images.processors import Fraction, Side, per_channel

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}


class _Settings(msgspec.Struct):
    """Its other keys describe the network and its training."""

    input_size: tuple[Side, Side, Side] = (3, 224, 224)
    test_input_size: tuple[Side, Side, Side] | None = None
    crop_pct: Fraction | None = None
    test_crop_pct: Fraction | None = None
    crop_mode: Literal["center", "squash"] | None = None
    interpolation: str = "bicubic"
    mean: list[float] = msgspec.field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: list[float] = msgspec.field(default_factory=lambda: [0.229, 0.224, 0.225])


def read_pretrained_cfg(given: dict[str, Any], channels: int, program_height: int | None) -> Preprocessing:
    """The size for testing is used only if the program was exported at it. Raises AssetError."""
    try:
        settings = msgspec.convert(given, _Settings)
    except msgspec.ValidationError as error:
        raise AssetError(f"pretrained_cfg in config.json has a setting that is not implemented: {error}") from error
    if settings.interpolation not in _FILTERS:
        raise AssetError(f"the interpolation {settings.interpolation[:80]!r} of pretrained_cfg is not implemented")
    crop = Extent(*settings.input_size[1:])
    fraction = settings.crop_pct or 0.875
    if settings.test_input_size and program_height == settings.test_input_size[1] != crop.height:
        crop = Extent(*settings.test_input_size[1:])
        fraction = settings.test_crop_pct or fraction
    scaled = Extent(int(crop.height / fraction), int(crop.width / fraction))
    is_squashed = settings.crop_mode == "squash"
    if fraction > 1 or not (is_squashed or scaled.height == scaled.width):
        raise AssetError(
            "pretrained_cfg asks for a crop that is not square or is past the image, which is not implemented"
        )
    mean = per_channel(settings.mean, channels, "mean")
    std = per_channel(settings.std, channels, "std")
    resize = scaled if is_squashed else scaled.height
    return Preprocessing(resize, _FILTERS[settings.interpolation], [crop], 1 / 255, mean, std, rounds_crop_to_even=True)
