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
FLOAT32, INT8 = PEERS | OURS, "torchless-int8"


def quantized(model: Model, expected: np.ndarray) -> tuple[dict[str, Call], dict[str, float | str]]:
    """The int8 contestant, unless its load is refused, and how close it stays to float32."""
    try:
        module = loaded("model.pt2", model, precision="int8")
    except torchless.LoadError as error:
        return {}, {"Refused": str(error)}
    call = calling(module, model)
    found, wanted = call().ravel().astype(np.float64), expected.ravel().astype(np.float64)
    cosine = found @ wanted / np.linalg.norm(found) / np.linalg.norm(wanted)
    reported = module.method_meta()["precision"]["cosine_similarity"]
    return {INT8: call}, {"Similarity reported": f"{reported:.4f}", "Similarity to PyTorch": f"{cosine:.4f}"}


@torch.no_grad()
def measure(model: Model, options: Options) -> tuple[Figures, dict[str, float | str]]:
    names, expected = options.contestants([*FLOAT32, INT8]), np.load(model.exported() / "answers.npz")["output"]
    calls = {name: FLOAT32[name](model) for name in names if name != INT8}
    for name, call in calls.items():  # a fast wrong answer is no result
        np.testing.assert_allclose(np.asarray(call()), expected, rtol=1e-3, atol=1e-3, err_msg=name)
    int8, closeness = quantized(model, expected) if INT8 in names and model.transformer else ({}, {})
    seconds = interleaved(calls | int8, options.rounds or 14, calls=2)
    return Figures({name: value * 1e3 for name, value in seconds.items()}), closeness


def run(options: Options) -> Iterator[Table | Target]:
    torch.set_num_threads(THREADS)
    portable_lib._unsafe_reset_threadpool(THREADS)
    times, closeness = {}, {}
    for name in options.cases(MODELS):
        times[name], closeness[name] = measure(MODELS[name], options)
    yield Table("Median ms", times)

    ratios = {name: {} for name in times}
    for us in OURS:
        plain = [ms["onnxruntime"] / ms[us] for ms in times.values()]
        best = [np.fmin.reduce([ms[peer] for peer in PEERS]) / ms[us] for ms in times.values()]
        for row, *pair in zip(ratios.values(), plain, best, strict=True):
            row[f"{us} against onnxruntime"], row[f"{us} against the best peer"] = pair
        yield Target(f"{us} against onnxruntime, worst model", np.min(plain), at_least=0.95)
        yield Target(f"{us} against onnxruntime, geometric mean", geometric_mean(plain), at_least=1.05)
        yield Target(f"{us} against the best peer, geometric mean", geometric_mean(best), at_least=1)
    yield Table("Times as fast", ratios)

    if gains := {name: ms["torchless-pt2"] / ms[INT8] for name, ms in times.items() if closeness[name]}:
        yield Table("int8", {name: {"Times as fast as float32": gains[name], **closeness[name]} for name in gains})
        counted = [1 if "Refused" in closeness[name] else gain for name, gain in gains.items()]
        yield Target(f"{INT8} against our float32, geometric mean", geometric_mean(counted), at_least=1.8)
