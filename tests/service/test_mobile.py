import gc
import json

import pytest
from starlette.testclient import TestClient

from tests.programs import FIXTURES, assert_same, plain
from torchless_service._host.settings import Settings
from torchless_service._http.app import create_app


@pytest.fixture(scope="module")
def url(client):
    answer = client.post("/v1/modules", json={"path": str(FIXTURES / "mobile/methods.ptl")})
    assert answer.status_code == 201, answer.text
    yield (url := f"/v1/modules/{answer.json()['handle']}")
    client.delete(url)


@pytest.mark.parametrize(
    ("inputs", "data"),
    [
        ([[1.0, 2]], [2, 4]),
        ([{"dtype": "int64", "data": [1, 2]}, 0.5, None], [0.5, 1]),
        ({"x": [1.0, 2.0], "shift": [0.5]}, [2.5, 4.5]),
    ],
)
def test_bare_values_and_defaults(client, url, inputs, data):
    tensor, _ = client.post(f"{url}/forward", json={"inputs": inputs}).json()["outputs"]
    assert (tensor["dtype"], tensor["data"]) == ("float32", data)


def test_a_list_is_returned_as_its_items(client, url):
    assert client.get(f"{url}/num_outputs?method=halves").json() == {"num_outputs": None}
    outputs = client.post(f"{url}/methods/halves/execute", json={"inputs": [[1.0, 2.0]]}).json()["outputs"]
    assert [tensor["data"] for tensor in outputs] == [[1], [2]]


@pytest.mark.parametrize(
    ("method", "body", "accept", "message"),
    [
        ("forward", {"inputs": [[1, 2]]}, "*/*", "does not record its dtype"),
        ("total", {"inputs": [[1, 2]]}, "*/*", "List[int]"),
        ("invert", {"inputs": [[1.0], True]}, "*/*", "aten::linalg_eigvals"),
        ("halves", {"inputs": [[1.0, 2.0]], "num_outputs": 3}, "*/*", "halves gives 2"),
        ("halves", {"inputs": [[1.0, 2.0]]}, "application/x-npy", ".npy holds one output"),
    ],
)
def test_refusals(client, url, method, body, accept, message):
    answer = client.post(f"{url}/methods/{method}/execute", json=body, headers={"Accept": accept})
    assert answer.status_code == 400
    assert message in answer.json()["error"]


HISTORY = json.loads((FIXTURES / "mobile/answers.json").read_text())["history"]
NATIVE = "/v1/modules/history/methods/{}/execute"
OIP = "/v2/models/history/versions/{}/infer"
ROW = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [5.0, 5.0]}]}


@pytest.mark.parametrize(
    ("route", "body", "accept"),
    [
        (NATIVE.format("forward"), {"inputs": [[5.0, 5.0]], "num_outputs": 3}, "*/*"),
        (NATIVE.format("forward"), {"inputs": [[5.0, 5.0]]}, "application/x-npy"),
        (NATIVE.format("accumulate"), {"inputs": [[5.0, 5.0]], "num_outputs": 1}, "*/*"),
        (NATIVE.format("optional"), {"inputs": [[5.0, 5.0]]}, "application/x-safetensors"),
        (OIP.format("forward"), ROW | {"outputs": [{"name": "output_2"}]}, "*/*"),
        (OIP.format("optional"), ROW | {"outputs": [{"name": "output_1"}]}, "*/*"),
    ],
)
def test_a_call_that_is_refused_for_its_outputs_changes_nothing(client, route, body, accept):
    assert client.put("/v1/modules/history", json={"path": str(FIXTURES / "mobile/history.ptl")}).is_success
    assert client.post(route, json=body, headers={"Accept": accept}).status_code == 400
    for call in HISTORY:
        answer = client.post(NATIVE.format(call["method"]), json={"inputs": call["inputs"]})
        assert_same(plain(answer.json()["outputs"]), plain(call["outputs"]))
    client.delete("/v1/modules/history")


def test_a_call_that_shows_a_method_to_need_state_that_is_not_ours_changes_nothing(tmp_path):
    settings = Settings(model_roots=[FIXTURES], state_dir=tmp_path)
    body = {"inputs": HISTORY[0]["inputs"]}
    with TestClient(create_app(settings), "http://127.0.0.1") as second:
        with TestClient(create_app(settings), "http://127.0.0.1") as first:
            assert first.put("/v1/modules/history", json={"path": str(FIXTURES / "mobile/history.ptl")}).is_success
            assert first.post(NATIVE.format("forward"), json=body).is_success
            assert second.post(NATIVE.format("accumulate"), json=body).status_code == 409
        del first
        gc.collect()  # which gives up its claim on the state
        answer = second.post(NATIVE.format("forward"), json=body)
        assert_same(plain(answer.json()["outputs"]), plain(HISTORY[0]["outputs"]))
