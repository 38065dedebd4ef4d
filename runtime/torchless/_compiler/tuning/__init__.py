"""Fits a compiled method to the provider and precision that were asked for, and measures what that changes."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx.parser
from msgspec.structs import replace

from torchless._compiler import repairs
from torchless._compiler.checking.running import Subject
from torchless._compiler.tuning import int8, language
from torchless._compiler.tuning.adapting import adapted
from torchless._compiler.tuning.precision import in_bf16, to_int4, unchanged
from torchless._compiler.tuning.trials import Trial
from torchless._core.errors import Error, UnsupportedError
from torchless._core.machine import CPU
from torchless._core.manifest import CompiledMethod, Deviation, Graph, Manifest, Request
from torchless._engine.runner import Runner
from torchless._engine.samples import Sample
from torchless._engine.session import Session
from torchless._engine.target import Target

_PROVIDER_TOLERANCE = 2e-3  # relative; wide enough for a program in float16
_PROBE = '<ir_version: 8, opset_import: ["": 17]> probe (float[4, 4] x) => (float[4, 4] y) { y = MatMul(x, x) }'


def tuned(
    method: CompiledMethod, folder: Path, trial: Callable[[], Trial], request: Request, target: Target, advice: str
) -> CompiledMethod:
    """Fits a method, as compiled for the CPU provider, to the request.

    Raises UnsupportedError if its answers in the requested precision are too far from float32's.
    """
    graph = for_providers(method.graph, folder, target)
    if target.names != (CPU,) and not graph.declined:
        reason = _disagreement(graph, folder, trial(), target)
        if reason:
            graph = replace(method.graph, declined=reason)

    deviation = None
    if request.precision == "int8":
        deviation = unchanged("int8")
        layers = int8.layers_in(graph, folder)
        if layers:
            trial().require_measurable(request.precision, advice)
            graph, deviation = int8.to_int8(graph, folder, layers, trial(), target, request.min_similarity or 0.0)
    elif request.precision == "int4":
        graph, deviation = to_int4(graph, folder, trial, target, advice)
    elif request.precision == "bf16" and not graph.declined:
        trial().require_measurable(request.precision, advice)
        deviation = in_bf16(graph, folder, trial(), target)
    if deviation:
        _require_similar(method.signature.name, deviation, request.min_similarity or 0.0, advice)
    return replace(method, graph=graph, deviation=deviation)


def tuned_on_text(
    method: CompiledMethod, subject: Subject, supplied: Sequence[Sample], request: Request, advice: str
) -> CompiledMethod:
    """Like `tuned`, for a language model whose conversations share a pass."""
    if request.precision == "float32":
        return method
    method = language.quantized(method, subject, supplied, request.precision, request.min_similarity or 0.0)
    if method.deviation:
        _require_similar(method.signature.name, method.deviation, request.min_similarity or 0.0, advice)
    return method


def for_providers(graph: Graph, folder: Path, target: Target) -> Graph:
    """Adapts the CPU provider's graph to the target. If that would get it wrong, it is only marked as declined."""
    if target.names == (CPU,):
        return graph
    spelled = adapted(repairs.for_other_providers(graph, folder), folder, target.names)
    return replace(graph, declined=spelled.declined) if spelled.declined else spelled


def require_provider_in_use(folder: Path, manifest: Manifest, target: Target) -> None:
    """Raises UnsupportedError if the tuned program has nothing of the provider or of the bf16 that was asked for."""
    methods = manifest.methods.values()
    graphs = [method.graph for method in methods if method.graph.file]
    if target.names != (CPU,) and not _provider_starts(folder, target) and all(graph.declined for graph in graphs):
        raise UnsupportedError(f"{target.names[0]} was asked for, but is not active: it would run none of the graph")
    if manifest.request.precision == "bf16" and not any(method.deviation for method in methods):
        reason = next((graph.declined for graph in graphs if graph.declined), "its answers are those of float32")
        raise UnsupportedError(f"{target.names[0]} runs none of this program in bf16: {reason}")


def _require_similar(name: str, deviation: Deviation, min_similarity: float, advice: str) -> None:
    measure, similarity = deviation.weakest_measure()
    if max(similarity, 0) < min_similarity:  # a threshold of 0 accepts anything
        raise UnsupportedError(
            f"in {deviation.name}, {name} has a {measure} of {similarity:.6g} to float32 on "
            f"{deviation.inputs} inputs, under the least allowed, {min_similarity}; use float32, lower "
            "min_similarity (--min-similarity)" + ("" if deviation.inputs == "supplied" else f", or {advice}")
        )


def _provider_starts(folder: Path, target: Target) -> bool:
    """Tells a provider that cannot start, for want of a driver or for a bad option, from one that fails a graph."""
    probe = folder / "probe.onnx"
    probe.write_bytes(onnx.parser.parse_model(_PROBE).SerializeToString())
    session = Session(probe, target)
    probe.unlink()
    return target.names[0] in session.providers


def _disagreement(graph: Graph, folder: Path, trial: Trial, target: Target) -> str | None:
    """How the provider fails the graph in float32, if it does."""
    try:
        runner = Runner(graph, folder, dataclasses.replace(target, bf16=False))
        if runner.session is None or target.names[0] not in runner.session.providers:
            return f"{target.names[0]} takes none of its graph"
        gap = trial.gap(runner)
    except Error as error:
        return f"{target.names[0]} fails on it ({str(error)[:200]})"
    if gap.relative_error > _PROVIDER_TOLERANCE or gap.share_equal not in (None, 1.0):
        return f"{target.names[0]} gave other answers on {trial.source} inputs"
    return None
