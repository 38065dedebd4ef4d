"""A look inside a loaded module, since a fusion that is missed shows in nothing but time."""

from collections import Counter

import onnx_ir


def operator_counts(module, method="forward"):
    executable = module._executable
    path = executable.folder / executable.manifest.methods[method].graph.file
    return Counter(node.op_type for node in onnx_ir.load(path).graph.all_nodes())
