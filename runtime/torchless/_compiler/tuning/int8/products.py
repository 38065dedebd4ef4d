"""Rewrites a product with a constant matrix so that it multiplies 8-bit integers.

Weights have a scale for each column. Activations have one that the samples have fixed, or one for each row that is
found as the graph runs. Either way, no token's or request's answer depends on the others in its batch.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import constant_of, optional_input
from torchless._compiler.tuning.int8.calibration import Calibration
from torchless._compiler.tuning.int8.layers import Layer
from torchless._compiler.tuning.int8.levels import TINY, levels_of, scales_of
from torchless._compiler.tuning.int8.rounding import Rounding, smoothing_factors
from torchless._compiler.tuning.int8.writer import Writer
from torchless._core.dtypes import FLOAT32, Array

_PRODUCT = "com.microsoft.MatMulIntegerToFloat"
_BLOCKS_OPSET = 21
_MIDDLE = np.uint8(128)
_ONE = np.float32(1)
_MARGIN = 1.25  # a token may be louder than any in the samples


class ProductWeights:
    """The products' weights in int8, each rounded when it is first needed."""

    def __init__(self, layers: Sequence[Layer], calibration: Calibration) -> None:
        self.roundings: dict[str, Rounding] = {}
        """Of the activations that have been calibrated, by name."""
        for name in {layer.source for layer in layers} & calibration.channels.keys():
            channels = calibration.channels[name]
            factors = smoothing_factors([channels], [layer for layer in layers if layer.source == name])
            self.roundings[name] = Rounding.of(channels, factors, _MARGIN)
        self._calibration = calibration
        self._rounded: dict[object, tuple[Array, Array, Array]] = {}

    def of(self, layer: Layer) -> tuple[Array, Array, Array]:
        """The levels, the scales, and what the rounding takes from each column on average."""
        weight = layer.weight
        rounding = self.roundings.get(layer.source)
        key = layer if rounding else (weight.ctypes.data, weight.shape, weight.strides)  # layers may be tied
        if key not in self._rounded:
            self._rounded[key] = self._smoothed(layer, rounding.factors) if rounding else _plain(weight)
        return self._rounded[key]

    def _smoothed(self, layer: Layer, factors: Array) -> tuple[Array, Array, Array]:
        weight = layer.weight * factors[:, None]
        scales = scales_of(weight)
        levels = levels_of(weight, scales, self._calibration.covariance(layer, factors))
        mean = (self._calibration.channels[layer.source].mean / factors).astype(FLOAT32)
        return levels, scales, mean @ weight - mean @ levels * scales


def _plain(weight: Array) -> tuple[Array, Array, Array]:
    scales = scales_of(weight)
    return levels_of(weight, scales, None), scales, np.zeros_like(scales)


class Products:
    """Layers that read the same activations share their rounding."""

    def __init__(self, writer: Writer, weights: ProductWeights) -> None:
        self._write = writer
        self._weights = weights
        self._smoothed: dict[str, ir.Value] = {}
        self._calibrated: dict[str, ir.Value] = {}
        self._by_row: dict[str, tuple[ir.Value, ir.Value]] = {}

    def product(self, node: ir.Node, layer: Layer, is_calibrated: bool) -> ir.Value:
        return self._with_fixed_scale(node, layer) if is_calibrated else self._with_row_scales(node, layer)

    def _with_fixed_scale(self, node: ir.Node, layer: Layer) -> ir.Value:
        write = self._write
        name = layer.source
        scale, zero_point, _ = self._weights.roundings[name]
        if name not in self._calibrated:
            self._calibrated[name] = write("QuantizeLinear", self._smooth(node, layer), scale, zero_point)
        levels, scales, _ = self._weights.of(layer)
        bias, other_bias = self._biases(node, layer)
        result = write(_PRODUCT, self._calibrated[name], levels, scale, scales, zero_point, None, bias)
        return write("Add", result, other_bias) if other_bias else result

    def _with_row_scales(self, node: ir.Node, layer: Layer) -> ir.Value:
        write = self._write
        if layer.source not in self._by_row:
            self._by_row[layer.source] = self._round_rows(self._smooth(node, layer), len(layer.weight))
        rows, row_scales = self._by_row[layer.source]
        levels, scales, _ = self._weights.of(layer)
        result = write("Mul", write(_PRODUCT, rows, levels, _ONE, scales, _MIDDLE), row_scales)
        bias, other_bias = self._biases(node, layer)
        if bias.any():
            result = write("Add", result, bias)
        return write("Add", result, other_bias) if other_bias else result

    def _biases(self, node: ir.Node, layer: Layer) -> tuple[Array, ir.Value | None]:
        """A constant for each column, and the node's own bias if that is anything else."""
        _, _, lost = self._weights.of(layer)
        given = optional_input(node, 2)
        constant = constant_of(given)
        if constant is None or constant.shape != lost.shape:
            return lost, given
        return constant + lost, None

    def _smooth(self, node: ir.Node, layer: Layer) -> ir.Value:
        source = node.inputs[0]
        rounding = self._weights.roundings.get(layer.source)
        assert source is not None
        if layer.source not in self._smoothed:
            self._smoothed[layer.source] = self._write("Mul", source, 1 / rounding.factors) if rounding else source
        return self._smoothed[layer.source]

    def _round_rows(self, source: ir.Value, width: int) -> tuple[ir.Value, ir.Value]:
        """Returns the activations as 8-bit integers, and the scale of each row."""
        write = self._write
        high, low, total = (write.reduce(name, source, [-1]) for name in ("ReduceMax", "ReduceMin", "ReduceSum"))
        largest = write("Max", high, write("Neg", low), TINY)
        nan_or_zero = write("Sub", total, total)  # ReduceMax skips NaN, and no level stands for it
        scales = write("Add", write("Mul", largest, np.float32(1 / 127)), nan_or_zero)
        if write.opset < _BLOCKS_OPSET:
            return write("QuantizeLinear", write("Div", source, scales), _ONE, _MIDDLE), scales
        zero_points = write("Expand", _MIDDLE, write("Shape", scales))
        blocks = {"axis": -1, "block_size": width}
        return write("QuantizeLinear", source, scales, zero_points, attributes=blocks), scales
