"""Stores what transformers' image processors and sentence-transformers' poolings give, for many of their settings."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers.image_utils import load_image

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
FOLDER = FIXTURES / "task-settings"
IMAGES = ("wide.jpg", "tall.png")
SAMPLED = 150
"""Of each result, about this many numbers are kept."""

_KINDS = "ViT Beit Siglip DeiT Pvt Segformer Bit CLIP Levit PoolFormer MobileNetV1 MobileNetV2 MobileViT ConvNext"
PROCESSORS = [
    *((kind, {}) for kind in [*_KINDS.split(), "EfficientNet"]),
    *((kind, {"size": 41}) for kind in ("ViT", "Bit", "ConvNext", "Levit", "PoolFormer", "MobileViT", "DeiT")),
    ("ViT", {"size": [30, 20], "resample": 1, "image_mean": 0.25, "do_rescale": False}),
    ("ViT", {"do_resize": False, "do_center_crop": True, "crop_size": 17, "do_normalize": False}),
    ("Bit", {"size": {"shortest_edge": 30}, "do_center_crop": False}),
    ("PoolFormer", {"size": {"height": 30, "width": 30}, "crop_size": 30, "crop_pct": 0.8}),
    ("PoolFormer", {"size": {"height": 30, "width": 20}, "crop_size": 21}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "image_std": [0.4, 0.5, 0.6]}),
]


def processed(kind: str, settings: dict) -> dict:
    config = {"image_processor_type": f"{kind}ImageProcessor", **settings}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(config))
        processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)
    results = {}
    for name in IMAGES:
        [pixels] = processor(load_image(str(FIXTURES / "tasks/images" / name)))["pixel_values"]
        step = pixels.size // SAMPLED + 1
        results[name] = {"shape": pixels.shape, "step": step, "values": rounded(pixels.ravel()[::step])}
    return {"config": config, "images": results}


def pooled(states: torch.Tensor, modes: list[str], prompt_length: int) -> dict:
    pooling = Pooling(states.shape[1], modes, include_prompt=False)
    mask = torch.ones(1, len(states), dtype=torch.int64)
    features = pooling({"token_embeddings": states[None], "attention_mask": mask, "prompt_length": prompt_length})
    return {"modes": modes, "prompt_length": prompt_length, "vector": rounded(features["sentence_embedding"][0])}


def rounded(values: object) -> list:
    return np.asarray(values, np.float64).round(5).tolist()


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "processors.json").write_text(json.dumps([processed(*case) for case in PROCESSORS]))
    states = torch.tensor(rounded(np.random.default_rng(0).normal(size=(6, 4))))
    choices = [*([mode] for mode in Pooling.POOLING_MODES), ["mean", "cls"]]
    cases = [pooled(states, modes, prompt_length) for modes in choices for prompt_length in (0, 2)]
    (FOLDER / "poolings.json").write_text(json.dumps({"states": rounded(states), "cases": cases}))


if __name__ == "__main__":
    main()
