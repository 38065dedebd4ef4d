"""Rewrites a graph's products and convolutions so that they multiply 8-bit integers."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace

from torchless._compiler.tuning.int8.calibration import Calibration, calibrate
from torchless._compiler.tuning.int8.layers import Layer, layers_of
from torchless._compiler.tuning.int8.limits import input_limits
from torchless._compiler.tuning.int8.rewriting import Form
from torchless._compiler.tuning.int8.search import Search
from torchless._compiler.tuning.int8.streams import steps_of
from torchless._compiler.tuning.int8.worth import not_worth_it
from torchless._compiler.tuning.precision import deviation_of, unchanged
from torchless._compiler.tuning.trials import Trial
from torchless._core.manifest import Calibrated, Deviation, Graph
from torchless._engine.target import Target

__all__ = ["layers_in", "to_int8"]


def layers_in(graph: Graph, folder: Path) -> list[Layer]:
    return layers_of(ir.load(folder / str(graph.file)))


def to_int8(
    graph: Graph, folder: Path, found: Sequence[Layer], trial: Trial, target: Target, min_similarity: float
) -> tuple[Graph, Deviation]:
    """Writes the graph in int8 to a new file. Returns that graph, and how far its answers are from float32's."""
    why_uncalibrated = "the method has state" if graph.state else trial.why_unfit_to_calibrate()
    if why_uncalibrated:
        layers = [layer for layer in found if not layer.is_convolution]
        calibration = Calibration({}, {})
    else:
        layers, calibration = _calibrated_layers(graph, folder, found, trial, target)
    if not layers:
        return graph, replace(unchanged("int8"), why_uncalibrated=why_uncalibrated)

    search = Search(graph, folder, layers, calibration, trial, target)
    forms, gap = search.run(min_similarity)
    kept = [(index, layer) for index, layer in enumerate(layers) if forms[layer] is Form.FLOAT]
    deviation = replace(
        deviation_of("int8", gap, trial),
        num_layers=len(layers),
        float_layers=tuple({"index": index, "shape": layer.weight.shape} for index, layer in kept),
        num_calibrated=sum(form is Form.CALIBRATED for form in forms.values()),
        why_uncalibrated=why_uncalibrated,
    )
    limits = input_limits(graph, folder, trial.calls) if deviation.num_calibrated else {}
    calibrated = Calibrated(limits, str(graph.file)) if limits else None
    return replace(graph, file=search.file.name, calibrated=calibrated), deviation


def _calibrated_layers(
    graph: Graph, folder: Path, found: Sequence[Layer], trial: Trial, target: Target
) -> tuple[list[Layer], Calibration]:
    """Convolutions are left out where they would be no faster, and all are if any of their ranges is unknown."""
    nodes = ir.load(folder / str(graph.file)).graph
    convolutions = [layer for layer in found if layer.is_convolution]
    of_products = {layer.source: layer for layer in found if not layer.is_convolution}
    of_maps = {name: step.layer for step in steps_of(nodes, convolutions) for name in (*step.operands, step.result)}
    both = of_products.keys() & of_maps.keys()  # their channels lie on two axes
    tensors = {name: layer for name, layer in (of_products | of_maps).items() if name not in both}
    calibration = calibrate(graph, folder, found, tensors, trial, target)
    are_known = of_maps.keys() <= calibration.channels.keys()
    left_out = not_worth_it(nodes, convolutions, calibration.channels) if are_known else convolutions
    return [layer for layer in found if layer not in left_out], calibration
