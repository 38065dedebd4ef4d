"""Runs a graph on samples, and finds the range of each channel of its activations, and how they move together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from torchless._compiler import editing
from torchless._compiler.tuning.int8.layers import Layer
from torchless._compiler.tuning.int8.writer import Writer
from torchless._compiler.tuning.trials import Trial
from torchless._compiler.weights import WeightStore
from torchless._core.dtypes import Array
from torchless._core.manifest import Graph
from torchless._engine.runner import Runner
from torchless._engine.target import Target

_DEEPEST_COVARIANCE = 1200  # its inverse takes time by the cube of this
_LEAST_TOKENS = 8
_ROWS_PER_CALL = 1024
_IMAGES_PER_CALL = 4
_DAMPING = 0.05


@dataclass(frozen=True)
class Channels:
    """Of one tensor. Each array has a value for each channel."""

    low: Array
    high: Array
    mean: Array
    positions: float
    """How many values a channel has in a call, on average."""


@dataclass(frozen=True)
class Calibration:
    channels: Mapping[str, Channels]
    """By the tensors' names. One that was empty, or was not always finite, is left out."""
    covariances: Mapping[Layer, Array]
    """Of what a layer multiplies, in the order of its sums. Only those that are not too deep have one."""

    def covariance(self, layer: Layer, factors: Array) -> Array | None:
        """For inputs that are divided by the factors, damped so that it can be inverted."""
        found = self.covariances.get(layer)
        if found is None:
            return None
        scaled = found / np.outer(factors, factors).astype(np.float64)
        typical = scaled.diagonal().mean()
        return scaled / typical + _DAMPING * np.eye(len(scaled)) if 0 < typical < np.inf else None


def calibrate(
    graph: Graph, folder: Path, layers: Sequence[Layer], tensors: Mapping[str, Layer], trial: Trial, target: Target
) -> Calibration:
    """`tensors` has the name of each tensor to measure, with a layer for which its channels lie the same way."""
    model = ir.load(folder / str(graph.file))
    values = ir.convenience.create_value_mapping(model.graph)
    write = Writer(model.graph, WeightStore(folder / "probes", {}))
    shallow = [layer for layer in layers if layer.source in tensors and _has_covariance(layer)]
    readers = {_view_of(layer): layer for layer in shallow}
    outputs = [_summary(write, values[name], layer) for name, layer in tensors.items()]
    outputs += [_excerpt(write, values[layer.source], layer) for layer in readers.values()]
    model.graph.extend(write.take(model.graph[-1]))
    for output in outputs:
        output.dtype = ir.DataType.FLOAT
        model.graph.outputs.append(output)
    path = folder / "probed.onnx"
    editing.write(model, path)
    probed = replace(graph, file=path.name, outputs=tuple(output.name for output in outputs), shapes={})
    runner = Runner(probed, folder, target)
    path.unlink()

    summaries = []
    moments = {view: _Moments(layer) for view, layer in readers.items()}
    for results in trial.calibration_results(runner):
        summaries.append(results[: len(tensors)])
        for each, excerpt in zip(moments.values(), results[len(tensors) :], strict=True):
            each.add(excerpt)
    found = {name: _channels_of(calls) for name, calls in zip(tensors, zip(*summaries, strict=True), strict=True)}
    channels = {name: each for name, each in found.items() if each and _is_enough(each, tensors[name])}
    covariances = {view: each.covariance() for view, each in moments.items() if readers[view].source in channels}
    return Calibration(channels, {layer: covariances[_view_of(layer)] for layer in shallow if layer.source in channels})


class _Moments:
    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._random = np.random.default_rng(0)
        self._count = 0
        self._sum = np.zeros(layer.depth)
        self._products = np.zeros((layer.depth, layer.depth))

    def add(self, excerpt: Array) -> None:
        rows = self._windows(excerpt) if self._layer.is_convolution else excerpt
        with np.errstate(all="ignore"):
            self._count += len(rows)
            self._sum += rows.sum(axis=0, dtype=np.float64)
            self._products += rows.T @ rows

    def covariance(self) -> Array:
        """Few rows agree by chance, so the diagonal is trusted more for them. The bias makes up for the mean."""
        mean = self._sum / max(self._count, 1)
        moments = self._products / max(self._count, 1)
        chance = len(mean) / max(self._count, 1)
        return np.asarray(moments - 0.9 * np.outer(mean, mean) + np.diag(chance * moments.diagonal()))

    def _windows(self, images: Array) -> Array:
        """What the kernel covers at random places, with the channels last."""
        kernel = self._layer.weight.shape[2:]
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, self._layer.dilations, strict=True)]
        padded = np.pad(np.moveaxis(images, 1, -1), [(0, 0), *((span // 2, span // 2) for span in spans), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(1, len(spans) + 1))  # type: ignore[call-overload]
        places = windows.shape[: len(spans) + 1]
        count = int(np.prod(places))
        chosen = windows[np.unravel_index(self._random.choice(count, min(count, _ROWS_PER_CALL), False), places)]
        taps = chosen[(..., *(slice(None, None, step) for step in self._layer.dilations))]
        return np.asarray(np.moveaxis(taps, 1, -1).reshape(-1, self._layer.depth))


def _is_enough(channels: Channels, layer: Layer) -> bool:
    """A classifier's last product sees one row a call, whose channels stand for classes that the samples lack."""
    return layer.is_convolution or channels.positions >= _LEAST_TOKENS


def _has_covariance(layer: Layer) -> bool:
    return layer.groups == 1 and layer.depth <= _DEEPEST_COVARIANCE


def _view_of(layer: Layer) -> object:
    """Layers with the same view multiply the same numbers."""
    return layer.source, layer.weight.shape[2:], layer.dilations


def _as_rows(write: Writer, tensor: ir.Value, layer: Layer) -> ir.Value:
    return tensor if layer.is_convolution else write("Reshape", tensor, np.array([-1, layer.depth]))


def _summary(write: Writer, tensor: ir.Value, layer: Layer) -> ir.Value:
    """Each channel's least, greatest and mean value, and then the tensor's size once for each."""
    rows = _as_rows(write, tensor, layer)
    axes = [0, *range(2, layer.weight.ndim)]
    figures = [write.reduce(operator, rows, axes) for operator in ("ReduceMin", "ReduceMax", "ReduceMean")]
    size = write("Cast", write("Size", rows), attributes={"to": ir.DataType.FLOAT})
    return write("Concat", *figures, write("Expand", size, write("Shape", figures[0])), attributes={"axis": 0})


def _excerpt(write: Writer, tensor: ir.Value, layer: Layer) -> ir.Value:
    count = _IMAGES_PER_CALL if layer.is_convolution else _ROWS_PER_CALL
    return write("Slice", _as_rows(write, tensor, layer), np.array([0]), np.array([count]))


def _channels_of(summaries: Iterable[Array]) -> Channels | None:
    low, high, mean, size = np.array([each.reshape(4, -1) for each in summaries], np.float64).transpose(1, 0, 2)
    if not (size.all() and np.isfinite([low, high, mean]).all()):
        return None
    positions = float(size.mean() / size.shape[1])
    return Channels(low.min(axis=0), high.max(axis=0), np.average(mean, axis=0, weights=size), positions)
