"""Before opset 22, shape inference counts a pool's last window even if `ceil_mode` starts it past the image.

The kernel leaves that window out, as PyTorch does. The wrong size then fails the load, or is folded into the graph.
"""

import onnx
import onnx_ir as ir

from torchless._compiler.editing import Patch, opset_of, standard_nodes

OPERATORS = ("AveragePool", "MaxPool")

_CORRECTED_OPSET = 22


def is_miscounted(node: onnx.NodeProto, opset: int) -> bool:
    """Whether the node is a pool that can have such a window, at some size of image."""
    if node.op_type not in OPERATORS or opset >= _CORRECTED_OPSET:
        return False
    lists = {attribute.name: list(attribute.ints) for attribute in node.attribute}
    kernel = lists.get("kernel_shape", [])
    strides = lists.get("strides", [1] * len(kernel))
    end_pads = lists.get("pads", [0] * 2 * len(kernel))[len(kernel) :]
    is_ceiling = any(attribute.name == "ceil_mode" and attribute.i for attribute in node.attribute)
    return is_ceiling and any(stride + pad > size for size, stride, pad in zip(kernel, strides, end_pads, strict=False))


def hide_sizes(model: ir.Model) -> bool:
    """Keeps the size of each such pool's image from inference. Constant folding would find it, so that must be off."""
    pools = [node for node in standard_nodes(model, *OPERATORS) if is_miscounted(ir.to_proto(node), opset_of(model))]
    for pool in pools:
        patch = Patch(pool)
        image = pool.inputs[0]
        patch.replace_input(0, patch("Reshape", image, patch("Abs", patch("Shape", image))))
    if pools:
        for node in model.graph.all_nodes():
            for value in node.outputs:
                value.shape = None  # it may have been inferred from a wrong count
    return bool(pools)
