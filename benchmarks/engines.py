"""torchless beside PyTorch, onnxruntime on `torch.onnx.export`'s graph, and ExecuTorch's runtime."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnxruntime
import torch
from executorch.extension.pybindings import portable_lib as executorch

import torchless
from benchmarks.models import MODELS, Model
from benchmarks.timing import THREADS, interleaved, print_table


def contestants(model: Model, folder: Path) -> dict[str, Callable[[], Any]]:
    tensors = model.inputs()
    arrays = [tensor.numpy() for tensor in tensors]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    feed = {spec.name: array for spec, array in zip(session.get_inputs(), arrays, strict=True)}
    eager, runtime = model.eager(), executorch._load_for_executorch(str(folder / "model.pte"))
    pt2, pte = (torchless.load(folder / name, threads=THREADS) for name in ("model.pt2", "model.pte"))
    return {
        "PyTorch": lambda: eager(*tensors),
        "onnxruntime": lambda: session.run(None, feed)[0],
        "torchless .pt2": lambda: pt2.forward(*arrays)[0],
        "ExecuTorch": lambda: runtime.forward(tensors, clone_outputs=False)[0],
        "torchless .pte": lambda: pte.forward(*arrays)[0],
    }


def load_seconds(program: Path) -> list[float]:
    """As the server loads: with an empty cache and a compiler that has yet to start, and then from the cache."""
    seconds = []
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, TORCHLESS_CACHE_DIR=cache),
        torchless.Compiler() as compiler,
    ):
        for _ in range(2):
            start = time.perf_counter()
            with torchless.load(program, threads=THREADS, compiler=compiler) as module:
                module.verify()  # the server's warm-up
                seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    executorch._unsafe_reset_threadpool(THREADS)
    folders = [model.exported() for model in MODELS]
    rows, loads, ratios = [], [], []
    for model, folder in zip(MODELS, folders, strict=True):
        loads.append([model.name, *(f"{seconds:.1f}" for seconds in load_seconds(folder / "model.pt2"))])
        calls = contestants(model, folder)
        for call in calls.values():  # a fast wrong answer is no result
            np.testing.assert_allclose(np.asarray(call()), calls["PyTorch"]().numpy(), rtol=1e-3, atol=1e-3)
        times = interleaved(calls, rounds=20, calls=2)
        ratios.append([times["torchless .pt2"] / times["onnxruntime"], times["ExecuTorch"] / times["torchless .pte"]])
        rows.append([model.name, *(f"{s * 1e3:.1f}" for s in times.values()), *(f"{r:.2f}" for r in ratios[-1])])
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)]
    rows.append(["Geometric mean", *[""] * len(times), *means])
    print_table(["Median ms", *times, ".pt2 time / onnxruntime's", "ExecuTorch's time / .pte"], rows)
    print_table(["Seconds to load the .pt2", "First", "From the cache"], loads)


if __name__ == "__main__":
    main()
