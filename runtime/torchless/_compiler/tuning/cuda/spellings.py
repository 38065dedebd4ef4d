"""Other spellings for the operators whose CUDA kernels stop at opset 21, as of onnxruntime 1.32.

The graph cannot simply declare that opset, because attention, RMS norm and rotary embeddings need opset 23.
"""

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import Patch, opset_of, standard_nodes
from torchless._core.dtypes import Array

_LAST_OPSET = 21
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_TO_THE_END = 2**63 - 1
_MOST_SLICES = 3


def spell_out(model: ir.Model) -> bool:
    """Rewrites those operators in others that CUDA has. Returns whether the model changed."""
    if opset_of(model) <= _LAST_OPSET:
        return False
    changed = False
    for node in standard_nodes(model, *_SPELLINGS):
        input = node.inputs[0]
        if input is None or input.dtype not in _FLOATS:
            continue
        patch = Patch(node)
        result = _SPELLINGS[node.op_type](patch, node, input)
        if result is not None:
            patch.replace_result(result)
            changed = True
    return changed


def _elu(patch: Patch, node: ir.Node, input: ir.Value) -> ir.Value:
    curve = patch("Sub", patch("Exp", input), _number(1, input))
    scaled = patch("Mul", curve, _number(node.attributes.get_float("alpha", 1.0), input))
    return patch("Where", patch("Greater", input, _number(0, input)), input, scaled)


def _instance_norm(patch: Patch, node: ir.Node, input: ir.Value) -> ir.Value | None:
    if input.shape is None:
        return None
    ones = patch("Expand", _number(1, input), patch("Shape", input, start=2))
    normal = patch("LayerNormalization", input, ones, axis=2, epsilon=node.attributes.get_float("epsilon", 1e-5))
    scale, shift = (patch("Unsqueeze", vector, range(1, len(input.shape) - 1)) for vector in node.inputs[1:])
    return patch("Add", patch("Mul", normal, scale), shift)


def _max_pool(patch: Patch, node: ir.Node, input: ir.Value) -> ir.Value | None:
    """A window's maximum is found along one axis after another."""
    gives_indices = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    if gives_indices or node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return None
    kernel = node.attributes["kernel_shape"].as_ints()
    axes = len(kernel)
    strides = node.attributes.get_ints("strides", [1] * axes)
    dilations = node.attributes.get_ints("dilations", [1] * axes)
    pads = node.attributes.get_ints("pads", [0] * 2 * axes)
    before = list(pads[:axes])
    after = list(pads[axes:])
    if node.attributes.get_int("ceil_mode", 0):
        # This makes room for a last, partial window, provided that it starts before the padding does.
        for axis in range(axes):
            after[axis] = min(after[axis] + strides[axis] - 1, (kernel[axis] - 1) * dilations[axis])
    result = input
    if any(before) or any(after):
        result = patch("Pad", input, [0, 0, *before, 0, 0, *after], _number(-np.inf, input))
    for axis in range(axes):
        result = _sliding_maximum(patch, result, axis + 2, kernel[axis], strides[axis], dilations[axis])
    return result


def _sliding_maximum(patch: Patch, input: ir.Value, axis: int, size: int, stride: int, dilation: int) -> ir.Value:
    """Doubles the width of a narrower window until a few of those cover `size`."""

    def maximum(source: ir.Value, offsets: list[int], step: int) -> ir.Value:
        slices = []
        for offset in offsets:
            end = (offset - offsets[-1]) * dilation or _TO_THE_END
            slices.append(patch("Slice", source, [offset * dilation], [end], [axis], [step]))
        return patch("Max", *slices)

    width = 1
    while width * _MOST_SLICES < size:
        input = maximum(input, [0, width], 1)
        width *= 2
    return maximum(input, [*range(0, size - width, width), size - width], stride)


def _number(value: float, like: ir.Value) -> Array:
    return np.array(value, (like.dtype or ir.DataType.FLOAT).numpy())


_SPELLINGS = {"Elu": _elu, "InstanceNormalization": _instance_norm, "MaxPool": _max_pool}
