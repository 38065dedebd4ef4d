"""Pretrained models of many kinds, each with real inputs to calibrate on and others to be judged on.

`python -m benchmarks.zoo NAME` exports one. That has a process of its own, since some need timm, whose torchvision
breaks transformers' other image models.
"""

import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import BUILD, ROOT, real_inputs

Call = list[np.ndarray]
_TIMM = BUILD / "peers/timm"
_CLASSIFIER = "AutoModelForImageClassification"


@dataclass(frozen=True)
class Entry:
    checkpoint: str
    loader: str
    reads: str
    """`pictures`, `texts`, `pairs` or `speech`."""
    measure: str
    """`top-1` of each row of the output, `rank` of its scores, or `similarities` between its mean vectors."""
    is_cnn: bool = False
    needs_timm: bool = False
    part: str = ""
    """The submodule to export, if it is not the whole model."""


ZOO = {
    "ResNet-50": Entry("microsoft/resnet-50", _CLASSIFIER, "pictures", "top-1", is_cnn=True),
    "MobileNetV2": Entry("timm/mobilenetv2_100.ra_in1k", _CLASSIFIER, "pictures", "top-1", True, True),
    "MobileNetV3": Entry("timm/mobilenetv3_small_100.lamb_in1k", _CLASSIFIER, "pictures", "top-1", True, True),
    "DETR": Entry("facebook/detr-resnet-50", "AutoModelForObjectDetection", "pictures", "top-1", True, True),
    "ViT-B16": Entry("google/vit-base-patch16-224", _CLASSIFIER, "pictures", "top-1"),
    "MiniLM-L6": Entry("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "texts", "similarities"),
    "reranker": Entry("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification", "pairs", "rank"),
    "T5 encoder": Entry("google-t5/t5-small", "T5EncoderModel", "texts", "similarities"),
    "DistilGPT-2": Entry("distilbert/distilgpt2", "AutoModelForCausalLM", "texts", "top-1"),
    "Whisper encoder": Entry("openai/whisper-tiny", "AutoModel", "speech", "similarities", part="encoder"),
    "wav2vec2": Entry("facebook/wav2vec2-base-960h", "AutoModelForCTC", "speech", "top-1"),
}


def exported(name: str) -> Path:
    """The folder with `model.pt2`, `model.onnx`, the calls, and PyTorch's answer to the one that is timed."""
    folder = BUILD / "zoo" / name
    if not (folder / "expected.npy").exists():
        paths = [ROOT, _timm()] if ZOO[name].needs_timm else [ROOT]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        subprocess.run([sys.executable, "-m", __spec__.name, name], check=True, env=environment, stdout=sys.stderr)
    return folder


def calls_in(path: Path) -> list[Call]:
    calls: dict[str, Call] = {}
    for key, array in np.load(path).items():
        calls.setdefault(key.partition(".")[0], []).append(array)
    return list(calls.values())


def _timm() -> Path:
    if not _TIMM.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", _TIMM]
        subprocess.run([*pip, "timm", "torchvision"], check=True)
    return _TIMM


def _export(name: str) -> None:
    import torch

    entry = ZOO[name]
    if entry.needs_timm:  # torchvision's native part does not load beside this torch, and timm uses none of it
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
    import transformers

    from benchmarks.models import FirstOutput

    model = getattr(transformers, entry.loader).from_pretrained(entry.checkpoint, dtype=torch.float32)
    model = FirstOutput(getattr(model, entry.part) if entry.part else model).eval()
    calls_of: Callable[[bool], list[Call]] = _reader(entry, transformers)
    judged = calls_of(False)
    timed = max(judged, key=lambda call: call[0].size)
    folder = BUILD / "zoo" / name
    folder.mkdir(parents=True, exist_ok=True)
    for file, calls in (("calibration", calls_of(True)), ("judged", judged), ("timed", [timed])):
        np.savez(folder / file, **{f"{i}.{j}": array for i, call in enumerate(calls) for j, array in enumerate(call)})

    example = tuple(torch.from_numpy(np.concatenate([array, array])) for array in timed)
    sizes = {0: torch.export.Dim("batch", max=64)}
    if entry.reads in ("texts", "pairs"):
        sizes[1] = torch.export.Dim("length", max=500)
    with torch.no_grad():
        program = torch.export.export(model, example, dynamic_shapes=((sizes,) * len(example),))
        torch.export.save(program, folder / "model.pt2")
        torch.onnx.export(program, f=folder / "model.onnx", verbose=False)
        np.save(folder / "expected.npy", model(*map(torch.from_numpy, timed)))


def _reader(entry: Entry, transformers: Any) -> Callable[[bool], list[Call]]:
    """A function that gives the calls for calibration, or else those for judging. Each call has a batch of one."""

    def of_pictures(for_calibration: bool) -> list[Call]:
        is_detector = "Detection" in entry.loader
        size = {"size": {"height": 480, "width": 640}} if is_detector else {}
        processor = transformers.AutoImageProcessor.from_pretrained(entry.checkpoint, backend="pil", **size)
        pictures = real_inputs.pictures(for_calibration, 4 if for_calibration or is_detector else 16)
        return [[processor(picture, return_tensors="pt")["pixel_values"].numpy()] for picture in pictures]

    def of_texts(for_calibration: bool) -> list[Call]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(entry.checkpoint)
        texts: Sequence[tuple[str, ...]] = [
            (text,) for text in real_inputs.passages(for_calibration, 16 if for_calibration else 64)
        ]
        if entry.reads == "pairs":  # each passage, after the first words of itself or of another
            queries = [" ".join(text.split()[:6]) for (text,) in texts]
            texts = [(queries[index - index % 2], text) for index, (text,) in enumerate(texts)]
        texts = [*texts, (*texts[0][:-1], " ".join(text[-1] for text in texts))]  # one of the full length, to be timed
        encoded = [tokenizer(*text, truncation=True, max_length=128, return_tensors="np") for text in texts]
        names = ["input_ids", "attention_mask", *["token_type_ids"] * (entry.reads == "pairs")]
        return [[each[name].astype(np.int64) for name in names] for each in encoded]

    def of_speech(for_calibration: bool) -> list[Call]:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(entry.checkpoint)
        texts = real_inputs.passages(for_calibration, 8 if for_calibration else 16)
        waves = [real_inputs.speech(text, 4) for text in texts]
        features = [extractor(wave, sampling_rate=real_inputs.SAMPLE_RATE, return_tensors="np") for wave in waves]
        return [[each[extractor.model_input_names[0]]] for each in features]

    return {"pictures": of_pictures, "speech": of_speech}.get(entry.reads, of_texts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    _export(sys.argv[1])
