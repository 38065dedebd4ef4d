"""Small `.onnx` programs, written out by hand."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT


def model(nodes, inputs=(), *, opset=21, functions=(), **parts):
    """`inputs` has a dtype and a shape by name. The last node's first result is the output, of `result_type`."""
    declared = [helper.make_tensor_value_info(name, *kind) for name, kind in dict(inputs).items()]
    result = helper.make_tensor_value_info(nodes[-1].output[0], parts.pop("result_type", FLOAT), None)
    imports = [helper.make_opsetid(*entry) for entry in {"": opset, "com.microsoft": 1, "local": 1}.items()]
    graph = helper.make_graph(nodes, "graph", declared, [result], **parts)
    return helper.make_model(graph, opset_imports=imports, functions=functions, ir_version=10)


def constant(name, value):
    tensor = value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(np.asarray(value))
    return helper.make_node("Constant", [], [name], value=tensor)


def in_branch(nodes, result_type=FLOAT):
    """The nodes, in the branch of an If that is always taken."""
    branch = model(nodes, result_type=result_type).graph
    return [
        constant("always", True),
        helper.make_node("If", ["always"], ["if"], then_branch=branch, else_branch=branch),
    ]


def in_function(nodes, inputs=()):
    """A call of a function that has the nodes, and that function."""
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    function = helper.make_function("local", "F", list(inputs), nodes[-1].output[:1], nodes, imports)
    return helper.make_node("F", list(inputs), ["called"], domain="local"), function


def sampler():
    """A seed for mutation, with the parts of the format that an exported MLP has none of."""
    weights = [numpy_helper.from_array(np.ones((1, 6, 2), np.float32), name) for name in "wr"]
    values, indices = numpy_helper.from_array(np.ones(1, np.float32), "sparse"), numpy_helper.from_array(np.array([1]))
    call, function = in_function([helper.make_node("Softmax", ["if"], ["soft"], axis=-1)], ["if"])
    nodes = [
        helper.make_node("GRU", ["x", "w", "r"], ["states"], hidden_size=2),
        helper.make_node("Div", ["n", "n"], ["quotient"]),
        helper.make_node("Gather", ["states", "quotient"], ["row"], axis=3),
        *in_branch([helper.make_node("Add", ["row", "sparse"], ["sum"])]),
        call,
    ]
    inputs = {"x": (FLOAT, ["length", "batch", 2]), "n": (onnx.TensorProto.INT64, [1])}
    sparse = [helper.make_sparse_tensor(values, indices, [2])]
    return model(nodes, inputs, functions=[function], initializer=weights, sparse_initializer=sparse)


def expanding():
    """Repeats one number to fill a shape that the caller gives, so it needs as much memory as a test likes."""
    inputs = {"x": (FLOAT, [1]), "shape": (onnx.TensorProto.INT64, [2])}
    return model([helper.make_node("Expand", ["x", "shape"], ["y"])], inputs)
