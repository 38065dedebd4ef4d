"""`.onnx` programs of any size, whose answers follow from how they are made."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

WIDTH = 1000
LAYER_MB = 4


def _save(text, path):
    onnx.save(parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}'), path)
    return path


def range_program(path):
    """Answers with the numbers below `count`."""
    nodes = "zero = Constant<value_int = 0>() one = Constant<value_int = 1>() y = Range(zero, count, one)"
    return _save(f"range (int64 count) => (int64[n] y) {{ {nodes} }}", path)


def swelling_program(path):
    """Has several tensors of `count` int64 at once, and answers with only the number `count + 1`."""
    nodes = """
        zero = Constant<value_int = 0>() one = Constant<value_int = 1>()
        first = Range(zero, count, one) second = Add(first, one) third = Add(second, one)
        all = Max(first, second, third) y = ReduceMax<keepdims = 0>(all)
    """
    return _save(f"swelling (int64 count) => (int64 y) {{ {nodes} }}", path)


def hungry_program(path, megabytes):
    """A tiny file, with a tensor of that size that any run must make."""
    nodes = f"""
        zero = Constant<value_int = 0>() one = Constant<value_int = 1>()
        count = Constant<value_int = {megabytes * 125_000}>() numbers = Range(zero, count, one)
        sums = Add(numbers, x) y = ReduceMax<keepdims = 0>(sums)
    """
    return _save(f"hungry (int64 x) => (int64 y) {{ {nodes} }}", path)


def rolling_program(path, megabytes, shift):
    """Rolls each row of `x` by `shift`, with as many products by permutation matrices as it takes to have that size."""
    layers = megabytes // LAYER_MB
    shifts = [*range(1, layers), shift - sum(range(1, layers))]
    weights = [
        numpy_helper.from_array(np.roll(np.eye(WIDTH, dtype=np.float32), by, axis=1), f"w{layer}")
        for layer, by in enumerate(shifts)
    ]
    nodes = [helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"x{layer + 1}"]) for layer in range(layers)]
    x, y = (helper.make_tensor_value_info(f"x{end}", onnx.TensorProto.FLOAT, ["rows", WIDTH]) for end in (0, layers))
    graph = helper.make_graph(nodes, "rolling", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


def peak_mb(pid):
    """The most that a process has had resident, as Linux records it."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
