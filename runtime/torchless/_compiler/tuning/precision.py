"""int4 and bf16, each measured against float32."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from torchless._compiler.tuning import blocks
from torchless._compiler.tuning.gaps import Gap
from torchless._compiler.tuning.trials import Trial
from torchless._core.manifest import Deviation, Graph
from torchless._engine.runner import Runner
from torchless._engine.target import Target

_FLOAT32_NOISE = 1e-5


def to_int4(
    graph: Graph, folder: Path, trial: Callable[[], Trial], target: Target, advice: str
) -> tuple[Graph, Deviation]:
    """Writes the graph with 4-bit weights to a new file. Returns it, and how far its answers are from float32's."""
    rounded, layers = blocks.rewritten(graph, folder, lambda _: blocks.Format(4, 32))
    if not any(layer.bits for layer in layers):
        return graph, unchanged("int4")
    trial().require_measurable("int4", advice)
    deviation = deviation_of("int4", trial().gap(Runner(rounded, folder, target)), trial())
    return rounded, replace(deviation, num_layers=len(layers), float_layers=blocks.float_layers(layers))


def unchanged(precision: str) -> Deviation:
    """For a method that has no layer to round."""
    return Deviation(precision, 1.0, 0.0, None, "none", 0, 0, (), 1.0, 1.0)


def in_bf16(graph: Graph, folder: Path, trial: Trial, target: Target) -> Deviation | None:
    """Measures bf16 against float32. Returns None if they agree, for then the provider has ignored the request."""
    plain = trial.gap(Runner(graph, folder, dataclasses.replace(target, bf16=False)))
    gap = trial.gap(Runner(graph, folder, dataclasses.replace(target, bf16=True)))
    is_used = gap.relative_error > max(4 * plain.relative_error, _FLOAT32_NOISE) or gap.cosine_similarity is None
    return deviation_of("bf16", gap, trial) if is_used else None


def deviation_of(name: str, gap: Gap, trial: Trial) -> Deviation:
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
