"""Fits a compiled program to the provider and precision that were asked for, and measures what that changes."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import onnx.parser
from msgspec.structs import replace

from torchless._compiler.tuning import int8
from torchless._compiler.tuning.adapting import adapted
from torchless._compiler.tuning.precision import in_bf16, to_int8
from torchless._compiler.tuning.trials import Trial
from torchless._engine.executable import Runner
from torchless._engine.manifest import CompiledMethod, Deviation, Graph, Manifest, Request
from torchless._engine.providers import CPU
from torchless._engine.session import Session
from torchless._engine.target import Target
from torchless._errors import Error, NotFoundError, UnsupportedError
from torchless._samples import HOW_TO_SUPPLY, Samples

_PROVIDER_TOLERANCE = 2e-3  # relative; wide enough for a program in float16
_PROBE = '<ir_version: 8, opset_import: ["": 17]> probe (float[4, 4] x) => (float[4, 4] y) { y = MatMul(x, x) }'


def tuned(folder: Path, manifest: Manifest, target: Target, samples: Samples, program: Path) -> Manifest:
    """Rewrites the entry's graphs. Raises UnsupportedError if the precision cannot be had, or is not close enough."""
    request = manifest.request
    if request.precision != "float32" and manifest.format == "ptl":
        raise UnsupportedError(f"a .ptl is compiled as it runs, so its {request.precision} cannot be measured at load")
    if request.methods is None and (unknown := samples.keys() - manifest.methods.keys()):
        raise NotFoundError(f"there are samples for {sorted(unknown)}, but the methods are {list(manifest.methods)}")
    is_active = target.names == (CPU,) or _multiplies(folder, target)
    methods = dict(manifest.methods)
    for name, method in methods.items():
        if method.graph.file:
            trial = functools.cache(functools.partial(Trial, folder, manifest, method, samples.get(name, ()), target))
            advice = HOW_TO_SUPPLY.format(folder=f"{program.stem}.samples", method=name)
            methods[name] = _tuned(method, folder, trial, request, target, advice)
    if not is_active and all(method.graph.declined for method in methods.values() if method.graph.file):
        raise UnsupportedError(f"{target.names[0]} was asked for, but is not active: it would run none of the graph")
    if request.precision == "bf16" and not any(method.deviation for method in methods.values()):
        reasons = (method.graph.declined for method in methods.values() if method.graph.declined)
        reason = next(reasons, "its answers are those of float32")
        raise UnsupportedError(f"{target.names[0]} runs none of this program in bf16: {reason}")
    return replace(manifest, methods=methods)


def _tuned(
    method: CompiledMethod, folder: Path, trial: Callable[[], Trial], request: Request, target: Target, advice: str
) -> CompiledMethod:
    name, graph, deviation = method.signature.name, method.graph, None
    if target.names != (CPU,):
        graph = adapted(graph, folder, target.names)
        if not graph.declined and (reason := _disagreement(graph, folder, trial(), target)):
            graph = replace(method.graph, declined=reason)

    def measurable() -> Trial:
        if not trial().calls:
            raise UnsupportedError(
                f"{name} takes no made-up inputs, so {request.precision} cannot be measured; {advice}"
            )
        return trial()

    if request.precision == "int8":
        deviation = Deviation("int8", 1.0, 0.0, None, "none", 0, 0, ())
        if layers := int8.layers_of(folder / str(graph.file)):
            deviation = to_int8(graph, folder, layers, measurable(), target, request.min_similarity or 0.0)
    elif request.precision == "bf16" and not graph.declined:
        deviation = in_bf16(graph, folder, measurable(), target)
    if deviation and deviation.similarity < (request.min_similarity or 0.0):
        measure = "cosine similarity" if deviation.deciding_share is None else "share of equal outputs"
        raise UnsupportedError(
            f"in {deviation.name}, {name} has a {measure} of {deviation.similarity:.6g} to float32 on "
            f"{deviation.inputs} inputs, under the least allowed, {request.min_similarity}; use float32, lower "
            "min_similarity (--min-similarity)" + ("" if deviation.inputs == "supplied" else f", or {advice}")
        )
    return replace(method, graph=graph, deviation=deviation)


def _multiplies(folder: Path, target: Target) -> bool:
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
