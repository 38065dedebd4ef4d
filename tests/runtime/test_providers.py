"""Those that need OpenVINO run where `onnxruntime-openvino` is installed in place of `onnxruntime`."""

import json
import os
from unittest import mock

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import torchless
from tests.programs import RUNNABLE, assert_same, calls, load
from torchless._api import entries
from torchless._compiler import tuning
from torchless._compiler.tuning import openvino
from torchless._core import machine
from torchless._core.manifest import Graph
from torchless._engine import providers, target
from torchless._engine.runner import Runner
from torchless._engine.target import Target
from torchless._trace import kernel_table

needs_openvino = pytest.mark.skipif("openvino" not in torchless.available_providers(), reason="needs its build")


def saved(folder, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> g {text}'), folder / "m.onnx")
    return folder / "m.onnx"


def test_providers_are_held_to_float32_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(providers, "_load_nvidia_libraries", lambda: None)
    assert providers.prepared(machine.CUDA, {"device_id": "1"}, 2, False) == {"use_tf32": "0", "device_id": "1"}
    assert providers.prepared(machine.CUDA, {"use_tf32": "1"}, 2, False) == {"use_tf32": "1"}
    for bf16, hint in ((False, "f32"), (True, "bf16")):
        settings = json.loads(providers.prepared(machine.OPENVINO, {}, 3, bf16)["load_config"])["CPU"]
        assert (settings["INFERENCE_PRECISION_HINT"], settings["INFERENCE_NUM_THREADS"]) == (hint, "3")


@pytest.mark.parametrize(("given", "wanted"), [({}, "0"), ({"NVIDIA_TF32_OVERRIDE": "1"}, "1")])
def test_tensorrt_is_held_to_float32_before_its_libraries_load(given, wanted, monkeypatch):
    seen = []
    monkeypatch.setattr(providers, "_load_nvidia_libraries", lambda: seen.append(os.environ["NVIDIA_TF32_OVERRIDE"]))
    with mock.patch.dict(os.environ, given, clear=True):
        assert providers.prepared(machine.TENSORRT, {}, 2, False) == {"trt_bf16_enable": "False"}
    assert seen == [wanted]


@pytest.mark.parametrize("other", [machine.CUDA, machine.TENSORRT, machine.OPENVINO, "MIGraphXExecutionProvider"])
def test_a_build_with_another_provider_is_not_asked_for_its_kernels(other, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [other, machine.CPU])
    monkeypatch.delattr(kernel_table.onnxruntime_internals, "get_all_opkernel_def")
    assert "tensor(float)" in kernel_table.cpu_kernels.__wrapped__()["Conv"]["T"]


def test_bf16_needs_the_instructions(monkeypatch):
    monkeypatch.setattr(providers, "has_bfloat16", lambda: False)
    with pytest.raises(torchless.LoadError, match="no bf16 instructions"):
        providers.require_bf16(machine.OPENVINO, {})


@needs_openvino
@pytest.mark.skipif(not machine.has_bfloat16(), reason="needs a processor with bf16")
def test_bf16_on_openvino_is_close_to_pytorch_and_is_among_what_auto_tries():
    module = load("transformer-pt2", providers=["openvino"], precision="bf16")
    report = module.method_meta()["precision"]
    assert (report["name"], report["largest_error"] > 1e-4) == ("bf16", True)
    for method, inputs, (wanted, *_) in calls("transformer-pt2"):
        found = module.run(method, *inputs)[0]
        assert np.vdot(found, wanted) / np.linalg.norm(found) / np.linalg.norm(wanted) > 0.999
    tried = load("transformer-pt2", precision="auto").method_meta()["auto"]["tried"]
    timed = {(each["provider"], each["precision"]) for each in tried if "seconds" in each}
    assert timed >= {("cpu", "float32"), ("openvino", "float32"), ("openvino", "bf16")}


@needs_openvino
def test_a_providers_agreement_is_not_reused_on_another_kind_of_processor(monkeypatch, empty_cache):
    for kind in ("one", "another"):
        monkeypatch.setattr(entries, "processor_kind", lambda kind=kind: [kind])
        load("mlp-pt2")
        load("mlp-pt2", providers=["openvino"])
    assert len(list(empty_cache.glob("*/manifest"))) == 3


def test_a_plug_in_that_cannot_be_loaded_is_named(tmp_path):
    (tmp_path / "libnothing.so").write_text("text")
    with pytest.raises(torchless.LoadError, match=r"libnothing\.so is not a plug-in provider"):
        load("mlp-pt2", providers=[str(tmp_path / "libnothing.so")])


def test_a_plug_in_runs_through_its_device(monkeypatch, empty_cache):
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == machine.CPU]
    monkeypatch.setattr(target, "plug_in_devices", lambda _: devices)
    method, inputs, outputs = calls("mlp-pt2")[0]
    assert_same(load("mlp-pt2", providers=["libcpu.so"]).run(method, *inputs), outputs)


@pytest.mark.parametrize("name", ["transformer-pt2", "transformer-xnnpack", "cnn-pte", "mlp-onnx"])
def test_the_spelling_for_openvino_keeps_the_answers(name, monkeypatch, empty_cache):
    def adapt(method, folder, *_):
        graph = openvino.adapt(method.graph, folder)
        assert graph.declined is None
        return tuning.replace(method, graph=graph)

    monkeypatch.setattr(tuning, "tuned", adapt)
    module = load(name)
    for method, inputs, outputs in calls(name):
        assert_same(module.run(method, *inputs), outputs)


def test_scalars_and_shapes_are_spelled_for_openvino(tmp_path):
    saved(
        tmp_path,
        """(float[4] x, float s) => (float[4] y, int64[2] shape, bool b) <int64[2] k = {2, 2}, float z = {0}> {
            a = Abs(s) y = Mul(x, a) shape = Identity(k) c = GreaterOrEqual(s, z) b = Not(c) }""",
    )
    graph = openvino.adapt(Graph("m.onnx", ("x", "s"), ("y", "b"), shapes={"y": "shape"}), tmp_path)
    assert (graph.declined, graph.shapes) == (None, {})
    got = Runner(graph, tmp_path, Target.of(None, 1)).run([np.arange(4, dtype="f"), np.array(-2, "f")], [])
    assert_same(got, [np.array([[0, 2], [4, 6]], "f"), np.array(True)])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(double[2] x) => (double[2] y) { y = Add(x, x) }", "float64"),
        ("(int64[2] x) => (int64[2] y) { y = Mul(x, x) }", "Mul in int64"),
        ("(uint8[2] x) => (uint8[2] y) { y = Add(x, x) }", "Add in uint8"),
        ("(float[2] x) => (int64[2] y) { y = Cast<to = 7>(x) }", "Cast in int64"),
        ("(int64[2] x) => (int64[2] y) <int64 k = {4000000000}> { y = Add(x, k) }", "large integers"),
        ("(float[2] x) => (int64[1, n] y) { y = NonZero(x) }", "NonZero"),
        ("(float[n] x) => (int64[1] y) { s = Shape(x) y = Mul(s, s) }", None),
    ],
)
def test_what_openvino_gets_wrong_is_kept_from_it(text, reason, tmp_path):
    saved(tmp_path, text)
    declined = openvino.adapt(Graph("m.onnx", ("x",), ("y",)), tmp_path).declined
    assert declined == (reason and f"OpenVINO is not reliable with {reason}")


@needs_openvino
@pytest.mark.parametrize("name", RUNNABLE)
def test_openvino_gives_pytorchs_answers(name):
    module = load(name, providers=["openvino"])
    for method, inputs, outputs in calls(name):
        assert_same(module.run(method, *inputs), outputs)
    if name.startswith(("mlp", "cnn", "transformer")):
        assert machine.OPENVINO in module.method_meta()["providers"]


@needs_openvino
def test_ties_keep_their_order_while_openvino_runs_the_rest(tmp_path):
    text = """(float[2, 40] x) => (float[2, 9] y, int64[2, 9] i) <int64[1] k = {9}> {
        a = Relu(x) b = Floor(a) c = Neg(b) y, i = TopK(c, k) }"""
    module = torchless.load(saved(tmp_path, text), providers=["openvino"])
    assert {*module.method_meta()["providers"]} == {machine.OPENVINO, machine.CPU}
    x = np.random.default_rng(0).standard_normal((2, 40), np.float32)
    keys = np.floor(np.maximum(x, 0))
    assert_same(module.forward(x), [-np.sort(keys)[:, :9], np.argsort(keys, stable=True)[:, :9]])


@needs_openvino
def test_openvino_is_spared_the_inputs_that_it_gets_wrong(tmp_path):
    text = "(int64[n] i, float[n] x) => (int64[n] j, float[n] y) { a = Add(i, i) j = Neg(a) b = Neg(x) y = Relu(b) }"
    module = torchless.load(saved(tmp_path, text), providers=["openvino"])
    assert module.method_meta()["providers"] == [machine.OPENVINO]
    for numbers, floats in (([2**40 + 1], [1.0]), ([1], [np.nan]), ([], []), ([3], [-2.0])):
        i, x = np.array(numbers, np.int64), np.array(floats, np.float32)
        assert_same(module.forward(i, x), [-2 * i, np.maximum(-x, 0)])
