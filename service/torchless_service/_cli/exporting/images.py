"""Image classifiers, from transformers or timm."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch.export import Dim

from torchless_service._cli.exporting.checkpoint import NO_CODE, Checkpoint
from torchless_service._cli.exporting.recipe import Recipe, Tensors, answered

_ROWS_IN_A_SAMPLE = 2


class _Classifier(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Any) -> Tensors:
        return {"logits": self.model(pixel_values=pixel_values).logits}


def classifier(checkpoint: Checkpoint, folder: Path) -> Recipe:
    model = checkpoint.model(transformers.AutoModelForImageClassification)
    processor = transformers.AutoImageProcessor.from_pretrained(checkpoint.name, backend="pil", **NO_CODE)
    model.config.save_pretrained(folder)
    if "pretrained_cfg" in checkpoint.config:  # timm keeps ImageNet's labels in its code
        (folder / "index_to_name.json").write_text(json.dumps(model.config.id2label))
    else:
        processor.save_pretrained(folder)

    pixels = processor(_pictures(), return_tensors="pt")["pixel_values"]
    wrapped = _Classifier(model).eval()
    samples = answered(wrapped, [{"pixel_values": rows} for rows in pixels.split(_ROWS_IN_A_SAMPLE)])
    checks = [*samples, *answered(wrapped, [{"pixel_values": pixels[:1]}])]
    return Recipe(wrapped, {"pixel_values": {0: Dim("batch")}}, samples, checks)


def _pictures() -> list[Image.Image]:
    """The two photographs that scikit-learn ships, and details of them."""
    from sklearn.datasets import load_sample_images  # here, since it takes a second

    pictures = []
    for photograph in map(Image.fromarray, load_sample_images().images):
        width, height = photograph.size
        top_left = photograph.crop((0, 0, width // 2, height // 2))
        middle = photograph.crop((width // 4, height // 4, width * 3 // 4, height * 3 // 4))
        bottom_right = photograph.crop((width // 2, height // 2, width, height))
        pictures += [photograph, top_left, middle, bottom_right]
    return pictures
