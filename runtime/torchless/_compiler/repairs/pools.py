"""Before opset 22, shape inference counts a pool's last window even if `ceil_mode` starts it in the padding.

The kernel leaves that window out, as PyTorch does, but optimisers fold the inferred size into the graph.
"""

import math

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from torchless._compiler.editing import Patch, opset_of, standard_nodes

OPERATORS = frozenset({"AveragePool", "MaxPool"})

_CORRECTED_OPSET = 22
_SLICE_INPUTS_OPSET = 10  # which is also the first with `ceil_mode`


def drop_windows_in_padding(model: ir.Model) -> bool:
    if not _SLICE_INPUTS_OPSET <= opset_of(model) < _CORRECTED_OPSET:
        return False
    # Trimming the image would change what MaxPool's indices count, so such a pool is left to the load's check.
    pools = [
        pool
        for pool in standard_nodes(model, *OPERATORS)
        if pool.attributes.get_int("ceil_mode") and pool.graph is model.graph and not _gives_indices(pool)
    ]
    if pools:
        _infer_again(model)  # the shapes that a file records may be stale, and only those of its inputs are enforced
    changed = False
    for pool in pools:
        if _trim(pool):
            changed = True
            _infer_again(model)
    return changed


def _gives_indices(pool: ir.Node) -> bool:
    return any(value.uses() or value.is_graph_output() for value in pool.outputs[1:])


def _trim(pool: ir.Node) -> bool:
    """Ends each miscounted axis where its last real window ends."""
    image = pool.inputs[0]
    if image is None or image.shape is None:
        return False
    kernel = pool.attributes.get_ints("kernel_shape", ())
    strides = pool.attributes.get_ints("strides", [1] * len(kernel))
    dilations = pool.attributes.get_ints("dilations", [1] * len(kernel))
    pads = list(pool.attributes.get_ints("pads", [0] * 2 * len(kernel)))
    ends = {}
    for axis, size in enumerate(image.shape[2 : 2 + len(kernel)]):
        if isinstance(size, int):
            reach = (kernel[axis] - 1) * dilations[axis] + 1
            padded = size + pads[axis] + pads[len(kernel) + axis]
            last_start = math.ceil((padded - reach) / strides[axis]) * strides[axis] - pads[axis]
            if last_start >= size:
                ends[2 + axis] = last_start - strides[axis] + reach
                pads[len(kernel) + axis] = max(ends[2 + axis] - size, 0)
    if ends:
        pool.attributes["pads"] = ir.AttrInt64s("pads", pads)
        patch = Patch(pool)
        patch.replace_input(0, patch("Slice", image, [0] * len(ends), list(ends.values()), list(ends)))
    return bool(ends)


def _infer_again(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
