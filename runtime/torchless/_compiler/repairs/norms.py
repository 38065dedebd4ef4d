"""Finds layer and RMS norms that an `.onnx` file spells out, as every file from before opset 17 does.

onnxruntime's own fusions for them are off, because they take look-alikes too.
"""

from collections.abc import Iterator

import onnx_ir as ir

from torchless._compiler.editing import Patch, constant_of, number_of, operands, reduced_axes, standard_nodes


def fuse_norms(model: ir.Model) -> bool:
    fused = [_fuse(node) for node in standard_nodes(model, "Mul")]
    return any(fused)


def _fuse(product: ir.Node) -> bool:
    """The product is the one that applies the norm's weight."""
    for normalized, weight in _either_way(product.outputs[0], "Mul"):
        for source, root in _quotients(normalized):
            epsilon = _epsilon_of_root_mean_square(root, source)
            if epsilon is not None and _is_channel_vector(weight, source):
                _replace(product, source, weight, epsilon)
                return True
    return False


def _replace(product: ir.Node, source: ir.Value | None, weight: ir.Value | None, epsilon: float) -> None:
    uncentred, mean = operands(source, "Sub") or (None, None)
    if uncentred is None or _averaged(mean) is not uncentred:
        patch = Patch(product)
        patch.replace_result(patch("SimplifiedLayerNormalization", source, weight, axis=-1, epsilon=epsilon))
        return
    last = product
    inputs = [uncentred, weight]
    scaled = product.outputs[0]
    if len(scaled.uses()) == 1:
        (reader,) = scaled.consumers()
        for other, bias in _either_way(reader.outputs[0], "Add"):
            if other is scaled and _is_channel_vector(bias, source):
                last = reader
                inputs.append(bias)
    patch = Patch(last)
    patch.replace_result(patch("LayerNormalization", *inputs, axis=-1, epsilon=epsilon))


def _either_way(value: ir.Value | None, op_type: str) -> Iterator[tuple[ir.Value | None, ir.Value | None]]:
    pair = operands(value, op_type)
    if pair:
        yield pair[0], pair[-1]
        yield pair[-1], pair[0]


def _quotients(value: ir.Value | None) -> Iterator[tuple[ir.Value | None, ir.Value | None]]:
    """The ways in which `value` is a dividend over a divisor."""
    pair = operands(value, "Div")
    if pair:
        yield pair[0], pair[-1]
    for dividend, factor in _either_way(value, "Mul"):
        reciprocal = operands(factor, "Reciprocal")
        if reciprocal:
            yield dividend, reciprocal[0]
        elif (inverse := operands(factor, "Div")) and number_of(inverse[0]) == 1:
            yield dividend, inverse[-1]


def _epsilon_of_root_mean_square(root: ir.Value | None, source: ir.Value | None) -> float | None:
    """None unless `root` is `sqrt(mean(source * source) + epsilon)`."""
    for radicand in operands(root, "Sqrt"):
        for mean, epsilon in _either_way(radicand, "Add"):
            squares = _averaged(mean)
            power = operands(squares, "Pow")
            if power and power[0] is source and number_of(power[-1]) == 2:
                return number_of(epsilon)
            if list(operands(squares, "Mul")) == [source, source]:
                return number_of(epsilon)
    return None


def _averaged(mean: ir.Value | None) -> ir.Value | None:
    """What `mean` is the mean of, along a last dimension that it keeps."""
    node = mean.producer() if mean else None
    if node is None or not operands(mean, "ReduceMean") or not node.attributes.get_int("keepdims", 1):
        return None
    source = node.inputs[0]
    last = len(source.shape) - 1 if source and source.shape else -1
    return source if list(reduced_axes(node) or ()) in ([-1], [last]) else None


def _is_channel_vector(vector: ir.Value | None, source: ir.Value | None) -> bool:
    """Whether it is a float32 constant with an element for each position in the last dimension of `source`."""
    array = constant_of(vector)
    if array is None or array.dtype != "float32" or array.ndim != 1 or array.size < 2 or source is None:
        return False
    width = source.shape[-1] if source.shape else None
    return width == array.size or not isinstance(width, int)
