"""Swapping, draining and shutting down, on real servers."""

import json
import select
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

from tests.programs import FIXTURES, counting_program
from tests.service.process import (
    assert_answers_as,
    begin,
    children,
    eventually,
    finish,
    metric,
    ready,
    suspended_compiler,
    upload,
)

MODEL = "/v1/modules/model"
ENDLESS = json.dumps({"inputs": [2**62, 0.0]})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lifecycle")
    for step in (1, 2):
        counting_program(folder / f"by-{step}.onnx", step)
    return folder


@pytest.fixture(scope="module")
def server(root):
    with ready("--model-root", root) as pair:
        yield pair


def total(client, count=3):
    answer = client.post(f"{MODEL}/forward", json={"inputs": [count, 0.0]})
    assert answer.status_code == 200, answer.text
    return answer.json()["outputs"][0]["data"][0]


def busy_caller(process, client, body):
    """A call that is known to be running, because the server's CPU time grows."""
    before = psutil.Process(process.pid).cpu_times().user
    caller = begin(client, f"{MODEL}/forward", body)
    eventually(lambda: psutil.Process(process.pid).cpu_times().user > before + 0.1)
    return caller


@pytest.mark.parametrize("workers", [1, 2])
def test_a_hundred_swaps_fail_no_call(root, workers):
    done = threading.Event()

    def traffic(client):
        seen = set()
        while not done.wait(0.002):
            seen.add(total(client))
        return seen

    with ready("--model-root", root, "--workers", workers) as (_, client), ThreadPoolExecutor() as pool:
        client.put(MODEL, json={"path": "by-1.onnx"})
        callers = [pool.submit(traffic, client) for _ in range(3)]
        try:
            for step in [2, 1] * 50:
                assert client.put(MODEL, json={"path": f"by-{step}.onnx"}).status_code == 200
                # A new connection may reach any worker.
                _, answer = finish(begin(client, f"{MODEL}/forward", '{"inputs": [3, 0.0]}'))
                assert answer["outputs"][0]["data"] == [3 * step]
        finally:
            done.set()
        assert set().union(*(caller.result() for caller in callers)) == {3, 6}


def test_a_module_outlives_its_file_and_a_failed_reload(server, root):
    _, client = server
    path = counting_program(root / "changing.onnx", 5)
    client.put(MODEL, json={"path": path.name})
    path.write_bytes(b"half a file")
    assert client.put(MODEL, json={"path": path.name}).status_code == 422
    path.unlink()
    assert total(client) == 15


def test_delete_waits_for_the_calls_in_progress(server):
    process, client = server
    client.put(MODEL, json={"path": "by-1.onnx"})
    caller = busy_caller(process, client, ENDLESS)
    deletion = begin(client, MODEL, method="DELETE")
    eventually(lambda: client.get(MODEL).status_code == 404)
    assert select.select([deletion.sock, caller.sock], [], [], 0.2)[0] == []
    caller.close()
    assert finish(deletion)[0] == 204


def test_delete_frees_the_memory(server, root):
    from onnx import TensorProto, helper, numpy_helper, save

    _, client = server
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4000]) for name in "xy")
    weights = numpy_helper.from_array(np.ones((4000, 4000), np.float32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "large", [x], [y], [weights])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), root / "large.onnx")
    assert client.put("/v1/modules/large", json={"path": "large.onnx"}).is_success
    assert client.post("/v1/modules/large/forward", json={"inputs": [[[1.0] * 4000]]}).is_success
    assert client.post("/v1/modules/large/forward", json={"inputs": [[[1.0] * 3999]]}).status_code == 400
    loaded = metric(client, "torchless_memory_bytes")
    client.delete("/v1/modules/large")
    assert metric(client, "torchless_memory_bytes") < loaded - 0.9 * len(weights.raw_data)


@pytest.mark.parametrize(("fault", "words"), [(signal.SIGKILL, "crashed the compiler"), (None, "was stopped")])
def test_a_compiler_that_crashes_or_hangs_fails_that_load_alone(empty_cache, fault, words):
    with ready("--model-root", FIXTURES, "--load-timeout", 900 if fault else 8) as (process, client):
        eventually(lambda: upload(client, MODEL, "mlp-pt2").is_success)
        [compiler] = children(process, "_compiler.worker")
        compiler.suspend()
        load = begin(client, MODEL, '{"path": "cnn-pt2/model.pt2"}', method="PUT")
        eventually(lambda: list(empty_cache.glob("*draft-*")))
        assert_answers_as(client, MODEL, "mlp-pt2")
        if fault:
            compiler.send_signal(fault)
        status, problem = finish(load)
        assert (status, words in problem["error"]) == (422, True)
        assert_answers_as(client, MODEL, "mlp-pt2")
        eventually(lambda: upload(client, MODEL, "scalars-pte").is_success)


def test_sigterm_turns_readiness_off_drains_and_exits(root):
    with ready("--model-root", root, "--drain-timeout=600") as (process, client):
        client.put(MODEL, json={"path": "by-1.onnx"})
        endless, finite = (busy_caller(process, client, body) for body in (ENDLESS, '{"inputs": [500000, 0.0]}'))
        process.terminate()
        eventually(lambda: client.get("/v2/health/ready").status_code == 503)
        assert (client.get("/v2/health/live").status_code, total(client)) == (200, 3)
        endless.close()
        assert finish(finite)[1]["outputs"][0]["data"] == [500000]
        assert process.wait(60) == 0
        assert "Traceback" not in process.log()


def test_sigterm_stops_a_call_that_outlasts_the_drain(root):
    with ready("--model-root", root, "--drain-timeout=1") as (process, client):
        client.put(MODEL, json={"path": "by-1.onnx"})
        caller = busy_caller(process, client, ENDLESS)
        process.terminate()
        assert (finish(caller)[0], process.wait(60)) == (503, 0)


def test_calls_are_answered_throughout_the_drains_delay(root):
    with ready(root / "by-1.onnx", "--drain-timeout=0", "--drain-delay=600") as (process, client):
        process.terminate()
        eventually(lambda: "Lame duck" in process.log())
        answer = client.post("/v1/modules/by-1/forward", json={"inputs": [3, 0.0]})
        process.kill()
        assert answer.json()["outputs"][0]["data"] == [3]


def test_a_body_or_a_load_that_outlasts_the_drain_is_a_503(empty_cache):
    with ready("--model-root", FIXTURES, "--drain-timeout=1") as (process, client):
        suspended_compiler(process, client)
        stalled = begin(client, f"{MODEL}/forward", b"{", Content_Length="99")
        load = begin(client, MODEL, '{"path": "cnn-pt2/model.pt2"}', method="PUT")
        eventually(lambda: list(empty_cache.glob("*draft-*")))
        process.terminate()
        assert [finish(stalled)[0], finish(load)[0], process.wait(60)] == [503, 503, 0]


def test_a_load_whose_client_has_left_leaves_no_nameless_module(empty_cache):
    with ready("--model-root", FIXTURES) as (process, client):
        compiler = suspended_compiler(process, client)
        load = begin(client, "/v1/modules", '{"path": "mlp-pt2/model.pt2"}')
        eventually(lambda: list(empty_cache.glob("*draft-*")))
        load.close()
        compiler.resume()
        eventually(lambda: metric(client, "torchless_errors_total", code="Cancelled"))
        assert client.get("/v1/modules").json() == {"modules": []}


def test_a_call_that_waits_for_the_compiler_keeps_its_deadline(empty_cache):
    with ready(FIXTURES / "mobile/methods.ptl", "--call-timeout=1") as (process, client):

        def call(dtype):
            return client.post("/v1/modules/methods/forward", json={"inputs": [{"dtype": dtype, "data": [1, 2]}]})

        eventually(lambda: call("float32").is_success)
        for compiler in (compilers := children(process, "_compiler.worker")):
            compiler.suspend()
        assert [call("float64").status_code, call("float32").status_code] == [504, 200]
        for compiler in compilers:
            with suppress(psutil.NoSuchProcess):  # the one that had the call's job was ended with it
                compiler.resume()
        assert eventually(lambda: call("float64").json().get("outputs"))[0]["data"] == [2, 4]
