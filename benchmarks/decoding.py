"""Tokens a second from SmolLM2-135M beside ExecuTorch's runtime, and a token's cost as the KV cache grows."""

import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401  (these two register kernels)
import numpy as np
import torch
from executorch.extension.pybindings import portable_lib as executorch_runtime

import torchless
from benchmarks import BUILD, ROOT
from benchmarks.report import Table
from benchmarks.timing import THREADS, Options, interleaved
from conformance.exporting import save_pte

EXPORT = ROOT / "examples/export_llm.py"
PROMPT, NEW_TOKENS = 32, 96


def exported(precision: str) -> Path:
    path = BUILD / f"smollm2-{precision}-1024.pte"
    if not path.exists():
        quantize = ["--quantize"] if precision == "8da4w" else []
        subprocess.run([sys.executable, EXPORT, path, "--context=1024", *quantize], check=True)
    return path


def decoder(forward: Callable[[np.ndarray, np.ndarray], Any]) -> Callable[[], Any]:
    """Fills in a prompt. Each call of the result then feeds one token, going round the positions after the prompt."""
    forward(np.arange(1000, 1000 + PROMPT)[None], np.array([0]))
    positions = itertools.cycle(range(PROMPT, PROMPT + NEW_TOKENS))
    return lambda: forward(np.array([[1000]]), np.array([next(positions)]))


def decoding_speed(precision: str, rounds: int) -> dict[str, float]:
    path = exported(precision)
    runtime = executorch_runtime._load_for_executorch(str(path))
    contestants = {
        "ExecuTorch": decoder(lambda *arrays: runtime.forward([*map(torch.from_numpy, arrays)], clone_outputs=False)),
        "torchless": decoder(torchless.load(path, threads=THREADS).forward),
    }
    if precision == "float32":  # rounded activations amplify the least difference, so 8da4w has no exact answer
        expected, found = (np.asarray(call()[0]) for call in contestants.values())
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
    theirs, ours = (1 / seconds for seconds in interleaved(contestants, rounds, calls=23).values())
    return {"ExecuTorch": theirs, "torchless": ours, "Times as fast": ours / theirs}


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


def cost_by_capacity(rounds: int) -> dict[str, float]:
    inputs, contestants = (torch.ones(1, 1, 3, 64), torch.tensor([100])), {}
    for capacity in (256, 4096, 65536):
        if not (path := BUILD / f"cache-{capacity}.pte").exists():
            save_pte(torch.export.export(CachedAttention(capacity), inputs), path)
        contestants[f"{capacity:,}"] = partial(torchless.load(path, threads=THREADS).forward, *map(np.asarray, inputs))
    return {name: seconds * 1e6 for name, seconds in interleaved(contestants, rounds, calls=500).items()}


def run(options: Options) -> Iterator[Table]:
    executorch_runtime._unsafe_reset_threadpool(THREADS)
    cases = options.cases(["float32", "8da4w", "capacity"])
    yield Table(
        "Tokens a second", {case: decoding_speed(case, options.rounds or 20) for case in cases if case != "capacity"}
    )
    if "capacity" in cases:
        yield Table("Cache capacity", {"Microseconds at position 100": cost_by_capacity(options.rounds or 6)})
