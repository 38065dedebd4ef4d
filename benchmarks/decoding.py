"""Tokens a second from SmolLM2-135M beside ExecuTorch's runtime, and a token's cost as the KV cache grows."""

import itertools
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401  (these two register kernels)
import numpy as np
import torch
from executorch.extension.pybindings import portable_lib as executorch_runtime

import torchless
from benchmarks.models import BUILD
from benchmarks.timing import THREADS, interleaved, print_table
from conformance.exporting import save_pte

EXPORT = Path(__file__).parents[1] / "examples/export_llm.py"
PROMPT, NEW_TOKENS = 32, 96


def exported(precision: str) -> Path:
    path = BUILD / f"smollm2-{precision}-1024.pte"
    if not path.exists():
        quantize = ["--quantize"] if precision == "8da4w" else []
        subprocess.run([sys.executable, EXPORT, path, "--context=1024", *quantize], check=True)
    return path


def decoder(forward: Callable[[np.ndarray, np.ndarray], object]) -> Callable[[], object]:
    """Fills in a prompt. Each call of the result then feeds one token, going round the positions after the prompt."""
    forward(np.arange(1000, 1000 + PROMPT)[None], np.array([0]))
    positions = itertools.cycle(range(PROMPT, PROMPT + NEW_TOKENS))
    return lambda: forward(np.array([[1000]]), np.array([next(positions)]))


def decoding_speed(precision: str) -> list[str]:
    path = exported(precision)
    runtime = executorch_runtime._load_for_executorch(str(path))
    contestants = {
        "ExecuTorch": decoder(lambda *arrays: runtime.forward([*map(torch.from_numpy, arrays)], clone_outputs=False)),
        "torchless": decoder(torchless.load(path, threads=THREADS).forward),
    }
    theirs, ours = (1 / seconds for seconds in interleaved(contestants, rounds=12, calls=23).values())
    return [precision, f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.2f}"]


class CachedAttention(torch.nn.Module):
    """Only the part of a layer that has a cache, so that nothing else can hide its cost."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.keys, self.values = (torch.nn.Buffer(torch.zeros(1, capacity, 3, 64)) for _ in range(2))

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        start = position[0].item()
        for cache in (self.keys, self.values):
            torch.ops.llama.update_cache(token, cache, start)
        return torch.ops.llama.custom_sdpa(token, self.keys, self.values, start, None, 0.0, True)


def cost_by_capacity() -> list[list[str]]:
    inputs, contestants = (torch.ones(1, 1, 3, 64), torch.tensor([100])), {}
    for capacity in (256, 4096, 65536):
        path = save_pte(torch.export.export(CachedAttention(capacity), inputs), BUILD / f"cache-{capacity}.pte")
        contestants[str(capacity)] = partial(torchless.load(path, threads=THREADS).forward, *map(np.asarray, inputs))
    return [[name, f"{seconds * 1e6:.0f}"] for name, seconds in interleaved(contestants, rounds=6, calls=500).items()]


def main() -> None:
    BUILD.mkdir(parents=True, exist_ok=True)
    executorch_runtime._unsafe_reset_threadpool(THREADS)
    rows = [decoding_speed(precision) for precision in ("float32", "8da4w")]
    print_table(["Tokens a second", "ExecuTorch", "torchless", "Ratio"], rows)
    print_table(["Cache capacity", "Microseconds for the token at position 100"], cost_by_capacity())


if __name__ == "__main__":
    main()
