"""Changed copies of a graph, for when two right graphs cannot be expected to give the same answers."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import Patch, number_of, operands, standard_nodes
from torchless._compiler.repairs.quantization import BIAS_ROUNDING_STEPS

_RANDOM = frozenset("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial".split())
_ROUNDING = ("Round", "QuantizeLinear", "DynamicQuantizeLinear")
_INEXACT = frozenset(
    """Attention AveragePool BatchNormalization Conv ConvTranspose Einsum Erf Exp Gelu Gemm GlobalAveragePool GRU
    InstanceNormalization LayerNormalization LogSoftmax LSTM MatMul MatMulNBits ReduceMean ReduceSum Resize
    RMSNormalization Sigmoid Softmax Tanh""".split()
)
"""Their last bits depend on the kernel, the layout, or what they are fused with."""
_LAST_BITS = {ir.DataType.FLOAT: 2.0**-16, ir.DataType.FLOAT16: 2.0**-9}
_NUDGE = 2.0**-13
_FLOAT32_COMPUTE = 1


def may_be_random(operators: Collection[str]) -> bool:
    return "Dropout" in operators or not _RANDOM.isdisjoint(operators)


def seed(model: ir.Model) -> None:
    """Makes every session of the model draw the same numbers."""
    for number, node in enumerate(standard_nodes(model, "Dropout", *_RANDOM), 1):
        if node.op_type != "Dropout":
            node.attributes["seed"] = ir.AttrFloat32("seed", number)
        elif len(node.inputs) == 3:  # the last is the training mode
            node.attributes["seed"] = ir.AttrInt64("seed", number)


def shake(model: ir.Model, direction: int) -> None:
    """Changes results in their last bits, and moves every rounding's near ties up or down.

    How far the answers then move shows how far they can move between two right graphs. That may be far: a tie that
    falls the other way moves a quantised value by a step, which later layers spread.
    """
    for node in list(model.graph.all_nodes()):
        if node.op_type in _ROUNDING:
            _nudge(node, direction)
        elif node.op_type in _INEXACT and node.outputs[0].dtype in _LAST_BITS:
            _add_noise(node, direction)


def _nudge(node: ir.Node, direction: int) -> None:
    source = node.inputs[0]
    if source is None or source.dtype != ir.DataType.FLOAT:
        return
    patch = Patch(node)
    nudged = patch("Mul", source, np.float32(1 + direction * _NUDGE))
    step = number_of(node.inputs[1]) if node.op_type == "QuantizeLinear" else None
    if step is not None:
        nudged = patch("Add", nudged, np.float32(direction * step * BIAS_ROUNDING_STEPS))
    patch.replace_input(0, nudged)


def _add_noise(node: ir.Node, direction: int) -> None:
    """The noise is the sine of a huge multiple of each value, as onnxruntime has no random kernel at some opsets."""
    result = node.outputs[0]
    size = _LAST_BITS[result.dtype or ir.DataType.FLOAT]
    patch = Patch(node)
    finite = patch("Tanh", patch("Mul", patch("Cast", result, to=ir.DataType.FLOAT), np.float32(2**-10)))
    noise = patch("Sin", patch("Mul", finite, np.float32(2**34)))
    factors = patch("Add", patch("Mul", noise, np.float32(direction * size)), np.float32(1))
    patch.replace_result(patch("Mul", result, patch("Cast", factors, to=result.dtype)))


def remove_rounding(model: ir.Model) -> None:
    """Takes out the rounding of a 4-bit model's activations, so that the rest can be compared closely."""
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Round":
            node.op_type = "Identity"
        elif node.op_type == "MatMulNBits":
            node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", _FLOAT32_COMPUTE)
        elif node.op_type == "DequantizeLinear" and (source := operands(node.inputs[0], "DynamicQuantizeLinear")):
            patch = Patch(node)
            patch.replace_result(patch("Identity", source[0]))
