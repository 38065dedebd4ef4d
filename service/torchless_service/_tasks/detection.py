"""Which task a module has. It follows from the assets and the signature, unless the load names one."""

import logging

import torchless
from torchless_service._host.assets import AssetError, Assets
from torchless_service._host.logs import log
from torchless_service._host.model_archives import ModelArchive, is_model_archive, unpacked
from torchless_service._host.settings import Source
from torchless_service._models.loaded import LoadedModule
from torchless_service._tasks.config import ModelConfig
from torchless_service._tasks.generation.task import TextGenerator, is_language_model
from torchless_service._tasks.images.classifier import ImageClassifier, build_image_classifier
from torchless_service._tasks.text.tasks import TextClassifier, TextTaskBuilder

_TEXT_ASSETS = ("tokenizer.json", "tokenizer_config.json", "modules.json")


def attach_tasks(loaded: LoadedModule, source: Source) -> None:
    """Fills in the module's `tasks`, or its `warnings`. It runs on the thread that loads."""
    try:
        if is_model_archive(source.path):
            with unpacked(source.path) as archive:
                loaded.tasks |= _tasks_of_archive(loaded, archive)
        elif (assets := source.find_assets()) or loaded.options.task:
            loaded.tasks |= _tasks_of(loaded, assets, loaded.options.task)
    except (AssetError, torchless.InvalidArgumentError) as error:
        loaded.warnings.append(f"the module has no task, since {error}")
        log("The module has no task, and serves tensors only", logging.WARNING, file=source.path.name, reason=error)
    for task in loaded.tasks.values():
        if isinstance(task, ImageClassifier | TextClassifier):
            loaded.program.labels = task.labels.names


def _tasks_of_archive(loaded: LoadedModule, archive: ModelArchive) -> dict[str, object]:
    if archive.handler == "image_classifier" and loaded.options.task in (None, "classify-image"):
        return {"classify-image": build_image_classifier(loaded, archive.assets, as_torchserve=True)}
    if loaded.options.task:
        return _tasks_of(loaded, archive.assets, loaded.options.task)
    raise AssetError(
        f"its handler {archive.handler[:80]!r} is never run; move its preprocess and postprocess into a function "
        "marked with torchless_service.handler that calls this module, and name that file with --plugin"
    )


def _tasks_of(loaded: LoadedModule, assets: Assets, name: str | None) -> dict[str, object]:
    if name == "classify-image" or (name is None and _is_for_images(loaded, assets)):
        return {"classify-image": build_image_classifier(loaded, assets)}
    if name == "generate" or (name is None and is_language_model(loaded, assets)):
        return {"generate": TextGenerator(loaded, assets)}
    if name or any(asset in assets for asset in _TEXT_ASSETS):
        builder = TextTaskBuilder(loaded, assets)
        name = name or builder.likeliest_task()
        return {name: builder.build(name)}
    return {}


def _is_for_images(loaded: LoadedModule, assets: Assets) -> bool:
    """The signature decides where there are assets of both kinds, as for CLIP or in a folder of several programs."""
    specs = [spec for meta in loaded.methods.values() for spec in meta["inputs"]]
    takes_pixels = any(spec["name"] == "pixel_values" or len(spec.get("shape") or ()) == 4 for spec in specs)
    if "preprocessor_config.json" in assets:
        return takes_pixels or not any(asset in assets for asset in _TEXT_ASSETS)
    return any(spec["name"] == "pixel_values" for spec in specs) or ModelConfig.of(assets).pretrained_cfg is not None
