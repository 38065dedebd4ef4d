"""Writes a graph with each layer in the form that has been chosen for it."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchless._compiler import editing
from torchless._compiler.tuning.int8.calibration import Calibration
from torchless._compiler.tuning.int8.convolutions import Convolutions, ConvolutionWeights
from torchless._compiler.tuning.int8.layers import Layer
from torchless._compiler.tuning.int8.products import Products, ProductWeights
from torchless._compiler.tuning.int8.streams import roundings_of, steps_of
from torchless._compiler.tuning.int8.writer import Writer
from torchless._compiler.weights import WeightStore

SWITCHES = "int8/switches"
"""The input of a switchable model: for each layer that has a second form, whether it runs in its first."""


class Form(Enum):
    FLOAT = auto()
    BY_ROW = auto()
    """Only for a product."""
    CALIBRATED = auto()


class Rewriter:
    """Weights are rounded once, and go in one file for all the variants of the graph."""

    def __init__(self, path: Path, layers: Sequence[Layer], calibration: Calibration) -> None:
        graph = ir.load(path).graph
        steps = steps_of(graph, [layer for layer in layers if layer.is_convolution])
        roundings = roundings_of(steps, calibration.channels, {str(value.name) for value in graph.inputs})
        self._path = path
        self._store = WeightStore(path.with_suffix(".int8"), {})
        self._convolutions = ConvolutionWeights(roundings, calibration)
        self._products = ProductWeights([layer for layer in layers if not layer.is_convolution], calibration)

    def write(self, target: Path, forms: Mapping[Layer, Form], second: Mapping[Layer, Form]) -> None:
        """The layers that have a `second` form run in whichever of the two `SWITCHES` says."""
        model = ir.load(self._path)
        nodes = list(model.graph)
        write = Writer(model.graph, self._store)
        if second:
            model.graph.inputs.append(ir.val(SWITCHES, ir.DataType.BOOL, [len(second)]))
        self._write_convolutions(write, forms, second)
        products = Products(write, self._products)
        for layer, form in forms.items():
            node = nodes[layer.position]
            if layer.is_convolution:
                continue
            if layer in second:
                first, other = (self._lone_product(write, node, layer, each) for each in (form, second[layer]))
                _switch(write, node, list(second).index(layer), first, other)
            elif form is not Form.FLOAT:
                write.replace(node, products.product(node, layer, is_calibrated=form is Form.CALIBRATED))
        editing.write(model, target)

    def _write_convolutions(self, write: Writer, forms: Mapping[Layer, Form], second: Mapping[Layer, Form]) -> None:
        steps = steps_of(write.graph, [layer for layer in forms if layer.is_convolution and forms[layer] != Form.FLOAT])
        together = Convolutions(write, self._convolutions)
        for step in steps:
            if not any(layer.is_convolution for layer in second):
                write.replace(step.last, together.step(step))
            elif step.node.op_type == "Conv":  # each stands alone between floats, and its ReLU stays
                alone = write.branch(Convolutions(write, self._convolutions).step(step), step.node)
                _switch(write, step.node, list(second).index(step.layer), alone, _unchanged(write, step.node))

    def _lone_product(self, write: Writer, node: ir.Node, layer: Layer, form: Form) -> ir.Graph:
        if form is Form.FLOAT:
            return _unchanged(write, node)
        return write.branch(Products(write, self._products).product(node, layer, form is Form.CALIBRATED), node)


def _unchanged(write: Writer, node: ir.Node) -> ir.Graph:
    return write.branch(write(node.op_type, *node.inputs, attributes=node.attributes), node)


def _switch(write: Writer, node: ir.Node, index: int, first: ir.Graph, second: ir.Graph) -> None:
    switch = write("Gather", write.graph.inputs[-1], np.int64(index))
    write.replace(node, write("If", switch, attributes={"then_branch": first, "else_branch": second}))
