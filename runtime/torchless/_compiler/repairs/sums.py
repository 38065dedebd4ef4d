"""onnxruntime adds float32 terms one after another, where PyTorch adds them pairwise or in float64.

When many terms are alike, as in a large flat image, each addition rounds the same way, and the sum drifts by up to 1%.
So long sums are made in float64. The kernels of layer and RMS norm keep their statistics that way if their weight is
broadcast, so all long norms are spelled like that.
"""

import math
from collections.abc import Iterable

import onnx_ir as ir

from torchless._compiler.editing import Patch, number_of, opset_of, optional_input, reduced_axes, standard_nodes

_LONGEST_IN_FLOAT32 = 2**13  # the drift then stays under 1e-4
_NARROW_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_AXES_AS_INPUT_OPSET = 18
_CHANNEL_WEIGHTS_OPSET = 21  # before it, GroupNormalization has a weight for each group

_REDUCTIONS = "ReduceSum ReduceMean ReduceSumSquare ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp".split()
_ROW_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_CHANNEL_NORMS = ("InstanceNormalization", "GroupNormalization")
OPERATORS = frozenset({*_REDUCTIONS, *_ROW_NORMS, *_CHANNEL_NORMS, "CumSum", "GlobalAveragePool"})


def make_long_sums_precise(model: ir.Model) -> bool:
    """A sum whose length is not known counts as long."""
    nodes = [node for node in standard_nodes(model, *OPERATORS) if _is_long(node) and not _only_probes_for_nan(node)]
    for node in nodes:
        if node.op_type == "InstanceNormalization":
            _replace_instance_norm(node)
        elif node.op_type == "GroupNormalization":
            _replace_group_norm(node, opset_of(model))
        elif node.op_type in _ROW_NORMS:
            _weigh_afterwards(node)
        elif node.op_type == "GlobalAveragePool":
            _replace_global_pool(node, opset_of(model))
        else:
            _widen(node)
    return bool(nodes)


def _is_long(node: ir.Node) -> bool:
    source = node.inputs[0]
    if source is None:
        return False
    # No dtype is inferred after one of onnxruntime's own operators, but these norms are replaced without it.
    if source.dtype not in _NARROW_FLOATS and not (source.dtype is None and node.op_type in _CHANNEL_NORMS):
        return False
    # A row norm's weight has the row's shape, which is known more often than the input's.
    is_row_norm = node.op_type in _ROW_NORMS
    measured = node.inputs[1] if is_row_norm else source
    if measured is None or measured.shape is None:
        return True
    rank = len(measured.shape)
    axes = range(rank) if is_row_norm else _summed_axes(node, rank)
    sizes = [measured.shape[axis] for axis in axes if -rank <= axis < rank]
    fixed = [size for size in sizes if isinstance(size, int)]
    return len(fixed) < len(sizes) or math.prod(fixed) > _LONGEST_IN_FLOAT32


def _summed_axes(node: ir.Node, rank: int) -> Iterable[int]:
    if node.op_type in _REDUCTIONS:
        return reduced_axes(node) or range(rank)
    if node.op_type == "CumSum":
        axis = number_of(node.inputs[1])
        return range(rank) if axis is None else [int(axis)]
    return range(1 if node.op_type == "GroupNormalization" else 2, rank)


def _only_probes_for_nan(node: ir.Node) -> bool:
    """`total - total` is 0 or NaN, however precise the total is."""
    total = node.outputs[0]
    probes = (reader.op_type == "Sub" and reader.inputs[0] is reader.inputs[1] for reader in total.consumers())
    return all(probes) and not total.is_graph_output()


def _widen(node: ir.Node) -> None:
    source, *others = node.inputs
    patch = Patch(node)
    result = patch(node.op_type, patch("Cast", source, to=ir.DataType.DOUBLE), *others, **node.attributes)
    patch.replace_result(patch("Cast", result, to=_dtype(node)))


def _weigh_afterwards(node: ir.Node) -> None:
    source, weight = node.inputs[:2]
    bias = optional_input(node, 2)
    patch = Patch(node)
    one = patch("Cast", [1], to=_dtype(node))
    result = patch("Mul", patch(node.op_type, source, one, **node.attributes), weight)
    patch.replace_result(result if bias is None else patch("Add", result, bias))


def _replace_global_pool(node: ir.Node, opset: int) -> None:
    """The pool has no kernel for float64."""
    patch = Patch(node)
    wide = patch("Cast", node.inputs[0], to=ir.DataType.DOUBLE)
    rank = _rank(node)
    if rank is None:
        wide = patch("Flatten", wide, axis=2)
    axes = list(range(2, rank)) if rank else [1]
    mean = patch("ReduceMean", wide, axes) if opset >= _AXES_AS_INPUT_OPSET else patch("ReduceMean", wide, axes=axes)
    result = patch("Cast", mean, to=_dtype(node))
    if rank is None:
        ones = _ones_for_positions(patch, node.inputs[0])
        batch_and_channels = patch("Gather", patch("Shape", node.inputs[0]), [0, 1])
        result = patch("Reshape", result, patch("Concat", batch_and_channels, ones, axis=0))
    patch.replace_result(result)


def _replace_instance_norm(node: ir.Node) -> None:
    source, weight, bias = node.inputs
    patch = Patch(node)
    rank = _rank(node)
    ones = [1] * (rank - 2) if rank else _ones_for_positions(patch, source)
    by_channel = patch("Concat", [-1], ones, axis=0)
    weight = patch("Reshape", weight, by_channel)
    bias = patch("Reshape", bias, by_channel)
    patch.replace_result(patch("LayerNormalization", source, weight, bias, axis=2, epsilon=_epsilon(node)))


def _replace_group_norm(node: ir.Node, opset: int) -> None:
    source, weight, bias = node.inputs
    groups = node.attributes.get_int("num_groups", 1)
    patch = Patch(node)
    # The last two dimensions are a group's channels, and their positions.
    by_group = patch("Reshape", weight, [groups, -1, 1])
    channels = patch("Shape", by_group, start=1, end=2) if opset >= _CHANNEL_WEIGHTS_OPSET else [1]
    lanes = patch("Reshape", source, patch("Concat", [0, groups], channels, [-1], axis=0))
    bias = patch("Reshape", bias, [groups, -1, 1])
    result = patch("LayerNormalization", lanes, by_group, bias, axis=2, epsilon=_epsilon(node))
    patch.replace_result(patch("Reshape", result, patch("Shape", source)))


def _ones_for_positions(patch: Patch, image: ir.Value | None) -> ir.Value:
    """A vector with a 1 for each dimension of the image after its channels."""
    count = patch("Sub", patch("Shape", patch("Shape", image)), [2])
    return patch("Tile", [1], count)


def _dtype(node: ir.Node) -> ir.DataType | None:
    source = node.inputs[0]
    return None if source is None else source.dtype


def _rank(node: ir.Node) -> int | None:
    source = node.inputs[0]
    return None if source is None or source.shape is None else len(source.shape)


def _epsilon(node: ir.Node) -> float:
    return node.attributes.get_float("epsilon", 1e-5)
