"""A traced ResNet-18 `.ptl` on torchless and on PyTorch's lite interpreter."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.jit.mobile import _load_for_lite_interpreter

import torchless
from benchmarks.timing import THREADS, interleaved, print_table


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


def row(name: str, script: torch.jit.ScriptModule, image: torch.Tensor, path: Path) -> list[str]:
    script._save_for_lite_interpreter(str(path))
    lite, module, array = _load_for_lite_interpreter(str(path)), torchless.load(path, threads=THREADS), image.numpy()
    start = time.perf_counter()
    (logits,) = module.forward(array)
    first_s = time.perf_counter() - start
    np.testing.assert_allclose(logits, lite(image).numpy(), rtol=1e-3, atol=1e-3)  # a fast wrong answer is no result
    contestants = {"lite": lambda: lite(image), "torchless": lambda: module.forward(array)}
    theirs, ours = interleaved(contestants, rounds=8, calls=5).values()
    return [name, f"{theirs * 1e3:.1f}", f"{ours * 1e3:.1f}", f"{theirs / ours:.2f}", f"{first_s:.1f}"]


def main() -> None:
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    image = torch.randn(1, 3, 224, 224)
    traced = torch.jit.trace(ResNet18().eval(), image)
    scripts = {"Traced": traced, "Traced and frozen": torch.jit.freeze(traced)}
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(name, script, image, Path(folder, "model.ptl")) for name, script in scripts.items()]
    print_table(["ResNet-18", "Lite interpreter, ms", "torchless, ms", "Their time / ours", "Our first call, s"], rows)


if __name__ == "__main__":
    main()
