"""Files of other kinds beside the plainest way to the same answer: traces, torchao's weights, and a spectrogram."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.export import Dim
from torchao import quantization

import torchless
from benchmarks.models import MODELS
from benchmarks.report import Table, Target
from benchmarks.timing import THREADS, Options, interleaved

TORCHAO = {
    "torchao, dynamic int8": quantization.Int8DynamicActivationInt8WeightConfig(),
    "torchao, int8 weights": quantization.Int8WeightOnlyConfig(),
    "torchao, int4 weights": quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
}


class LogMel(torch.nn.Module):
    """Whisper's front end."""

    def __init__(self) -> None:
        super().__init__()
        self.window = torch.hann_window(400)
        self.filters = torch.tensor(transformers.WhisperFeatureExtractor().mel_filters.T).float().contiguous()

    def forward(self, wave: torch.Tensor) -> torch.Tensor:
        power = torch.stft(wave, 400, 160, window=self.window, return_complex=True)[..., :-1].abs() ** 2
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


def call_of(
    path: Path, inputs: tuple[torch.Tensor, ...], expected: torch.Tensor | None, **options: str
) -> functools.partial:
    """A call to be timed. A reduced precision has no `expected`, since its answers turn on each rounding."""
    module = torchless.load(path, threads=THREADS, **options)
    call = functools.partial(module.forward, *(tensor.numpy() for tensor in inputs))
    if expected is not None:
        np.testing.assert_allclose(call()[0], expected, rtol=1e-3, atol=1e-3)
    return call


def traced(name: str, folder: Path) -> dict[str, functools.partial]:
    model = MODELS[name]
    eager = model.eager()
    inputs = model.inputs()
    torch.jit.trace(eager, model.inputs(batch=2), check_trace=False).save(folder / "traced.pt")
    paths = {f"{name}, .pt2": model.exported() / "model.pt2", f"{name}, traced": folder / "traced.pt"}
    return {label: call_of(path, inputs, eager(*inputs)) for label, path in paths.items()}


def quantized(folder: Path) -> dict[str, functools.partial]:
    model = MODELS["MiniLM-L6"]
    inputs = model.inputs()
    calls = {"MiniLM-L6, our int8": call_of(model.exported() / "model.pt2", inputs, None, precision="int8")}
    for name, config in TORCHAO.items():
        eager = model.eager()
        quantization.quantize_(eager, config)
        torch.export.save(torch.export.export(eager, inputs), folder / "model.pt2")
        calls[f"MiniLM-L6, {name}"] = call_of(
            folder / "model.pt2", inputs, None if "dynamic" in name else eager(*inputs)
        )
    return calls


def log_mel(folder: Path) -> dict[str, functools.partial]:
    model = LogMel()
    wave = torch.randn(1, 30 * 16000)
    torch.export.save(torch.export.export(model, (wave,), dynamic_shapes=({1: Dim.AUTO},)), folder / "model.pt2")
    ours = call_of(folder / "model.pt2", (wave,), model(wave))
    return {"Log-mel of 30 s, PyTorch": functools.partial(model, wave), "Log-mel of 30 s, .pt2": ours}


@torch.no_grad()
def run(options: Options) -> Iterator[Table | Target]:
    torch.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        calls = traced("ResNet-50", folder) | traced("MiniLM-L6", folder) | quantized(folder) | log_mel(folder)
        seconds = interleaved(calls, options.rounds or 15, calls=5)
    yield Table("File", {name: {"Median ms": taken * 1e3} for name, taken in seconds.items()})
    for name in ("ResNet-50", "MiniLM-L6"):
        yield Target(
            f"{name}: a trace's time over the .pt2's",
            seconds[f"{name}, traced"] / seconds[f"{name}, .pt2"],
            at_most=1.1,
        )
    ratio = seconds["MiniLM-L6, torchao, dynamic int8"] / seconds["MiniLM-L6, our int8"]
    yield Target("torchao's dynamic int8: its time over our int8's", ratio, at_most=1)
    ratio = seconds["Log-mel of 30 s, .pt2"] / seconds["Log-mel of 30 s, PyTorch"]
    yield Target("Log-mel: our time over PyTorch's", ratio, at_most=1)
