"""Graphs that are adapted for the CUDA provider. Here the CPU provider runs them, and the stored table judges them."""

import json

import numpy as np
import onnx.parser
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from tests.cuda_graphs import graphs_for_cuda
from tests.programs import FIXTURES, assert_same, calls, plain, program
from torchless._compiler.tuning.adapting import adapted
from torchless._core.machine import CUDA, TENSORRT
from torchless._core.manifest import Graph
from torchless._engine.runner import Runner
from torchless._engine.target import Target
from torchless._trace.kernel_table import cuda_kernels
from torchless._trace.kernels import widening

DEVICES = FIXTURES / "devices"


def run(graph, folder, inputs):
    return list(Runner(graph, folder, Target.of(None, 1)).run(inputs, []))


def nodes(graph, folder):
    return list(ir.load(folder / graph.file).graph.all_nodes())


def without_kernels(graph, folder):
    found = set()
    for node in nodes(graph, folder):
        dtypes = [value and value.dtype and value.dtype.numpy() for value in node.inputs]
        if node.op_type not in cuda_kernels() or widening(node.op_type, dtypes, 1, cuda_kernels())[0] != dtypes:
            found.add(node.op_type)
    return found - {"Constant"}


@pytest.mark.parametrize("name", ["pools", "float16", "float16-with-float32-steps", "autocast-cuda"])
def test_programs_from_gpus_keep_pytorchs_answers(name, tmp_path):
    stored = json.loads((DEVICES / f"{name}.json").read_text())
    _, graph = graphs_for_cuda(DEVICES / f"{name}.pt2", tmp_path)
    assert_same(run(graph, tmp_path, plain(stored["inputs"])), plain(stored["outputs"]))


@pytest.mark.parametrize("name", ["cnn-pt2", "cnn-xnnpack", "transformer-pt2", "mlp-onnx"])
def test_other_programs_keep_pytorchs_answers(name, tmp_path):
    _, graph = graphs_for_cuda(program(name), tmp_path)
    for _, inputs, outputs in calls(name):
        assert_same(run(graph, tmp_path, inputs), outputs)


def test_every_node_gets_a_cuda_kernel(tmp_path):
    traced, graph = graphs_for_cuda(DEVICES / "pools.pt2", tmp_path)
    assert without_kernels(traced, tmp_path) >= {"Elu", "MaxPool"}
    assert without_kernels(graph, tmp_path) == set()


def test_float16_is_not_widened(tmp_path):
    _, graph = graphs_for_cuda(DEVICES / "float16.pt2", tmp_path)
    found = nodes(graph, tmp_path)
    assert {node.op_type for node in found} >= {"Conv", "Relu", "Gemm"}
    assert [node.op_type for node in found if node.outputs[0].dtype == ir.DataType.FLOAT] == []


def test_tensorrt_gets_the_graph_as_it_is(tmp_path):
    traced, _ = graphs_for_cuda(DEVICES / "pools.pt2", tmp_path)
    assert adapted(traced, tmp_path, (TENSORRT, CUDA)) == traced


def check_against_onnx(text, inputs, folder):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> g {text}')
    onnx.save(model, folder / "m.onnx")
    graph = adapted(Graph("m.onnx", tuple(inputs), ("y",)), folder, (CUDA,))
    assert without_kernels(graph, folder) == set()
    assert_same(run(graph, folder, list(inputs.values())), ReferenceEvaluator(model).run(None, inputs))


def test_instance_norm_of_any_size(tmp_path):
    text = """(float[n, 2, h, w] x) => (float[n, 2, h, w] y) <float[2] scale = {2, -1}, float[2] shift = {3, 5}> {
        y = InstanceNormalization<epsilon = 0.1>(x, scale, shift) }"""
    check_against_onnx(text, {"x": np.random.default_rng(0).standard_normal((3, 2, 4, 5), np.float32)}, tmp_path)


def test_narrow_integers_are_widened(tmp_path):
    text = "(int8[4] x, int8[4] z) => (int8[4] y) { less = Less(x, z) most = Max(x, z) y = Where(less, x, most) }"
    check_against_onnx(text, {"x": np.int8([-128, 127, 0, 5]), "z": np.int8([127, -128, 0, -5])}, tmp_path)


@settings(max_examples=60)
@given(st.integers(1, 14), st.integers(1, 4), st.integers(1, 2), st.integers(0, 3), st.integers(1, 30), st.booleans())
def test_max_pool_gives_what_onnxruntimes_kernel_does(tmp_path_factory, size, stride, dilation, pad, length, ceil):
    assume(pad <= size // 2 and length >= (size - 1) * dilation + 1)
    folder = tmp_path_factory.mktemp("pool")
    window = f"kernel_shape = [{size}], strides = [{stride}], dilations = [{dilation}], pads = [{pad}, {pad}]"
    text = f"(float[1, 2, n] x) => (float[1, 2, m] y) {{ y = MaxPool<{window}, ceil_mode = {int(ceil)}>(x) }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 22]> g {text}'), folder / "m.onnx")
    pool = Graph("m.onnx", ("x",), ("y",))
    spelled = adapted(pool, folder, (CUDA,))
    x = np.random.default_rng(0).standard_normal((1, 2, length), np.float32)
    assert "MaxPool" not in {node.op_type for node in nodes(spelled, folder)}
    assert_same(run(spelled, folder, [x]), run(pool, folder, [x]))
