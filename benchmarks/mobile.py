"""A traced ResNet-18 `.ptl` on torchless and on PyTorch's lite interpreter."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.jit.mobile import _load_for_lite_interpreter

import torchless
from benchmarks.report import Table
from benchmarks.timing import THREADS, Options, interleaved


class ResNet18(torch.nn.Module):
    """With random weights, which take as long as trained ones."""

    def __init__(self) -> None:
        super().__init__()
        config = transformers.ResNetConfig(
            layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
        )
        self.model = transformers.ResNetForImageClassification(config)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(image)[0]


def row(script: torch.jit.ScriptModule, image: torch.Tensor, path: Path, rounds: int) -> dict[str, float]:
    script._save_for_lite_interpreter(str(path))
    lite, module, array = _load_for_lite_interpreter(str(path)), torchless.load(path, threads=THREADS), image.numpy()
    start = time.perf_counter()
    (logits,) = module.forward(array)
    first_s = time.perf_counter() - start
    np.testing.assert_allclose(logits, lite(image).numpy(), rtol=1e-3, atol=1e-3)  # a fast wrong answer is no result
    contestants = {"lite": lambda: lite(image), "torchless": lambda: module.forward(array)}
    theirs, ours = interleaved(contestants, rounds, calls=5).values()
    return {
        "Lite interpreter, ms": theirs * 1e3,
        "torchless, ms": ours * 1e3,
        "Times as fast": theirs / ours,
        "Our first call, s": first_s,
    }


@torch.no_grad()
def run(options: Options) -> Iterator[Table]:
    torch.set_num_threads(THREADS)
    image = torch.randn(1, 3, 224, 224)
    traced = torch.jit.trace(ResNet18().eval(), image)
    scripts = {"traced": traced, "frozen": torch.jit.freeze(traced)}
    with tempfile.TemporaryDirectory() as folder:
        rows = {
            name: row(scripts[name], image, Path(folder, "model.ptl"), options.rounds or 8)
            for name in options.cases(scripts)
        }
    yield Table("ResNet-18 `.ptl`", rows)
