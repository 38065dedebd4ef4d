"""The statuses of failures that are not the caller's fault."""

import httpx2
import numpy as np
import pytest

import torchless
from tests.graphs import expanding
from tests.programs import FIXTURES, program, tagged_calls
from tests.service.process import ready
from torchless._engine.runner import Runner
from torchless_service import Client


def fail(*_, **__):
    raise KeyError("planted")


def assert_internal(answer, caplog):
    assert (answer.status_code, answer.json()["code"]) == (500, "Internal")
    assert "a bug in torchless" in answer.json()["error"]
    assert "Traceback" not in answer.text
    assert "in fail" in caplog.text


def test_a_bug_in_a_call_is_a_500(client, served, monkeypatch, caplog):
    url = served("mlp-pt2")
    monkeypatch.setattr(Runner, "run", fail)
    assert_internal(client.post(f"{url}/forward", json={"inputs": tagged_calls("mlp-pt2")[0]["inputs"]}), caplog)


def test_a_bug_in_a_load_is_a_500_and_to_the_client_a_load_error(client, monkeypatch, caplog):
    monkeypatch.setattr("torchless._script.program.Interpreter", fail)
    answer = client.post("/v1/modules", json={"path": str(FIXTURES / "mobile/quantized.ptl")})
    assert_internal(answer, caplog)
    monkeypatch.setattr(httpx2.Client, "request", lambda *_, **__: answer)
    with Client() as remote, pytest.raises(torchless.LoadError) as failed:
        remote.load(program("mlp-pt2"))
    assert failed.value.code == "Internal"


def test_running_out_of_memory_is_a_503(client):
    """Inside another program the server has no arena of its own, so the system is what refuses."""
    content = expanding().SerializeToString()
    handle = client.post("/v1/modules", files={"program": ("model.onnx", content)}).json()["handle"]
    answer = client.post(f"/v1/modules/{handle}/forward", json={"inputs": [[1.0], [2**30, 2**30]]})
    assert (answer.status_code, answer.json()["code"]) == (503, "MemoryAllocationFailed")


def test_a_call_that_could_never_fit_is_a_413(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "model.onnx").write_bytes(expanding().SerializeToString())
    with ready() as (_, http), Client(str(http.base_url)) as remote:
        module = remote.load(tmp_path / "model.onnx")
        answer = http.post(f"/v1/modules/{module.handle}/forward", json={"inputs": [[1.0], [2**30, 2**30]]})
        assert (answer.status_code, answer.json()["code"]) == (413, "MemoryAllocationFailed")
        with pytest.raises(torchless.Error) as failed:
            module.forward(np.ones(1, np.float32), np.array([2**30, 2**30]))
        assert (type(failed.value), failed.value.code) == (torchless.TooLargeError, "MemoryAllocationFailed")
