"""The guards before pools and integer products: they refuse what is too small, and cost no fusion."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import torchless
from tests.graphs import FLOAT, constant, model
from tests.operators import store

IMAGE = {"x": (FLOAT, ["batch", 3, "height", "width"])}


@pytest.fixture
def load(tmp_path, empty_cache):
    def load(program):
        (tmp_path / "model").write_bytes(program)
        return torchless.load(tmp_path / "model", threads=1)

    return load


def optimised(program, folder):
    """The operators that are left once onnxruntime has optimised the graph."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "optimised")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(program, options)
    return Counter(node.op_type for node in onnx.load(folder / "optimised", load_external_data=False).graph.node)


def network(pool, **attributes):
    nodes = [
        constant("weight", np.ones((32, 3, 3, 3), np.float32)),
        helper.make_node("Conv", ["x", "weight"], ["features"], strides=[2, 2], pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["features"], ["active"]),
        helper.make_node(pool, ["active"], ["y"], **attributes),
    ]
    return model(nodes, IMAGE).SerializeToString()


@pytest.mark.parametrize(
    ("pool", "attributes", "least"),
    [
        ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2]}, 5),
        ("AveragePool", {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}, 3),
        ("MaxPool", {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER"}, 1),
        ("GlobalAveragePool", {}, 1),
    ],
)
def test_an_onnx_pool_takes_the_least_image_and_refuses_less(pool, attributes, least, load, empty_cache, tmp_path):
    program = network(pool, **attributes)
    module = load(program)
    image = np.random.default_rng(0).random((1, 3, least, least), np.float32)
    (expected,) = onnxruntime.InferenceSession(program).run(None, {"x": image})
    np.testing.assert_allclose(module.forward(image)[0], expected, rtol=1e-5)
    for shape in [(1, 3, least - 1, 9), (0, 3, 9, least - 1), (0, 3, 0, 0)]:
        with pytest.raises(torchless.InvalidArgumentError, match=f"under {least} by {least}"):
            module.forward(np.ones(shape, np.float32))
    (saved,) = empty_cache.glob("*/method-0.onnx")
    guarded = optimised(saved, tmp_path)
    plain = optimised(program, tmp_path)
    for kernel in ("Relu", "ReorderInput", "ReorderOutput"):
        assert guarded[kernel] == plain[kernel]


@pytest.mark.parametrize(
    ("operator", "dtypes", "shapes"),
    [
        ("Conv", (np.float32, np.float32), [(1, 2, 5), (3, 2, 0)]),
        ("MatMulInteger", (np.uint8, np.int32), [(2, 0), (0, 3)]),
    ],
)
def test_an_empty_onnx_weight_is_refused(operator, dtypes, shapes, load):
    operand_type, result_type = (helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in dtypes)
    inputs = dict.fromkeys("xw", (operand_type, None))
    program = model([helper.make_node(operator, ["x", "w"], ["y"])], inputs, result_type=result_type)
    with pytest.raises(torchless.InvalidArgumentError, match=f"{operator} cannot take an empty tensor"):
        load(program.SerializeToString()).forward(*(np.ones(shape, dtypes[0]) for shape in shapes))


def test_a_guard_in_an_export_goes_on_the_input(load, empty_cache):
    (recording,) = (item for item in store.read("small_sizes") if item.name == "global-pool-of-nothing.pt2")
    load(recording.program)
    (saved,) = empty_cache.glob("*/method-0.onnx")
    nodes = onnx.load(saved, load_external_data=False).graph.node
    assert [node.input[0] for node in nodes if node.op_type == "Reshape" and node.metadata_props] == ["input_0"]
