"""Folds batch norm, and other constant scales and shifts of channels, into the convolution before them.

onnxruntime would do so at every start, with all the weights in memory once more for each step.
"""

import math

import numpy as np
import onnx_ir as ir

from torchless._compiler.fusions.patterns import attribute
from torchless._core.dtypes import FLOAT32, FLOAT64, Array
from torchless._trace import Builder, Tensor, made_by

_ARITHMETIC: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
}
_DEEPEST_ARITHMETIC = 8
_MOST_CHANNELS = 2**16


def fold_into_convolutions(builder: Builder) -> bool:
    """Returns whether anything was folded."""
    convolutions = [node for node in builder.main if node.op_type == "Conv"]
    with np.errstate(all="ignore"):
        return sum(_fold(builder, node) for node in convolutions) > 0


def _fold(builder: Builder, node: ir.Node) -> bool:
    last = result = builder.tensor_of(node.outputs[0])
    _, *given = made_by(result, "Conv")
    constants = _constants(given)
    if result.dtype != FLOAT32 or constants is None:
        return False
    weight = constants[0]
    bias = constants[1] if len(constants) == 2 else np.zeros(len(weight))
    scale = np.ones(len(weight))
    while len(readers := last.value.consumers()) == 1 and readers[0].graph is builder.main:
        affine = _affine(builder, readers[0], last)
        if affine is None:
            break
        factor, shift = affine
        scale = scale * factor
        bias = bias * factor + shift
        last = builder.tensor_of(readers[0].outputs[0])
    if last is result:
        return False
    folded = (weight.T * scale).T.astype(FLOAT32, order="C"), bias.astype(FLOAT32)
    if not (scale.all() and all(np.isfinite(array).all() for array in folded)):  # or NaN would arise elsewhere
        return False
    node.resize_inputs(3)
    for index, array in enumerate(folded, 1):
        node.replace_input_with(index, builder.constant(array).value)
    last.value.replace_all_uses_with(result.value)
    return True


def _affine(builder: Builder, node: ir.Node, input: Tensor) -> tuple[Array | float, Array | float] | None:
    """What the node multiplies each channel of `input` by, and what it then adds, if that is all that it does."""
    if node.op_type not in ("BatchNormalization", "Mul", "Add"):
        return None
    result = builder.tensor_of(node.outputs[0])
    others = [operand for operand in made_by(result, node.op_type) if operand.value is not input.value]
    constants = _constants(others, _DEEPEST_ARITHMETIC)
    if result.shape != input.shape or not constants:
        return None
    if node.op_type == "BatchNormalization":
        weight, bias, mean, variance = (array.astype(FLOAT64) for array in constants)
        scale = weight / np.sqrt(variance + attribute(result, "epsilon"))
        return scale, bias - mean * scale
    (constant,) = constants
    channels = constant.shape[1 - input.ndim] if constant.ndim >= input.ndim - 1 else 1
    if constant.size != channels:
        return None
    return (constant.ravel(), 0.0) if node.op_type == "Mul" else (1.0, constant.ravel())


def _constants(tensors: list[Tensor], depth: int = 0) -> list[Array] | None:
    arrays = [array for tensor in tensors if (array := _value_of(tensor, depth)) is not None]
    return arrays if len(arrays) == len(tensors) else None


def _value_of(tensor: Tensor, depth: int) -> Array | None:
    """A constant, or arithmetic on constants. A detector's frozen batch norm works out its scale in the graph."""
    node = tensor.value.producer()
    if tensor.data is not None or node is None or not depth:
        return tensor.data
    sizes = [size for size in tensor.shape if isinstance(size, int)]
    if tensor.dtype != FLOAT32 or len(sizes) < tensor.ndim or math.prod(sizes) > _MOST_CHANNELS:
        return None
    operands = made_by(tensor, node.op_type) if node.op_type in (*_ARITHMETIC, "Reshape") else []
    arrays = _constants(operands, depth - 1)
    if not arrays:
        return None
    return arrays[0].reshape(sizes) if node.op_type == "Reshape" else np.asarray(_ARITHMETIC[node.op_type](*arrays))
