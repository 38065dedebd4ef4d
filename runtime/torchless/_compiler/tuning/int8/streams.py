"""Plans which tensors stay in integers between convolutions, and how each is rounded."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import number_of, optional_input
from torchless._compiler.tuning.int8.calibration import Channels
from torchless._compiler.tuning.int8.layers import Layer
from torchless._compiler.tuning.int8.rounding import Rounding, smoothing_factors

INPUT_MARGIN = 1.25
"""An input may be this much larger than in any sample. A call with a larger one runs in float32."""

_POOLING_OPSET = 12


class Step(NamedTuple):
    """A convolution, an addition or a max pooling that gives integers."""

    node: ir.Node
    last: ir.Node
    """The node itself, or a ReLU after it. Rounding does the work of that, since no level stands for a negative."""
    ceiling: float
    """Where that ReLU clips, as ReLU6 does."""
    layer: Layer
    """The convolution that it is, or that it follows."""

    @property
    def result(self) -> str:
        return str(self.last.outputs[0].name)

    @property
    def operands(self) -> list[str]:
        return [str(value.name) for value in self.node.inputs[: 2 if self.node.op_type == "Add" else 1] if value]


def steps_of(graph: ir.Graph, convolutions: Sequence[Layer]) -> list[Step]:
    layers = {layer.position: layer for layer in convolutions}
    made: dict[str, Step] = {}
    for position, node in enumerate(graph):
        earlier = [made.get(str(value.name)) if value else None for value in node.inputs]
        layer = layers.get(position) or _followed_layer(node, earlier)
        if layer:
            step = Step(node, *_activation_after(node), layer)
            made[step.result] = step
    return list(made.values())


def roundings_of(steps: Sequence[Step], channels: Mapping[str, Channels], inputs: set[str]) -> dict[str, Rounding]:
    """By the tensors' names. Those that are added or pooled into one another have the same factors."""
    streams = {name: [name] for step in steps for name in (*step.operands, step.result)}
    readers = defaultdict(list)
    for step in steps:
        if step.node.op_type == "Conv":
            readers[step.operands[0]].append(step.layer)
            continue
        joined = list(dict.fromkeys(name for each in (*step.operands, step.result) for name in streams[each]))
        streams |= dict.fromkeys(joined, joined)

    roundings = {}
    for name, stream in streams.items():
        factors = smoothing_factors([channels[each] for each in stream], [r for each in stream for r in readers[each]])
        if name in inputs:
            roundings[name] = Rounding.of(channels[name], np.ones_like(factors), INPUT_MARGIN)
        else:
            roundings[name] = Rounding.of(channels[name], factors)
    for step in steps:
        if step.node.op_type == "MaxPool":
            roundings[step.result] = roundings[step.operands[0]]
        elif step.ceiling < math.inf:
            rounding = roundings[step.result]
            factors = np.minimum(rounding.factors, np.float32(step.ceiling / 255) / rounding.scale)
            roundings[step.result] = rounding._replace(factors=factors)
    return roundings


def _followed_layer(node: ir.Node, earlier: Sequence[Step | None]) -> Layer | None:
    """For an addition or a pooling whose operands are all integers, the convolution that the first came from."""
    steps = [step for step in earlier if step]
    if node.domain or not steps or len(steps) < len(earlier) or len(node.outputs) != 1:
        return None
    kinds = {(len(step.layer.weight), step.layer.weight.ndim) for step in steps}
    if node.op_type == "Add" and len(kinds) == 1 and all(step.ceiling == math.inf for step in steps):
        return steps[0].layer
    pools_integers = node.graph is not None and node.graph.opset_imports[""] >= _POOLING_OPSET
    return steps[0].layer if node.op_type == "MaxPool" and pools_integers and steps[0].ceiling == math.inf else None


def _activation_after(node: ir.Node) -> tuple[ir.Node, float]:
    result = node.outputs[0]
    readers = result.consumers()
    if node.op_type == "MaxPool" or len(readers) != 1 or result.is_graph_output():
        return node, math.inf
    (reader,) = readers
    if reader.graph is not node.graph or reader.domain:
        return node, math.inf
    if reader.op_type == "Relu":
        return reader, math.inf
    if reader.op_type == "Clip" and node.op_type == "Conv" and number_of(optional_input(reader, 1)) == 0:
        ceiling = number_of(optional_input(reader, 2))
        if ceiling is not None and ceiling > 0:
            return reader, ceiling
    return node, math.inf
