import asyncio
import shutil

import pytest

from tests.programs import FIXTURES, program
from tests.service.process import assert_answers_as
from torchless_service._host.settings import Settings, Source
from torchless_service._server import Server


def test_load_list_describe_and_delete(client):
    answer = client.post("/v1/modules", json={"path": "methods-pte/model.pte", "methods": ["flip", "predict"]})
    described, url = answer.json(), f"/v1/modules/{answer.json()['handle']}"
    assert (answer.status_code, described["format"], sorted(described["methods"])) == (201, "pte", ["flip", "predict"])
    assert described in client.get("/v1/modules").json()["modules"]
    assert client.get(url).json() == described
    assert client.get(f"{url}/num_outputs?method=flip").json() == {"num_outputs": 1}
    assert client.get(f"{url}/methods/flip").json()["operators"] == {"aten::flip": 1}
    assert client.get(f"{url}/num_outputs").json()["code"] == "NotFound"
    assert client.delete(url).status_code == 204
    assert [client.get(url).status_code, client.delete(url).status_code] == [404, 404]


@pytest.mark.parametrize(
    ("name", "data"), [("mlp-pt2", []), ("mlp-ptd", ["model.ptd"]), ("mlp-onnx", ["model.onnx.data"])]
)
def test_upload(client, name, data):
    parts = [("program", ("../../x", program(name).read_bytes()))]
    parts += [("data", (f"C:\\models\\{file}", (FIXTURES / name / file).read_bytes())) for file in data]
    answer = client.post("/v1/modules", files=parts)
    assert_answers_as(client, f"/v1/modules/{answer.json()['handle']}", name)


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"json": {"path": "custom-pte/model.pte"}}, 422, ["example.first", "example.second", "VulkanBackend", ".ptd"]),
        ({"json": {"path": "mlp-ptd/model.pte"}}, 422, [".ptd"]),
        ({"json": {"path": "mlp-pt2/calls.json"}}, 422, ["not a .pt2"]),
        ({"json": {"path": "absent.pt2"}}, 404, ["no such file"]),
        ({"json": {"path": "mlp-pt2"}}, 404, ["not a file"]),
        ({"json": {"path": "../programs.py"}}, 403, ["--model-root"]),
        ({"json": {"path": "../absent"}}, 403, ["--model-root"]),
        ({"json": {"path": "mlp-ptd/model.pte", "data": [__file__]}}, 403, ["--model-root"]),
        ({"json": {"path": "a\0b"}}, 400, ["not a usable path"]),
        ({"json": {"path": "a" * 5000}}, 400, ["not a usable path"]),
        ({"json": {"path": 3}}, 400, ["path", "string"]),
        ({"json": {"file": "model.pt2"}}, 400, ["path", "file"]),
        ({"content": program("mlp-pt2").read_bytes()}, 400, ["JSON"]),
        ({"files": {"program": ("model.onnx", program("mlp-onnx").read_bytes())}}, 422, ["model.onnx.data"]),
        ({"files": {"model": ("model.pt2", b"")}}, 400, ["unknown part 'model'"]),
        ({"files": {"program": (None, "model.pt2")}}, 400, ["put @ before"]),
        ({"content": b"--", "headers": {"content-type": "multipart/form-data"}}, 400, ["boundary"]),
    ],
)
def test_a_refused_load_says_why_and_leaves_nothing(client, request_, status, words):
    before = client.get("/v1/modules").json()
    answer = client.post("/v1/modules", **request_)
    assert (answer.status_code, sorted(answer.json())) == (status, ["code", "error"])
    assert [word for word in words if word not in answer.json()["error"]] == []
    assert client.get("/v1/modules").json() == before


def test_a_link_may_not_lead_out_of_the_root(client, model_root, tmp_path):
    outside = shutil.copy(program("mlp-pt2"), tmp_path)
    (model_root / "file.pt2").symlink_to(outside)
    (model_root / "folder").symlink_to(tmp_path)
    (model_root / "inside.pt2").symlink_to(program("mlp-pt2"))
    paths = ["file.pt2", "folder/model.pt2", "inside.pt2"]
    assert [client.post("/v1/modules", json={"path": path}).status_code for path in paths] == [403, 403, 201]


def test_put_replaces_a_module_only_if_the_new_one_loads(client):
    url = "/v1/modules/my model"
    assert client.put(url, json={"path": "cnn-pt2/model.pt2"}).status_code == 201
    assert client.put(url, json={"path": "mlp-pt2/model.pt2"}).status_code == 200
    assert client.put(url, json={"path": "custom-pt2/model.pt2"}).status_code == 422
    assert_answers_as(client, url, "mlp-pt2")
    assert client.put("/v1/modules/a%0Ab", json={"path": "mlp-pt2/model.pt2"}).status_code == 400


def test_a_program_named_at_start_does_not_undo_a_put():
    async def scenario():
        server = Server(Settings({"model": {1: Source(program("mlp-pt2"))}}), lambda: 0.0)
        _, entry, _ = await server.changes.load(Source(program("cnn-pt2")), "model")
        await server.registry.start()
        server.close()
        assert await server.registry.find("model") is entry

    asyncio.run(scenario())


def test_state_belongs_to_a_handle(client, served):
    url = served("counter-pte")
    assert_answers_as(client, url, "counter-pte")
    clone = f"/v1/modules/{client.post(f'{url}/clone').json()['handle']}"
    assert client.get(f"{clone}/methods/forward/attributes/total").json()["data"] == [10, 10]
    assert_answers_as(client, clone, "counter-pte")
    assert_answers_as(client, url, "counter-pte", call=1)
    assert client.post(f"{url}/reset").status_code == 200
    assert_answers_as(client, url, "counter-pte")
    assert_answers_as(client, clone, "counter-pte", call=1)
    assert client.get(f"{url}/methods/forward/attributes/absent").status_code == 404


def test_only_an_idle_clone_expires(client, served, clock):
    url = served("counter-pt2")
    idle, used = (f"/v1/modules/{client.post(f'{url}/clone').json()['handle']}" for _ in range(2))
    clock.now += 400
    assert_answers_as(client, used, "counter-pt2")
    clock.now += 400
    client.app.state.server.sweep()
    assert [client.get(each).status_code for each in (url, used, idle)] == [200, 200, 404]


def test_unknown_routes_and_verbs_have_the_error_shape(client):
    assert client.get("/v1/model").json()["code"] == "NotFound"
    answer = client.get("/v1/modules/x/forward")
    assert (answer.status_code, answer.json()["code"]) == (405, "InvalidArgument")


def test_a_form_that_is_cut_short_is_refused(client):
    files = {"program": ("model.pt2", program("mlp-pt2").read_bytes()), "max_batch": (None, "32")}
    whole = client.build_request("POST", "/v1/modules", files=files)
    body = whole.read().rpartition(b"\r\n--")[0]
    answer = client.post("/v1/modules", content=body, headers={"Content-Type": whole.headers["Content-Type"]})
    assert (answer.status_code, "cut short" in answer.json()["error"]) == (400, True)
