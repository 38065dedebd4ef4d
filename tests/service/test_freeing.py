"""A call's body and answer may be large, so they must go when it ends, and not at the next garbage collection."""

import gc
import json

import pytest
from starlette.testclient import TestClient

from tests.programs import counting_program, program
from tests.service.process import eventually
from torchless_service import create_app
from torchless_service._http.exchange import Exchange
from torchless_service._inference.calls import Call

PADDING = " " * 10_000  # which sends the decoding to a thread


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    counting = counting_program(tmp_path_factory.mktemp("freeing") / "count.onnx")
    app = create_app([str(counting), str(program("mlp-pt2")), "--call-timeout=2"])
    with TestClient(app, "http://127.0.0.1") as client:
        yield client


@pytest.fixture
def no_collections():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("handle", "body", "status"),
    [
        pytest.param("count", json.dumps({"inputs": [1, 0.0]}), 200, id="quick"),
        pytest.param("count", json.dumps({"inputs": [50_000, 0.0]}), 200, id="slow"),
        pytest.param("count", json.dumps({"inputs": [2**62, 0.0]}), 504, id="stopped"),
        pytest.param("count", "{", 400, id="malformed"),
        pytest.param("count", "{" + PADDING, 400, id="malformed-on-a-thread"),
        pytest.param("model", json.dumps({"inputs": [[[1.0]]]}), 400, id="refused-by-the-module"),
        pytest.param("absent", "{}", 404, id="no-module"),
    ],
)
def test_nothing_of_a_call_is_left(client, no_collections, handle, body, status):
    assert client.post(f"/v1/modules/{handle}/forward", content=body).status_code == status
    eventually(lambda: not any(type(item) in (Call, Exchange) for item in gc.get_objects()))
