"""Four pretrained models, exported as their users would: a plain `.pt2`, a `.pte` for XNNPACK, and an `.onnx`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch.export import Dim

from benchmarks import BUILD
from conformance.exporting import save_pte


@dataclass(frozen=True)
class Model:
    name: str
    checkpoint: str
    loader: str
    tokens: int = 0
    """How many it is timed on. A model with none takes an image of 224 by 224."""

    def inputs(self, batch: int = 1) -> tuple[torch.Tensor, ...]:
        generator = torch.Generator().manual_seed(0)
        if not self.tokens:
            return (torch.randn(batch, 3, 224, 224, generator=generator),)
        ids = torch.randint(1000, 20000, (batch, self.tokens), generator=generator)
        return ids, torch.ones_like(ids)

    def eager(self) -> torch.nn.Module:
        return FirstOutput(getattr(transformers, self.loader).from_pretrained(self.checkpoint)).eval()

    def exported(self) -> Path:
        """The folder with the three files and PyTorch's answer. Batch and length vary in the `.pt2` and the `.onnx`."""
        folder = BUILD / self.name
        if not (folder / "model.pte").exists():
            folder.mkdir(parents=True, exist_ok=True)
            model, example = self.eager(), self.inputs(batch=2)
            sizes = {0: Dim("batch", max=64)} | ({1: Dim("length", max=500)} if self.tokens else {})
            program = torch.export.export(model, example, dynamic_shapes=((sizes,) * len(example),))
            torch.export.save(program, folder / "model.pt2")
            torch.onnx.export(program, f=folder / "model.onnx", verbose=False)
            save_pte(torch.export.export(model, self.inputs()), folder / "model.pte", XnnpackPartitioner())
        if not (folder / "answers.npz").exists():
            np.savez(folder / "answers.npz", *self.inputs(), output=self.eager()(*self.inputs()).detach())
        return folder

    def inducted(self) -> Path:
        """AOTInductor's package at its best: static sizes, frozen weights, and code for this CPU."""
        path = self.exported() / "inductor.pt2"
        if not path.exists():
            with torch.no_grad():
                program, draft = torch.export.export(self.eager(), self.inputs()), path.with_stem("draft")
                torch._inductor.aoti_compile_and_package(
                    program, package_path=str(draft), inductor_configs={"freezing": True}
                )
            draft.rename(path)
        return path


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        model.config.use_cache = False

    def forward(self, *inputs: torch.Tensor) -> Any:
        named = dict(zip(("attention_mask", "token_type_ids"), inputs[1:], strict=False))
        return self.model(inputs[0], **named)[0]


_MODELS = [
    Model("MiniLM-L6", "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", tokens=128),
    Model("ResNet-50", "microsoft/resnet-50", "AutoModelForImageClassification"),
    Model("ViT-B16", "google/vit-base-patch16-224", "AutoModelForImageClassification"),
    Model("DistilGPT-2", "distilbert/distilgpt2", "AutoModelForCausalLM", tokens=64),
]
MODELS = {model.name: model for model in _MODELS}
