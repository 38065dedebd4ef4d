"""The fixtures, and PyTorch's answers for them."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy the name "bfloat16")
import numpy as np

import torchless

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
RUNNABLE = sorted(path.parent.name for path in FIXTURES.glob("*/calls.json"))


def program(name):
    return next(
        path for path in sorted((FIXTURES / name).glob("model.*")) if path.suffix in (".pt2", ".pte", ".bpte", ".onnx")
    )


def arguments(name):
    """What `load` needs besides the path."""
    data = [str(path) for path in (FIXTURES / name).glob("*.ptd")]
    return {"data": data, "model_name": "second" if name == "archive-pt2" else None}


def load(name, **options):
    return torchless.load(program(name), **arguments(name), **options)


def tagged_calls(name):
    return json.loads((FIXTURES / name / "calls.json").read_text())


def calls(name):
    """(method, inputs, outputs) of each call, to be made in order on one module."""
    return [(call["method"], plain(call["inputs"]), plain(call["outputs"])) for call in tagged_calls(name)]


def stored_calls(path):
    """(inputs, outputs) of each call in the JSON beside a program."""
    return [
        (plain(call["inputs"]), plain(call["outputs"])) for call in json.loads(path.with_suffix(".json").read_text())
    ]


def assert_stored_answers(path, **options):
    """Returns the module."""
    module = torchless.load(path, **options)
    for inputs, outputs in stored_calls(path):
        assert_same(module.forward(*inputs), outputs)
    return module


def plain(tagged):
    def one(value):
        if value["tag"] != "Tensor":
            return value.get("value")
        data = [float(item) if isinstance(item, str) else item for item in value["data"]]
        data = [complex(*item) if isinstance(item, list) else item for item in data]
        return np.array(data, value["dtype"]).reshape(value["shape"])

    return [one(value) for value in tagged]


def assert_same(got, want):
    assert [type(value) for value in got] == [type(value) for value in want]
    for found, wanted in zip(got, want, strict=True):
        if not isinstance(wanted, np.ndarray):
            assert found == wanted
            continue
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(found, wanted)
        else:
            np.testing.assert_allclose(found.astype(complex), wanted.astype(complex), rtol=1e-4, atol=1e-5)


def counting_program(path, step=1.0):
    """An .onnx program that adds `step` to `x`, `count` times: as slow as a test needs, and stoppable."""
    from onnx import TensorProto, helper, save

    def value(name, kind=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, [])

    nodes = [helper.make_node("Identity", ["go"], ["again"]), helper.make_node("Add", ["sum", "step"], ["next"])]
    body = helper.make_graph(
        nodes,
        "body",
        [value("turn", TensorProto.INT64), value("go", TensorProto.BOOL), value("sum")],
        [value("again", TensorProto.BOOL), value("next")],
        [helper.make_tensor("step", TensorProto.FLOAT, [], [step])],
    )
    loop = helper.make_node("Loop", ["count", "", "x"], ["y"], body=body)
    graph = helper.make_graph([loop], "counting", [value("count", TensorProto.INT64), value("x")], [value("y")])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), path)
    return path
