"""ScatterND's reductions run on several threads with no lock, and so lose updates that share an index."""

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import Patch, standard_nodes

_END = np.iinfo(np.int64).max


def scatter_in_order(model: ir.Model) -> bool:
    """Replaces each reducing ScatterND with a ScatterElements, which applies its updates in order."""
    nodes = standard_nodes(model, "ScatterND")
    reducing = [node for node in nodes if node.attributes.get_string("reduction", "none") != "none"]
    for node in reducing:
        _replace(node)
    return bool(reducing)


def _replace(node: ir.Node) -> None:
    """The data becomes a matrix, with a row for each slice that an index can name."""
    data, indices, updates = node.inputs
    patch = Patch(node)

    def product(sizes: ir.Value) -> ir.Value:
        return patch("ReduceProd", patch("Concat", [1], sizes, axis=0), keepdims=1)

    shape = patch("Shape", data)
    depth = patch("Shape", indices, start=-1)
    indexed_sizes = patch("Slice", shape, [0], depth)
    num_rows = product(indexed_sizes)
    row_length = product(patch("Slice", shape, depth, [_END]))
    num_updates = product(patch("Shape", indices, end=-1))

    # Looking each index up in a table of row numbers wraps the negative ones, and fails on those out of range.
    numbers = patch("Range", np.int64(0), patch("Squeeze", num_rows), np.int64(1))
    rows = patch("GatherND", patch("Reshape", numbers, indexed_sizes, allowzero=1), indices)
    row_column = patch("Reshape", rows, patch("Concat", num_updates, [1], axis=0), allowzero=1)

    updates_shape = patch("Concat", num_updates, row_length, axis=0)
    scattered = patch(
        "ScatterElements",
        patch("Reshape", data, patch("Concat", num_rows, row_length, axis=0), allowzero=1),
        patch("Expand", row_column, updates_shape),
        patch("Reshape", updates, updates_shape, allowzero=1),
        axis=0,
        reduction=node.attributes.get_string("reduction"),
    )
    patch.replace_result(patch("Reshape", scattered, shape, allowzero=1))
