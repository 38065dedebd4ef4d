"""A whole rollout, under steady load through Triton's two clients."""

import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import tritonclient.grpc
import tritonclient.http

from tests.service.process import children, eventually, free_port, metric, ready
from tests.service.rollouts import ready_versions, through_triton, write_version

TRAFFIC = "/v1/modules/clf/traffic"


@contextmanager
def steady_load(http_port, grpc_port):
    """Gives a function that counts the versions of the next answers to calls that pin none. No call may fail."""
    stop = threading.Event()
    answers = []

    def call(protocol, port, version):
        with protocol.InferenceServerClient(f"127.0.0.1:{port}") as client:
            while not stop.is_set():
                number = through_triton(protocol, client, version)
                if not version:
                    answers.append(number)

    def next_answers(count):
        start = len(answers) + len(callers)  # those on their way were sent earlier
        eventually(lambda: len(answers) >= start + count or [caller.result() for caller in callers if caller.done()])
        return Counter(answers[start : start + count])

    ways = [(tritonclient.http, http_port), (tritonclient.grpc, grpc_port)]
    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call, *way, version) for way in ways for version in ("", "1")]
        try:
            yield next_answers
        finally:
            stop.set()
        for caller in callers:
            caller.result()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_canary_is_promoted_and_rolled_back_with_no_failed_call_and_survives_a_kill(tmp_path, workers):
    models = tmp_path / "models"
    write_version(models / "clf", 1)
    grpc_port = free_port()
    flags = "--model-repository", models, "--watch", "--state-dir", tmp_path / "state", "--workers", workers
    with ready(*flags, "--grpc-port", grpc_port) as (process, client):
        eventually(lambda: process.log().count("Serving gRPC") == workers)
        client.headers["Connection"] = "close"
        with steady_load(client.base_url.port, grpc_port) as next_answers:
            client.put(TRAFFIC, json={"1": 100}).raise_for_status()
            shutil.copytree(write_version(tmp_path / "built", 2).parent, models / "clf/2")
            eventually(lambda: ready_versions(client) == [1, 2])
            assert next_answers(100).keys() == {1}
            client.put(TRAFFIC, json={"1": 90, "2": 10}).raise_for_status()
            assert 30 <= next_answers(400)[2] <= 50
            client.put(TRAFFIC, json={"2": 100}).raise_for_status()
            assert next_answers(100).keys() == {2}
            loads = metric(client, "torchless_load_seconds_count")
            client.put(TRAFFIC, json={"1": 100}).raise_for_status()
            assert next_answers(100).keys() == {1}
            assert workers > 1 or metric(client, "torchless_load_seconds_count") == loads
        assert metric(client, "torchless_calls_total", module="clf", version="2") >= 130
        assert metric(client, "torchless_errors_total") == 0
        before = client.get("/v1/modules/clf").json()
        for each in (process, *children(process, "spawn_main")):
            each.kill()

    grpc_port = free_port()
    with ready(*flags, "--grpc-port", grpc_port) as (process, client):
        after = client.get("/v1/modules/clf").json()
        assert after | {"memory": None, "warm_up": None} == before | {"memory": None, "warm_up": None}
        eventually(lambda: "Serving gRPC" in process.log())
        with steady_load(client.base_url.port, grpc_port) as next_answers:
            assert next_answers(50).keys() == {1}
        client.delete("/v1/modules/clf").raise_for_status()
        client.post("/v2/repository/models/clf/load").raise_for_status()
        assert metric(client, "torchless_calls_total", module="clf") == 0
