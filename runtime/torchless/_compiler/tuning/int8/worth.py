"""Estimates where int8 saves time. Work is counted in multiplications of float32."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from torchless._compiler.tuning.int8.calibration import Channels
from torchless._compiler.tuning.int8.layers import Layer
from torchless._compiler.tuning.int8.streams import Step, steps_of

_SAVED_SHARE = 0.65
_CONVERSION = 150
"""Scaling, rounding and transposing one value between floats and integers takes as long as so many multiplications."""
_FEW_RUNS = 2


def work_of(layer: Layer, channels: Mapping[str, Channels]) -> float:
    """What keeping the layer in float32 would cost. A convolution's input and result would have to be converted."""
    source = channels.get(layer.source)
    if source is None:
        return layer.weight.size
    if not layer.is_convolution:
        return layer.weight.size * source.positions
    values = len(source.low) + len(layer.weight) / layer.stride
    return (layer.weight.size / layer.stride + _CONVERSION * values) * source.positions


def not_worth_it(graph: ir.Graph, convolutions: Sequence[Layer], channels: Mapping[str, Channels]) -> list[Layer]:
    """The convolutions in runs that are too short to pay for the conversions at their ends.

    A network with an activation that has no integer form, such as SiLU, is mostly made of such runs.
    """
    runs = _runs_of(steps_of(graph, convolutions))
    if len(runs) <= _FEW_RUNS:
        return []
    return [step.layer for run in runs if _saving(run, channels) < 0 for step in run if step.node.op_type == "Conv"]


def _runs_of(steps: Sequence[Step]) -> list[list[Step]]:
    """The groups of steps that pass integers to one another."""
    first_of: dict[str, str] = {}
    for step in steps:
        joined = {first_of[name] for name in step.operands if name in first_of}
        first = min(joined, default=step.result)
        if len(joined) > 1:
            first_of = {name: first if other in joined else other for name, other in first_of.items()}
        first_of[step.result] = first
    runs = defaultdict(list)
    for step in steps:
        runs[first_of[step.result]].append(step)
    return list(runs.values())


def _saving(run: Sequence[Step], channels: Mapping[str, Channels]) -> float:
    nodes = {step.node for step in run}
    entering = {name for step in run for name in step.operands} - {step.result for step in run}
    leaving = {step.result for step in run if not nodes.issuperset(step.last.outputs[0].consumers())}
    converted = sum(len(channels[name].low) * channels[name].positions for name in entering | leaving)
    convolutions = [step for step in run if step.node.op_type == "Conv" and not step.layer.is_depthwise]
    work = sum(step.layer.weight.size * channels[step.result].positions for step in convolutions)
    return _SAVED_SHARE * work - _CONVERSION * converted
