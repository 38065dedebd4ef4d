"""The memory and time of attention on long inputs, beside PyTorch's. Each call is measured in a new process."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import torchless
from benchmarks.memory import status
from benchmarks.report import Table, Target
from benchmarks.timing import THREADS, Options

HEADS = 12
WIDTH = 16
LENGTHS = (4096, 16384)
MASKS = ("plain", "causal", "padded")


class SelfAttention(torch.nn.Module):
    def __init__(self, mask: str) -> None:
        super().__init__()
        self.mask = mask

    def forward(self, x: torch.Tensor, is_token: torch.Tensor) -> torch.Tensor:
        heads = x.unflatten(2, (HEADS, WIDTH)).transpose(1, 2)
        mask = is_token[:, None, None, :] if self.mask == "padded" else None
        result = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, mask, 0.0, self.mask == "causal")
        return result.transpose(1, 2).flatten(2)


def inputs(length: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(1, length, HEADS * WIDTH) / 4, torch.arange(length)[None] < length * 0.9


def measure(mask: str, length: int, program: Path | None) -> tuple[float, float]:
    """The megabytes by which one call raises the peak, and its milliseconds. With no program it is PyTorch's call."""
    torch.set_num_threads(THREADS)
    forward = torchless.load(program, threads=THREADS).forward if program else SelfAttention(mask)
    short, long = ([tensor.numpy() if program else tensor for tensor in inputs(size)] for size in (16, length))
    forward(*short)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status(os.getpid(), "VmHWM")
    start = time.perf_counter()
    forward(*long)
    seconds = time.perf_counter() - start
    return (status(os.getpid(), "VmHWM") - before) / 1024, seconds * 1e3


def run(options: Options) -> Iterator[Table | Target]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    megabytes = {}
    milliseconds = {}
    masks = options.cases(MASKS)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        for mask in masks:
            program = Path(folder, f"{mask}.pt2")
            sizes = [{1: torch.export.Dim("length")}] * 2
            torch.export.save(torch.export.export(SelfAttention(mask), inputs(16), dynamic_shapes=sizes), program)
            torchless.load(program).close()  # so that what compiling frees hides no growth
            for length in LENGTHS:
                contestants = {"PyTorch": None, "torchless": program}
                found = {name: processes.submit(measure, mask, length, path) for name, path in contestants.items()}
                megabytes[f"{mask}-{length}"] = {name: each.result()[0] for name, each in found.items()}
                milliseconds[f"{mask}-{length}"] = {name: each.result()[1] for name, each in found.items()}
    yield Table("MB that a call adds", megabytes)
    yield Table("Milliseconds", milliseconds)
    for mask in masks:
        short, long = (megabytes[f"{mask}-{length}"]["torchless"] for length in LENGTHS)
        yield Target(f"{mask}: memory at four times the length", long / short, at_most=5)
