"""Rewrites convolutions, and the additions and poolings between them, so that they take and give 8-bit integers."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import constant_of, optional_input
from torchless._compiler.tuning.int8.calibration import Calibration
from torchless._compiler.tuning.int8.layers import Layer
from torchless._compiler.tuning.int8.levels import levels_of, scales_of
from torchless._compiler.tuning.int8.rounding import Rounding
from torchless._compiler.tuning.int8.streams import Step
from torchless._compiler.tuning.int8.writer import Writer
from torchless._core.dtypes import FLOAT32, Array

_LARGEST_BIAS = 2**30


class ConvolutionWeights:
    """The convolutions' weights in int8, each rounded when it is first needed."""

    def __init__(self, roundings: Mapping[str, Rounding], calibration: Calibration) -> None:
        self.roundings = roundings
        self._calibration = calibration
        self._rounded: dict[Layer, tuple[Array, Array, Array]] = {}

    def of(self, step: Step) -> tuple[Array, Array, Array]:
        """The levels, their scales and the bias, with the factors of the input's and the result's channels in them."""
        if step.layer not in self._rounded:
            self._rounded[step.layer] = self._round(step)
        return self._rounded[step.layer]

    def _round(self, step: Step) -> tuple[Array, Array, Array]:
        layer = step.layer
        source = self.roundings[layer.source]
        result_factors = self.roundings[step.result].factors
        outputs, inputs, *kernel = layer.weight.shape

        def by_term(values: Array) -> Array:
            """Values for the input's channels, as `[depth, out]`."""
            by_output = np.repeat(values.reshape(layer.groups, inputs), outputs // layer.groups, axis=0)
            return np.tile(by_output.T, (layer.depth // inputs, 1))

        # The kernels sum in this order, with the input's channels next to one another.
        weight = layer.weight.reshape(outputs, inputs, -1).T.reshape(layer.depth, outputs)
        factors = by_term(source.factors)
        weight = weight * factors / result_factors
        given = constant_of(optional_input(step.node, 2))
        bias = (np.zeros(outputs) if given is None else given.astype(np.float64)) / result_factors
        least_scales = (np.abs(bias) / source.scale / _LARGEST_BIAS).astype(FLOAT32)
        scales = np.maximum(scales_of(weight, is_summed_in_pairs=not layer.is_depthwise), least_scales)
        levels = levels_of(weight, scales, self._calibration.covariance(layer, factors[:, 0]))

        means = by_term(self._calibration.channels[layer.source].mean / source.factors)
        bias += ((weight - levels * scales) * means).sum(axis=0)  # what the rounding takes on average
        as_stored = levels.reshape(-1, inputs, outputs).T.reshape(outputs, inputs, *kernel)
        return as_stored, scales, np.rint(bias / source.scale / scales).astype(np.int32)


class Convolutions:
    """Every step also gives its result as floats. Those nodes are dead, and are removed, where only steps read it."""

    def __init__(self, writer: Writer, weights: ConvolutionWeights) -> None:
        self._write = writer
        self._weights = weights
        self._levels: dict[str, ir.Value] = {}

    def step(self, step: Step) -> ir.Value:
        """The step's result as floats."""
        write = self._write
        node = step.node
        result = self._weights.roundings[step.result]
        operands = [self._operand(value, step) for value in node.inputs[: len(step.operands)] if value]
        if node.op_type == "MaxPool":
            levels = write("MaxPool", operands[0][0], attributes=node.attributes)
        elif node.op_type == "Add":
            levels = write("com.microsoft.QLinearAdd", *operands[0], *operands[1], result.scale, result.zero_point)
        else:
            weight, scales, bias = self._weights.of(step)
            constants = weight, scales, np.int8(0), result.scale, result.zero_point, bias
            levels = write("QLinearConv", *operands[0], *constants, attributes=node.attributes)
        self._levels[step.result] = levels
        floats = write("DequantizeLinear", levels, result.scale, result.zero_point)
        return self._scaled(floats, result.factors, step)

    def _operand(self, value: ir.Value, step: Step) -> tuple[ir.Value, np.float32, np.uint8]:
        name = str(value.name)
        scale, zero_point, factors = self._weights.roundings[name]
        if name not in self._levels:
            self._levels[name] = self._write(
                "QuantizeLinear", self._scaled(value, 1 / factors, step), scale, zero_point
            )
        return self._levels[name], scale, zero_point

    def _scaled(self, value: ir.Value, factors: Array, step: Step) -> ir.Value:
        if (factors == 1).all():
            return value
        return self._write("Mul", value, factors.reshape(1, -1, *[1] * (step.layer.weight.ndim - 2)))
