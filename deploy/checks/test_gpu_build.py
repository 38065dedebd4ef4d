"""The real `onnxruntime-gpu`, on a machine that needs no GPU. `make test-gpu-build`.

Each check has a process of its own, because the fault that it looks for may be a crash, and because the loader reads
its path only at the start.
"""

import ctypes.util
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import onnxruntime
import pytest

import torchless
from deploy.checks import idle_cuda
from tests.cuda_graphs import graphs_for_cuda
from tests.programs import FIXTURES, ROOT, assert_same, calls, load, plain
from torchless._core.machine import CPU, CUDA

DEVICES = FIXTURES / "devices"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHLESS_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    cuda = idle_cuda.build(tmp_path_factory.mktemp("cuda"), idle_cuda.CUDA)
    return cuda, idle_cuda.build(tmp_path_factory.mktemp("tensorrt"), idle_cuda.TENSORRT)


@pytest.fixture
def like_the_image(stand_ins, monkeypatch):
    """It has CUDA's libraries, and not TensorRT's."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_ins[0]))


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def serve_on_the_cpu():
    for name in ("cnn-pt2", "transformer-xnnpack", "dtypes-pt2", "mlp-onnx"):
        module = load(name)
        for method, inputs, outputs in calls(name):
            assert_same(module.run(method, *inputs), outputs)


def test_it_is_the_gpu_build():
    assert {"cuda", "tensorrt"} <= set(torchless.available_providers())


def test_it_compiles_without_nvidias_libraries():
    in_a_new_process(serve_on_the_cpu)


def test_it_compiles_without_tensorrts_libraries(like_the_image):
    in_a_new_process(serve_on_the_cpu)


def refusal_of(provider):
    with pytest.raises(torchless.LoadError) as refusal:
        load("mlp-pt2", providers=[provider])
    return str(refusal.value)


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has NVIDIA's driver")
@pytest.mark.parametrize(("provider", "reason"), [("cuda", "is not active"), ("tensorrt", "install TensorRT")])
def test_a_provider_that_cannot_start_fails_the_load(provider, reason):
    assert reason in in_a_new_process(refusal_of, provider)


def serve_on_a_gpu_that_computes_nothing():
    module = torchless.load(DEVICES / "float16.pt2", providers=["cuda"])
    stored = json.loads((DEVICES / "float16.json").read_text())
    assert_same(module.forward(*plain(stored["inputs"])), plain(stored["outputs"]))
    return dict(module.method_meta())


def test_a_gpu_that_gives_other_answers_is_left_for_the_cpu(like_the_image):
    meta = in_a_new_process(serve_on_a_gpu_that_computes_nothing)
    assert meta["providers"] == [CPU]
    assert any(CUDA in warning for warning in meta["warnings"])


def left_to_the_cpu(path, folder):
    """The operators that the CUDA provider does not take, of the graph as it was traced and as it is adapted."""
    found = []
    for graph in graphs_for_cuda(path, folder):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = onnxruntime.InferenceSession(folder / graph.file, options, [CUDA], enable_fallback=False)
        assert CUDA in session.get_providers()
        parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != CUDA]
        found.append({node.op_type for part in parts for node in part.get_nodes()})
    return found


def test_the_cuda_provider_takes_the_operators_that_were_spelled_out(like_the_image, tmp_path):
    before, after = in_a_new_process(left_to_the_cpu, DEVICES / "pools.pt2", tmp_path / "graphs")
    assert before >= {"Elu", "MaxPool"}
    assert after == set()


@pytest.mark.parametrize("path", ["devices/float16.pt2", "devices/autocast-cuda.pt2", "cnn-pt2/model.pt2"])
def test_the_cuda_provider_takes_the_whole_graph(path, like_the_image, tmp_path):
    assert in_a_new_process(left_to_the_cpu, FIXTURES / path, tmp_path / "graphs")[1] == set()


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_the_stored_kernels_are_this_builds(provider, stand_ins, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(map(str, stand_ins)))
    listing = subprocess.check_output([sys.executable, "-m", "scripts.list_kernels", provider], text=True, cwd=ROOT)
    assert listing == (ROOT / f"runtime/torchless/_trace/kernel_tables/{provider}-1.32.txt").read_text()
