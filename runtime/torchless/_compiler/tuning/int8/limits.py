"""Finds which inputs are like enough to the samples for the scales that those have fixed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchless._compiler.checking.samples import Inputs
from torchless._compiler.tuning.int8.streams import INPUT_MARGIN
from torchless._core.dtypes import Array
from torchless._core.manifest import Graph, InputLimits, peaks_along

_QUIETEST = 1 / 8
"""Of the peak of the quietest sample. At that, an input has lost three of its eight bits."""
_CHANNEL_MARGIN = 2.5  # a channel has shown fewer of its values than the whole input has
_LEAST_PER_CHANNEL = 64
_MOST_CHANNELS = 4096
_IGNORE_MAGNITUDE = frozenset("Shape Size Equal Less LessOrEqual Greater GreaterOrEqual Not NonZero".split())
_TAKE_INDICES = frozenset("Gather GatherElements GatherND Slice".split())


def input_limits(graph: Graph, folder: Path, calls: Sequence[Inputs]) -> dict[int, InputLimits]:
    """By the inputs' indices."""
    values = {value.name: value for value in ir.load(folder / str(graph.file)).graph.inputs}
    limits = {}
    for index, given in enumerate(zip(*calls, strict=True)):
        value = values.get(graph.inputs[index])
        arrays = [np.asarray(each) for each in given]
        kind = arrays[0].dtype.kind
        if value is not None and (kind in "fV" or (kind in "iu" and _becomes_float(value))):
            limits[index] = _limits_of(
                [np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in arrays]
            )
    return limits


def _becomes_float(integers: ir.Value) -> bool:
    """As the bytes of a picture or the samples of a sound do. Tokens only choose rows."""
    reached = [integers]
    seen = {integers}
    for value in reached:
        for node, position in value.uses():
            if node.op_type in _IGNORE_MAGNITUDE or (node.op_type in _TAKE_INDICES and position > 0):
                continue
            cast_to = node.attributes.get_int("to") if node.op_type == "Cast" else None
            if node.op_type in ("DequantizeLinear", "CastLike") or (
                cast_to and ir.DataType(cast_to).is_floating_point()
            ):
                return True
            if cast_to != ir.DataType.BOOL:
                reached.extend(output for output in node.outputs if output not in seen)
                seen.update(node.outputs)
    return False


def _limits_of(arrays: Sequence[Array]) -> InputLimits:
    low = min(float(array.min(initial=0)) for array in arrays)
    high = max(float(array.max(initial=0)) for array in arrays)
    least_peak = min(float(np.abs(array).max(initial=0)) for array in arrays)
    by_channel = {}
    for axis in _channel_axes(arrays):
        peaks = _CHANNEL_MARGIN * np.max([peaks_along(array, axis) for array in arrays], axis=0)
        if 2 * peaks.min() < max(high, -low):  # or else the whole input's range says nearly as much, and costs less
            by_channel[axis] = tuple(peaks.tolist())
    return InputLimits(INPUT_MARGIN * low, INPUT_MARGIN * high, _QUIETEST * least_peak, by_channel)


def _channel_axes(arrays: Sequence[Array]) -> list[int]:
    """A convolution has its channels on axis 1, and a product on the last. A picture has them on the shorter one."""
    first = arrays[0]
    if first.ndim < 2 or any(array.ndim != first.ndim or not array.size for array in arrays):
        return []
    axes = sorted({1, first.ndim - 1}, key=first.shape.__getitem__)[: 1 if first.ndim > 3 else 2]
    most = min(_MOST_CHANNELS, sum(array.size for array in arrays) // _LEAST_PER_CHANNEL)
    return [
        axis
        for axis in axes
        if {array.shape[axis] for array in arrays} == {first.shape[axis]} and first.shape[axis] <= most
    ]
