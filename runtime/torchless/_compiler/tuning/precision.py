"""int8, int4 and bf16, each measured against float32."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from torchless._compiler.tuning import blocks, int8
from torchless._compiler.tuning.gaps import Gap
from torchless._compiler.tuning.sensitivity import sensitive_layers
from torchless._compiler.tuning.trials import Trial
from torchless._compiler.weights import WeightStore
from torchless._core.dtypes import Array
from torchless._core.manifest import Deviation, Graph
from torchless._engine.runner import Runner
from torchless._engine.target import Target

# Real inputs differ from the samples, which may therefore use only a share of the allowed loss.
_SHARE_FOR_WORST_SAMPLE = 0.5
_SHARE_FOR_ALL_SAMPLES = 0.9
_FLOAT32_NOISE = 1e-5


def to_int8(
    graph: Graph, folder: Path, layers: Sequence[int8.Layer], trial: Trial, target: Target, min_similarity: float
) -> tuple[Graph, Deviation]:
    """Writes the graph in int8 to a new file. Returns that graph, and how far its answers are from float32's."""
    path = folder / str(graph.file)
    goal = math.sqrt(2 * (1 - min_similarity))  # 1 - cosine = error^2 / 2
    draft = folder / "variant.onnx"
    weights = WeightStore(path.with_suffix(".int8"), {})

    def variant(chosen: Sequence[int8.Layer], switchable: bool = False) -> Runner:
        draft.write_bytes(int8.rewritten(path, chosen, weights, switchable))
        inputs = (*graph.inputs, int8.SWITCHES) if switchable else graph.inputs
        return Runner(replace(graph, file=draft.name, inputs=inputs), folder, target)

    def sensitive(runner: Runner) -> list[int]:
        def error_of(switches: Array, num_calls: int | None) -> float:
            return _error_with_margin(trial.gap(runner, switches, num_calls=num_calls))

        return sensitive_layers([layer.levels.size for layer in layers], error_of, goal)

    gap = trial.gap(variant(layers))
    kept = []
    if _error_with_margin(gap) > goal:
        kept = sensitive(variant(layers, switchable=True))
        gap = trial.gap(variant([layer for index, layer in enumerate(layers) if index not in kept]))
    graph = replace(graph, file=draft.replace(path.with_suffix(".int8.onnx")).name)
    float_layers = tuple({"index": index, "shape": layers[index].levels.shape} for index in kept)
    return graph, replace(_deviation("int8", gap, trial), num_layers=len(layers), float_layers=float_layers)


def to_int4(
    graph: Graph, folder: Path, trial: Callable[[], Trial], target: Target, advice: str
) -> tuple[Graph, Deviation]:
    """Writes the graph with 4-bit weights to a new file. Returns it, and how far its answers are from float32's."""
    rounded, layers = blocks.rewritten(graph, folder, lambda _: blocks.Format(4, 32))
    if not any(layer.bits for layer in layers):
        return graph, unchanged("int4")
    trial().require_measurable("int4", advice)
    deviation = _deviation("int4", trial().gap(Runner(rounded, folder, target)), trial())
    return rounded, replace(deviation, num_layers=len(layers), float_layers=blocks.float_layers(layers))


def unchanged(precision: str) -> Deviation:
    """For a method that has no layer to round."""
    return Deviation(precision, 1.0, 0.0, None, "none", 0, 0, (), 1.0, 1.0)


def in_bf16(graph: Graph, folder: Path, trial: Trial, target: Target) -> Deviation | None:
    """Measures bf16 against float32. Returns None if they agree, for then the provider has ignored the request."""
    plain = trial.gap(Runner(graph, folder, dataclasses.replace(target, bf16=False)))
    gap = trial.gap(Runner(graph, folder, dataclasses.replace(target, bf16=True)))
    is_used = gap.relative_error > max(4 * plain.relative_error, _FLOAT32_NOISE) or gap.cosine_similarity is None
    return _deviation("bf16", gap, trial) if is_used else None


def _error_with_margin(gap: Gap) -> float:
    return max(
        gap.relative_error / math.sqrt(_SHARE_FOR_WORST_SAMPLE),
        gap.centered_error / math.sqrt(_SHARE_FOR_ALL_SAMPLES),
    )


def _deviation(name: str, gap: Gap, trial: Trial) -> Deviation:
    return Deviation(
        name,
        gap.cosine_similarity,
        gap.largest_error,
        gap.share_equal,
        trial.source,
        len(trial.calls),
        centered_similarity=gap.centered_similarity,
        same_top_choice=gap.same_top_choice,
    )
