"""Symbolic sizes must come to what Python's integers do, however they are simplified on the way."""

import operator

import numpy as np
import onnx_ir as ir
import onnxruntime
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from torchless._core.dtypes import FLOAT32, INT64
from torchless._trace import Builder, as_tensor, bounds, larger, smaller

FUNCTIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (min, smaller),
    "max": (max, larger),
}
TREES = st.recursive(
    st.sampled_from("ab") | st.integers(-4, 6), lambda inner: st.tuples(st.sampled_from([*FUNCTIONS]), inner, inner)
)


def evaluate(tree, sizes, symbolic):
    if not isinstance(tree, tuple):
        return sizes.get(tree, tree)
    return FUNCTIONS[tree[0]][symbolic](*(evaluate(branch, sizes, symbolic) for branch in tree[1:]))


@settings(max_examples=400)
@given(TREES, st.integers(0, 7), st.integers(0, 7))
def test_arithmetic_is_pythons(tree, a, b):
    try:
        expected = evaluate(tree, {"a": a, "b": b}, symbolic=False)
    except ZeroDivisionError:
        assume(False)
    with Builder() as builder:
        shape = builder.input(FLOAT32, [None, None], "x").shape
        size = evaluate(tree, dict(zip("ab", shape, strict=True)), symbolic=True)
        builder.output(as_tensor(size, INT64))
        session = onnxruntime.InferenceSession(ir.to_proto(builder.finish()).SerializeToString())
    assert session.run(None, {"x": np.zeros((a, b), np.float32)})[0] == expected
    assert bounds(size)[0] <= expected <= bounds(size)[1]


def test_equal_sizes_are_recognised():
    with Builder() as builder:
        a, b = builder.input(FLOAT32, [None, None]).shape
        assert (2 * a + 2) // 2 - 1 == a
        assert a * b * 64 // (b * 8) == 8 * a
        assert smaller(a, a + b) == a
