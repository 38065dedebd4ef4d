"""onnxruntime runs DequantizeLinear -> operator -> QuantizeLinear as one integer kernel. These passes say where."""

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import Patch, constant_of, number_of, operands, optional_input, standard_nodes
from torchless._core.dtypes import Array

BIAS_ROUNDING_STEPS = 1 / 64
"""The most that rounding a bias may move a layer's result, in steps of that result."""

_LARGEST_BIAS_LEVEL = 2**30  # the products are added to it in int32
_ROUNDED_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_FUSED_WITH_QUANTIZE = ("Relu", "Clip")


def keep_in_float(model: ir.Model) -> bool:
    """Hides from the optimiser the operators whose integer kernels are wrong."""
    unsafe = [node for node in standard_nodes(model, "AveragePool", "Softmax") if _has_wrong_integer_kernel(node)]
    for node in unsafe:
        patch = Patch(node)
        patch.replace_input(0, patch("Max", node.inputs[0]))  # a copy that no optimiser sees through
    return bool(unsafe)


def keep_outputs_unrounded(model: ir.Model) -> bool:
    """The optimiser moves a rounding from after a Transpose to before it, even onto a value that the graph returns.

    It does so only if the Transpose is that value's one reader, so the graph is made to return a copy.
    """
    if not standard_nodes(model, "Transpose"):
        return False
    # onnxruntime's own operators are left alone, because they may return a KV cache in its input's memory.
    nodes = [node for node in model.graph.all_nodes() if not node.domain and node.op_type != "DequantizeLinear"]
    last = [node for node in nodes if node.outputs[0].is_graph_output() and node.outputs[0].dtype in _ROUNDED_FLOATS]
    for node in last:
        result = node.outputs[0]
        readers = result.uses()
        patch = Patch(node)
        patch.replace_result(patch("Max", result))
        for reader, position in readers:
            reader.replace_input_with(position, result)
    return bool(last)


def hide_scales_by_channel(model: ir.Model) -> bool:
    """Integer kernels take one scale for an activation, and for a weight one for each output channel.

    The optimiser chooses them whatever the scales are, so all others are hidden from it.
    """
    changed = False
    for node in standard_nodes(model, "DequantizeLinear", "QuantizeLinear"):
        source, scale = node.inputs[:2]
        if source is None or scale is None or scale.shape == [] or number_of(scale) is not None:
            continue
        patch = Patch(node)
        if node.op_type == "DequantizeLinear" and not (is_weight(source) and _suits_its_readers(node)):
            patch.replace_result(patch("Max", node.outputs[0]))
            changed = True
        elif node.op_type == "QuantizeLinear" and _follows_dequantize(source):
            patch.replace_input(0, patch("Max", source))
            changed = True
    return changed


def _follows_dequantize(result: ir.Value) -> bool:
    node = result.producer()
    return node is not None and any(operands(value, "DequantizeLinear") for value in node.inputs)


def _suits_its_readers(dequantize: ir.Node) -> bool:
    """Whether a weight's scales lie along the output channels of every integer kernel that may come to read it."""
    weight = dequantize.outputs[0]
    if dequantize.attributes.get_int("block_size") or weight.shape is None or len(weight.shape) < 2:
        return True
    axis = dequantize.attributes.get_int("axis", 1) % len(weight.shape)
    zero_points = constant_of(optional_input(dequantize, 2))
    has_one_zero_point = zero_points is None or len(np.unique(zero_points)) == 1
    for reader, position in weight.uses():
        match reader.op_type:
            case "Conv":
                suits = position == 1 and axis == 0 and has_one_zero_point
            case "Gemm":
                suits = position == 1 and axis == (0 if reader.attributes.get_int("transB") else 1)
            case "MatMul":
                suits = position == 1 and axis == 1 and len(weight.shape) == 2
            case "Transpose":  # as a linear layer's weight is, on its way to a MatMul
                suits = axis == 0
            case other:
                suits = other not in ("Add", "Mul", "Concat", "Where")
        if not suits:
            return False
    return True


def is_weight(value: ir.Value | None) -> bool:
    """Some exporters quantise a float weight in the graph."""
    source, *_ = operands(value, "QuantizeLinear") or [value]
    return constant_of(source) is not None


def _has_wrong_integer_kernel(node: ir.Node) -> bool:
    if node.op_type == "Softmax":
        return True  # it rounds the reciprocal of its result's scale to a whole number
    # The pool's takes no dilations, and miscounts the windows that `ceil_mode` adds.
    return bool(node.attributes.get_int("ceil_mode")) or "dilations" in node.attributes


def dequantize_odd_biases(model: ir.Model) -> bool:
    """An integer kernel takes an int32 bias to be at the scale of its products, whatever the graph says.

    So each int32 constant that is not known to be such a bias is dequantised in a way that no optimiser recognises.
    """
    nodes = standard_nodes(model, "DequantizeLinear")
    odd = [node for node in nodes if node.inputs[0] and node.inputs[0].dtype == ir.DataType.INT32 and _is_odd(node)]
    for node in odd:
        patch = Patch(node)
        patch.replace_result(patch("Max", node.outputs[0]))
    return bool(odd)


def _is_odd(dequantize: ir.Node) -> bool:
    scales = constant_of(dequantize.inputs[1])
    for layer, position in dequantize.outputs[0].uses():
        steps = _product_steps(layer) if layer.op_type in ("Conv", "Gemm") and position == 2 else None
        if scales is None or steps is None or (scales.size != steps.size and 1 not in (scales.size, steps.size)):
            return True
        if not np.allclose(scales.ravel(), steps.ravel(), rtol=1e-5, atol=0):
            return True
    return False


def quantize_biases(model: ir.Model) -> bool:
    """Integer kernels need an int32 bias, and PyTorch's flows leave it in float. A bias that does not fit stays so."""
    changed = [_quantize_bias(layer) for layer in standard_nodes(model, "Conv", "Gemm")]
    return any(changed)


def _quantize_bias(layer: ir.Node) -> bool:
    bias = constant_of(optional_input(layer, 2))
    steps = _product_steps(layer)
    result_step = _result_step(layer.outputs[0])
    if bias is None or steps is None or result_step is None:
        return False
    if bias.dtype != np.float32 or bias.ndim != 1 or steps.size not in (1, bias.size):
        return False
    with np.errstate(all="ignore"):
        levels = np.rint(bias.astype(np.float64) / steps)
        fits = np.abs(levels) <= _LARGEST_BIAS_LEVEL
        is_close = np.abs(levels * steps - bias) <= BIAS_ROUNDING_STEPS * result_step
    if not (fits.all() and is_close.all()):
        return False
    patch = Patch(layer)
    per_channel = {"axis": 0} if steps.ndim else {}
    zeros = np.zeros(steps.shape, np.int32)
    patch.replace_input(2, patch("DequantizeLinear", levels.astype(np.int32), steps, zeros, **per_channel))
    return True


def _product_steps(layer: ir.Node) -> Array | None:
    """The input's scale times the weight's: one number, or one for each output channel."""
    input_side = operands(_before_reshape(layer.inputs[0]), "DequantizeLinear")
    weight = layer.inputs[1]
    weight_side = operands(weight, "DequantizeLinear")
    if not input_side or not weight_side:
        return None
    input_scale = number_of(input_side[1])
    weight_scales = constant_of(weight_side[1])
    if input_scale is None or weight_scales is None or weight_scales.dtype != np.float32 or weight_scales.ndim > 1:
        return None
    steps = np.float32(input_scale) * weight_scales
    return np.asarray(steps).reshape(()) if steps.size == 1 else steps


def _before_reshape(value: ir.Value | None) -> ir.Value | None:
    """onnxruntime moves a DequantizeLinear through a change of shape or layout."""
    for op_type in ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "MaxPool", "Slice"):
        inputs = operands(value, op_type)
        if inputs:
            return _before_reshape(inputs[0])
    return value


def _result_step(result: ir.Value) -> float | None:
    """The scale that a layer's result is quantised at, if nothing else reads it."""
    if len(result.uses()) != 1 or result.is_graph_output():
        return None
    (reader,) = result.consumers()
    if reader.op_type in _FUSED_WITH_QUANTIZE:
        return _result_step(reader.outputs[0])
    return number_of(reader.inputs[1]) if reader.op_type == "QuantizeLinear" else None
