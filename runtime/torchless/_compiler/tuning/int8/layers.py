"""Finds the products and convolutions that can multiply 8-bit integers."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import constant_of, operands, opset_of, optional_input
from torchless._core.dtypes import FLOAT32, Array
from torchless._trace.tensor import SMALL

_FIRST_OPSET = 11
_FEW_CHANNELS = 4
"""A convolution that reads a picture or a sound itself is among the most sensitive, and is no faster in int8."""
_DEEPEST = 2**16  # longer sums could overflow int32


@dataclass(frozen=True, eq=False)
class Layer:
    position: int
    """The index of its node in the graph."""
    source: str
    """The name of its activations."""
    weight: Array
    """A product's is `[in, out]`, and a convolution's is `[out, in / groups, ...]`."""
    groups: int = 1
    dilations: tuple[int, ...] = ()
    stride: int = 1
    """The product of a convolution's strides."""

    @property
    def is_convolution(self) -> bool:
        return self.weight.ndim > 2

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    @property
    def depth(self) -> int:
        """The number of terms in each of its sums."""
        return self.weight[0].size if self.is_convolution else len(self.weight)

    def largest_by_input(self) -> Array:
        """The largest weight that each input channel meets."""
        if not self.is_convolution:
            return np.asarray(np.maximum(self.weight.max(axis=1), -self.weight.min(axis=1)))
        by_group = np.abs(self.weight).reshape(self.groups, -1, self.weight.shape[1], self.weight[0, 0].size)
        return np.asarray(by_group.max(axis=(1, 3)).ravel())


def layers_of(model: ir.Model) -> list[Layer]:
    """Those in control flow are left out, since the samples may miss a branch."""
    if opset_of(model) < _FIRST_OPSET:
        return []
    layers = (_convolution(position, node) or _product(position, node) for position, node in enumerate(model.graph))
    return [layer for layer in layers if layer and np.isfinite(layer.weight.sum(dtype=np.float64))]


def weight_of(node: ir.Node) -> Array | None:
    """The constant `[in, out]` matrix of a plain `MatMul` or `Gemm`."""
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1 and not settings.get("transA")
    if node.domain or node.op_type not in ("MatMul", "Gemm") or not is_plain:
        return None
    weight = _matrix(node.inputs[1])
    if weight is None or weight.ndim != 2 or weight.dtype != FLOAT32:
        return None
    return weight.T if settings.get("transB") else weight


def _matrix(value: ir.Value | None) -> Array | None:
    """Exporters leave a Transpose on a weight so as to store it once."""
    transposed = operands(value, "Transpose")
    producer = value.producer() if value else None
    if not (transposed and producer):
        return constant_of(value)
    source = _matrix(transposed[0])
    return None if source is None else source.transpose(producer.attributes.get_ints("perm"))


def _product(position: int, node: ir.Node) -> Layer | None:
    weight = weight_of(node)
    if weight is None or weight.size <= SMALL or len(weight) > _DEEPEST or node.inputs[0] is None:
        return None
    return Layer(position, str(node.inputs[0].name), weight)


def _convolution(position: int, node: ir.Node) -> Layer | None:
    if node.domain or node.op_type != "Conv" or node.inputs[0] is None:
        return None
    weight = constant_of(node.inputs[1])
    bias = optional_input(node, 2)
    if weight is None or weight.dtype != FLOAT32 or weight.ndim < 3 or not 0 < weight[:1].size <= _DEEPEST // 4:
        return None
    groups = node.attributes.get_int("group", 1)
    if weight.shape[1] * groups <= _FEW_CHANNELS or (bias is not None and constant_of(bias) is None):
        return None
    dilations = tuple(node.attributes.get_ints("dilations", [1] * (weight.ndim - 2)))
    stride = math.prod(node.attributes.get_ints("strides", ()))
    return Layer(position, str(node.inputs[0].name), weight, groups, dilations, stride)
