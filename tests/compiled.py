"""A look inside a loaded module, since a fusion that is missed shows in nothing but time."""

from collections import Counter

import onnx_ir


def operator_counts(module, method="forward", on_sizes=True):
    """Without `on_sizes`, the int64 arithmetic of shapes and guards is left out."""
    executable = module._executable
    path = executable.folder / executable.manifest.methods[method].graph.file
    nodes = onnx_ir.load(path).graph.all_nodes()
    return Counter(node.op_type for node in nodes if on_sizes or node.outputs[0].dtype != onnx_ir.DataType.INT64)
