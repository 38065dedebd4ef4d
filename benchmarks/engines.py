"""Calls to the library beside PyTorch, ExecuTorch, AOTInductor, and onnxruntime on `torch.onnx.export`'s graph."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import onnxruntime
import torch
from executorch.extension.pybindings import portable_lib

import torchless
from benchmarks.models import MODELS, Model
from benchmarks.report import Figures, Table, Target
from benchmarks.timing import THREADS, Options, interleaved

Call = Callable[[], Any]


def pytorch(model: Model) -> Call:
    return partial(model.eager(), *model.inputs())


def executorch(model: Model) -> Call:
    runtime, tensors = portable_lib._load_for_executorch(str(model.exported() / "model.pte")), model.inputs()
    return lambda: runtime.forward(tensors, clone_outputs=False)[0]


def inductor(model: Model) -> Call:
    return partial(torch._inductor.aoti_load_package(str(model.inducted())), *model.inputs())


def onnx(model: Model) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.exported() / "model.onnx", options, ["CPUExecutionProvider"])
    feed = {spec.name: tensor.numpy() for spec, tensor in zip(session.get_inputs(), model.inputs(), strict=True)}
    return lambda: session.run(None, feed)[0]


def loaded(file: str, model: Model, **settings: str) -> torchless.Module:
    return torchless.load(model.exported() / file, threads=THREADS, **settings)


def calling(module: torchless.Module, model: Model) -> Call:
    arrays = [tensor.numpy() for tensor in model.inputs()]
    return lambda: module.forward(*arrays)[0]


PEERS = {"PyTorch": pytorch, "ExecuTorch": executorch, "AOTInductor": inductor, "onnxruntime": onnx}
OURS = {
    "torchless-pt2": lambda model: calling(loaded("model.pt2", model), model),
    "torchless-pte": lambda model: calling(loaded("model.pte", model), model),
}


@torch.no_grad()
def measure(model: Model, options: Options) -> Figures:
    expected = np.load(model.exported() / "answers.npz")["output"]
    calls = {name: (PEERS | OURS)[name](model) for name in options.contestants(PEERS | OURS)}
    for name, call in calls.items():  # a fast wrong answer is no result
        np.testing.assert_allclose(np.asarray(call()), expected, rtol=1e-3, atol=1e-3, err_msg=name)
    seconds = interleaved(calls, options.rounds or 14, calls=2)
    return Figures({name: value * 1e3 for name, value in seconds.items()})


def run(options: Options) -> Iterator[Table | Target]:
    torch.set_num_threads(THREADS)
    portable_lib._unsafe_reset_threadpool(THREADS)
    times = {name: measure(MODELS[name], options) for name in options.cases(MODELS)}
    yield Table("Median ms", times)

    for us in OURS:
        eager = [ms["PyTorch"] / ms[us] for ms in times.values()]
        plain = [ms["onnxruntime"] / ms[us] for ms in times.values()]
        best = [np.fmin.reduce([ms[peer] for peer in PEERS]) / ms[us] for ms in times.values()]
        yield Target(f"{us} against PyTorch, geometric mean", geometric_mean(eager), at_least=1)
        yield Target(f"{us} against onnxruntime, worst model", np.min(plain), at_least=0.95)
        yield Target(f"{us} against onnxruntime, geometric mean", geometric_mean(plain), at_least=1.05)
        yield Target(f"{us} against the best peer, geometric mean", geometric_mean(best), at_least=1)
