"""Tokens a second from SmolLM2-135M, beside ExecuTorch's runtime on the same files."""

import itertools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import executorch.kernels.quantized  # noqa: F401  (registers the quantised embedding)
import numpy as np
import torch
from executorch.extension.pybindings import portable_lib as executorch_runtime

import torchless
from benchmarks.models import BUILD
from benchmarks.timing import THREADS, interleaved, print_table

EXPORT = Path(__file__).parents[1] / "examples/export_llm.py"
PROGRAMS = [("float32", 1024), ("8da4w", 1024), ("8da4w", 8192)]
PROMPT, NEW_TOKENS = 32, 96


def exported(precision: str, context: int) -> Path:
    path = BUILD / f"smollm2-{precision}-{context}.pte"
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        quantize = ["--quantize"] if precision == "8da4w" else []
        subprocess.run([sys.executable, EXPORT, path, f"--context={context}", *quantize], check=True)
    return path


def decoder(forward: Callable[[np.ndarray, np.ndarray], object]) -> Callable[[], object]:
    """Fills in a prompt. Each call of the result then feeds one token, going round the positions after the prompt."""
    forward(np.arange(1000, 1000 + PROMPT)[None], np.array([0]))
    positions = itertools.cycle(range(PROMPT, PROMPT + NEW_TOKENS))
    return lambda: forward(np.array([[1000]]), np.array([next(positions)]))


def contestants(path: Path) -> dict[str, Callable[[], object]]:
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (it must come after the runtime)

    runtime = executorch_runtime._load_for_executorch(str(path))
    return {
        "ExecuTorch": decoder(lambda *arrays: runtime.forward([*map(torch.from_numpy, arrays)], clone_outputs=False)),
        "torchless": decoder(torchless.load(path, threads=THREADS).forward),
    }


def main() -> None:
    executorch_runtime._unsafe_reset_threadpool(THREADS)
    everyone = {
        f"{precision} {context} {name}": call
        for precision, context in PROGRAMS
        for name, call in contestants(exported(precision, context)).items()
    }
    times = interleaved(everyone, rounds=8, calls=23)
    rows = []
    for precision, context in PROGRAMS:
        theirs, ours = (1 / times[f"{precision} {context} {name}"] for name in ("ExecuTorch", "torchless"))
        rows.append([precision, str(context), f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.2f}"])
    print_table(["Tokens a second", "Cache capacity", "ExecuTorch", "torchless", "Ratio"], rows)


if __name__ == "__main__":
    main()
