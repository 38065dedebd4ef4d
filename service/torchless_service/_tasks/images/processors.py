"""Reads `preprocessor_config.json` as transformers' image processors do. Each class has defaults of its own."""

import re
from typing import Annotated, Any

import msgspec

from torchless_service._host.assets import AssetError, Assets
from torchless_service._tasks.images.preprocessing import Extent, Preprocessing

FILE = "preprocessor_config.json"

Side = Annotated[int, msgspec.Meta(ge=1, le=8000)]
Fraction = Annotated[float, msgspec.Meta(ge=0.1, le=2)]
# A list, since msgspec 0.23 crashes on a union of a bounded number and a tuple.
_Size = Side | list[Side] | dict[str, Side | None]

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_BY_SHORTER_SIDE = {"default_to_square": False, "do_center_crop": True}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"resample": 2},
    "beit": {},
    "siglip": {"size": {"height": 224, "width": 224}, "default_to_square": False},
    "deit": {"size": 256, "do_center_crop": True},
    "pvt": _IMAGENET,
    "segformer": _IMAGENET | {"size": 512, "resample": 2},
    "bit": _BY_SHORTER_SIDE | _CLIP,
    "clip": _BY_SHORTER_SIDE | _CLIP,
    "levit": _BY_SHORTER_SIDE | _IMAGENET,
    "poolformer": _BY_SHORTER_SIDE | _IMAGENET | {"crop_pct": 0.9},
    "mobilenetv1": _BY_SHORTER_SIDE | {"size": 256, "resample": 2},
    "mobilenetv2": _BY_SHORTER_SIDE | {"size": 256, "resample": 2},
    "mobilevit": _BY_SHORTER_SIDE | {"crop_size": 256, "do_normalize": False, "do_flip_channel_order": True},
    "convnext": {"size": 384, "default_to_square": False, "crop_pct": 224 / 256},
    "efficientnet": {"size": 346, "crop_size": 289, "rescale_offset": False, "include_top": True},
}
_KIND_OF_MODEL = {
    **dict.fromkeys("resnet regnet cvt convnextv2".split(), "convnext"),
    **dict.fromkeys("swin swinv2 vit_msn".split(), "vit"),
    **dict.fromkeys("dinov2 focalnet".split(), "bit"),
}
_OWN_SETTINGS = ("crop_pct", "do_flip_channel_order", "rescale_offset", "include_top")
"""A class has one of these only if its defaults name it."""
_WITHOUT_EFFECT = """image_processor_type feature_extractor_type processor_class _processor_class _valid_processor_keys
    transformers_version do_convert_rgb do_reduce_labels reduce_labels return_tensors device disable_grouping""".split()


class _Settings(msgspec.Struct):
    do_resize: bool = True
    size: _Size = 224
    default_to_square: bool = True
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] = 3
    do_center_crop: bool = False
    crop_size: _Size = 224
    do_rescale: bool = True
    rescale_factor: Annotated[float, msgspec.Meta(gt=0)] = 1 / 255
    do_normalize: bool = True
    image_mean: float | list[float] = 0.5
    image_std: float | list[float] = 0.5
    data_format: Annotated[str, msgspec.Meta(pattern="^channels_first$")] = "channels_first"
    crop_pct: Fraction = 1.0
    do_flip_channel_order: bool = False
    rescale_offset: bool = False
    include_top: bool = False


def read_processor(assets: Assets, model_type: str | None, channels: int) -> Preprocessing:
    """Raises AssetError for a class or a setting that is not implemented."""
    given = {key: value for key, value in assets.json(FILE).items() if value is not None}
    kind = _kind(given, model_type)
    defaults = _DEFAULTS[kind]
    known = {*_Settings.__struct_fields__, *_WITHOUT_EFFECT} - {key for key in _OWN_SETTINGS if key not in defaults}
    unknown = [key for key, value in given.items() if key not in known and value is not False]
    if unknown:
        raise AssetError(f"{FILE} sets {unknown[0][:80]!r}, which is not implemented for the processor of {kind}")
    try:
        settings = msgspec.convert(defaults | given, _Settings)
    except msgspec.ValidationError as error:
        raise AssetError(f"{FILE} is not as expected: {error}") from error
    resize, crops = _resizing(kind, settings) if settings.do_resize else (None, [])
    if settings.do_center_crop:
        crops.append(_extent(settings.crop_size, "crop_size"))
    mean = per_channel(settings.image_mean if settings.do_normalize else 0.0, channels, "image_mean")
    std = per_channel(settings.image_std if settings.do_normalize else 1.0, channels, "image_std")
    if settings.rescale_offset and settings.do_rescale:
        mean = [value + 1 for value in mean]
    if settings.include_top:  # EfficientNet divides by the deviation a second time
        again = per_channel(settings.image_std, channels, "image_std")
        std = [first * second for first, second in zip(std, again, strict=True)]
    scale = settings.rescale_factor if settings.do_rescale else 1.0
    return Preprocessing(resize, settings.resample, crops, scale, mean, std, settings.do_flip_channel_order)


def per_channel(values: float | list[float], channels: int, name: str) -> list[float]:
    if isinstance(values, float):
        return [values] * channels
    if len(values) != channels:
        raise AssetError(f"{name} has {len(values)} numbers, but the program takes {channels} channels")
    return values


def _kind(given: dict[str, Any], model_type: str | None) -> str:
    """A file that names no class and lies beside no `model_type` is read as ViT's, which has no steps of its own."""
    named = given.get("image_processor_type") or given.get("feature_extractor_type")
    if named is None:
        named = _KIND_OF_MODEL.get(model_type or "", model_type or "vit")
    kind = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$|_", "", str(named)).lower()
    if kind not in _DEFAULTS:
        raise AssetError(
            f"{FILE} is for {str(named)[:80]!r}, and the processors implemented are {', '.join(_DEFAULTS)}"
        )
    return kind


def _resizing(kind: str, settings: _Settings) -> tuple[Extent | int, list[Extent]]:
    """The size to scale to, and any crop that is part of the class's resizing."""
    size = _size(settings.size, settings.default_to_square)
    if kind == "convnext":
        if isinstance(size, Extent):
            raise AssetError(f"the size in {FILE} must be a shortest_edge for this processor")
        square = Extent(size, size)
        return (int(size / settings.crop_pct), [square]) if size < 384 else (square, [])
    if kind == "levit" and isinstance(size, int):
        return int(256 / 224 * size), []
    if kind == "poolformer":
        if isinstance(size, Extent) and size.height != size.width:
            return Extent(int(size.height / settings.crop_pct), int(size.width / settings.crop_pct)), []
        return int((size if isinstance(size, int) else size.height) / settings.crop_pct), []
    return size, []


def _size(given: _Size, default_to_square: bool) -> Extent | int:
    if isinstance(given, int) and not default_to_square:
        return given
    if isinstance(given, dict) and [key for key, side in given.items() if side] == ["shortest_edge"]:
        return given["shortest_edge"] or 0
    return _extent(given, "size")


def _extent(given: _Size, name: str) -> Extent:
    if isinstance(given, int):
        return Extent(given, given)
    if isinstance(given, list):
        if len(given) != 2:
            raise AssetError(f"the {name} in {FILE} must be a height and a width")
        return Extent(*given)
    sides = {key: side for key, side in given.items() if side}
    if sides.keys() != {"height", "width"}:
        raise AssetError(f"the {name} in {FILE} has {str(sorted(sides))[:80]}, which is not implemented")
    return Extent(**sides)
