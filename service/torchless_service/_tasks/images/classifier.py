"""An image model, from an image's bytes to its logits."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import torchless
from torchless_service._host.assets import AssetError, Assets
from torchless_service._models.loaded import LoadedModule
from torchless_service._tasks.batching import Limits
from torchless_service._tasks.config import ModelConfig
from torchless_service._tasks.images import processors
from torchless_service._tasks.images.decoding import decode_image, prepare_decoders
from torchless_service._tasks.images.preprocessing import Extent, Preprocessing
from torchless_service._tasks.images.timm import read_pretrained_cfg
from torchless_service._tasks.labels import Labels, label_names
from torchless_service._tasks.signature import Array, Input, Signature, is_float

_TORCHSERVE = read_pretrained_cfg({"interpolation": "bilinear"}, channels=3, program_height=None)
"""The shorter side goes to 256, the middle 224 by 224 are kept, and ImageNet's means and deviations apply."""


@dataclass(frozen=True, eq=False)
class ImageModel:
    signature: Signature
    pixels: Input
    preprocessing: Preprocessing
    limits: Limits
    output: int = 0

    def prepare(self, content: bytes) -> Array:
        mode = "L" if len(self.preprocessing.mean) == 1 else "RGB"
        return self.preprocessing.apply(decode_image(content, mode))

    def run(self, loaded: LoadedModule, items: Sequence[Array], stop: torchless.Stop | None) -> list[Array]:
        return list(self.outputs(loaded, items, stop)[self.output][: len(items)].astype(np.float32))

    def outputs(self, loaded: LoadedModule, items: Sequence[Array], stop: torchless.Stop | None) -> list[Array]:
        """A batch of fixed size is filled with copies of the last image."""
        filling = [items[-1]] * ((self.pixels.fixed_size(0) or 0) - len(items))
        batch = np.array([*items, *filling], self.pixels.dtype or np.float32)
        return self.signature.run(loaded, {self.pixels.index: batch}, stop)


@dataclass(frozen=True)
class ImageClassifier:
    model: ImageModel
    labels: Labels


def build_image_classifier(loaded: LoadedModule, assets: Assets, as_torchserve: bool = False) -> ImageClassifier:
    """Raises AssetError. With `as_torchserve`, it is TorchServe's `image_classifier`, which reads only the labels."""
    config = ModelConfig() if as_torchserve else ModelConfig.of(assets)
    signature = Signature.of(loaded)
    pixels = _pixel_input(signature)
    preprocessing = _TORCHSERVE if as_torchserve else _preprocessing(assets, config, pixels)
    is_batchable = loaded.meta(signature.method)["batchable"] and preprocessing.extent is not None
    max_rows = min(loaded.max_batch, pixels.max_size(0) or loaded.max_batch) if is_batchable else 1
    model = ImageModel(signature, pixels, preprocessing, Limits(max_rows))
    outputs = _try(model, loaded)
    output = signature.choose_output(outputs, "logits")
    logits = outputs[output]
    if logits.ndim != 2 or len(logits) != (pixels.fixed_size(0) or 1) or not logits.size:
        name = signature.output_name(output)
        raise AssetError(f"the program gives {name} as {list(logits.shape)}, and a classifier gives [batch, classes]")
    is_other_model = config.architectures and not any("ImageClassification" in name for name in config.architectures)
    if is_other_model and not (label_names(assets, config) or loaded.options.task):
        raise AssetError("config.json names no labels and no classifier; if it is one, set the load option `task`")
    prepare_decoders()
    if as_torchserve:
        config = ModelConfig(label_names=[str(index) for index in range(logits.shape[1])])
    return ImageClassifier(dataclasses.replace(model, output=output), Labels.of(assets, config, logits.shape[1]))


def _pixel_input(signature: Signature) -> Input:
    needed = [spec for spec in signature.tensors if not spec.is_optional or spec.name == "pixel_values"]
    if len(needed) == 1:
        [spec] = needed
        has_channels = spec.shape is None or (len(spec.shape) == 4 and spec.fixed_size(1) in (None, 1, 3))
        if has_channels and (spec.dtype is None or is_float(spec.dtype)):
            return spec
    found = ", ".join(f"{spec.name} ({spec.dtype}{spec.shape})" for spec in needed[:6]) or "no tensor"
    raise AssetError(f"the program takes {found}, where an image model takes floats of [batch, 3, height, width]")


def _preprocessing(assets: Assets, config: ModelConfig, pixels: Input) -> Preprocessing:
    channels = pixels.fixed_size(1) or 3
    if processors.FILE in assets:
        preprocessing = processors.read_processor(assets, config.model_type, channels)
    elif config.pretrained_cfg is not None:
        preprocessing = read_pretrained_cfg(config.pretrained_cfg, channels, pixels.fixed_size(2))
    else:
        raise AssetError(f"{processors.FILE} is missing, and config.json has no pretrained_cfg")
    if not (
        np.isfinite([preprocessing.scale, *preprocessing.mean, *preprocessing.std]).all() and all(preprocessing.std)
    ):
        raise AssetError("the numbers for normalising an image must be finite, and no deviation may be zero")
    if preprocessing.extent is None and preprocessing.resize is not None and pixels.fixed_size(2):
        raise AssetError(f"{processors.FILE} keeps an image's proportions, but the program takes one size only")
    return preprocessing


def _try(model: ImageModel, loaded: LoadedModule) -> list[Array]:
    preprocessing = model.preprocessing
    side = preprocessing.resize if isinstance(preprocessing.resize, int) else 224
    extent = preprocessing.extent or Extent(model.pixels.fixed_size(2) or side, model.pixels.fixed_size(3) or side)
    try:
        outputs = model.outputs(loaded, [np.zeros((len(preprocessing.mean), *extent), np.float32)], stop=None)
    except torchless.InvalidArgumentError as error:
        raise AssetError(f"the assets make images of {extent.height} by {extent.width}, but: {error}") from error
    model.signature.require_stateless(loaded)
    return outputs
