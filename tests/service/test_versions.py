"""Versions of a handle, their traffic, and their metrics."""

import base64
import hashlib
import json
import shutil
from collections import Counter
from contextlib import contextmanager

import pytest
from starlette.testclient import TestClient

from tests.programs import FIXTURES, ROOT, program
from tests.service.process import assert_answers_as, metric, upload
from tests.service.rollouts import CALL, answering, index, put_version, ready_versions, write_version
from torchless_service import create_app

URL = "/v1/modules/clf"
INFER = {
    "inputs": [
        {"name": "count", "datatype": "INT64", "shape": [], "data": [1]},
        {"name": "x", "datatype": "FP32", "shape": [], "data": [0]},
    ]
}


@contextmanager
def serving(*arguments):
    with TestClient(create_app(list(map(str, arguments))), "http://127.0.0.1") as client:
        yield client


@pytest.fixture
def models(tmp_path):
    for number in (1, 2, 3):
        write_version(tmp_path / "models/clf", number)
    return tmp_path / "models"


@pytest.fixture(params=["in memory", "durable"])
def server(request, models, tmp_path):
    state = ["--state-dir", tmp_path / "state"] * (request.param == "durable")
    with serving("--model-repository", models, *state) as client:
        yield client


def load(client, policy=None, handle="clf"):
    parameters = {"config": json.dumps({"name": "clf", "version_policy": policy})} if policy is not None else {}
    return client.post(f"/v2/repository/models/{handle}/load", json={"parameters": parameters})


def test_each_version_answers_under_its_own_number_and_has_its_own_digest(server, models):
    assert answering(server) == 3
    for number in (1, 2, 3):
        assert answering(server, f"?version={number}") == number
        answer = server.post(f"/v2/models/clf/versions/{number}/infer", json=INFER).json()
        assert (answer["model_version"], answer["outputs"][0]["data"]) == (str(number), [number])
        described = server.get(f"{URL}?version={number}").json()
        assert (described["version"], described["versions"]) == (number, [1, 2, 3])
        assert described["digest"] == hashlib.sha256((models / f"clf/{number}/model.onnx").read_bytes()).hexdigest()
    assert server.post("/v2/models/clf/infer", json=INFER).json()["model_version"] == "3"
    assert server.get("/v2/models/clf").json()["versions"] == ["1", "2", "3"]
    assert [row["version"] for row in server.get("/v2/models/clf/stats").json()["model_stats"]] == ["1", "2", "3"]


def test_a_method_is_still_a_version_and_can_be_pinned_too(server):
    answer = server.post("/v2/models/clf/versions/forward/infer?version=2", json=INFER)
    assert (answer.json()["model_version"], answer.headers["torchless-version"]) == ("forward", "2")


@pytest.mark.parametrize(
    ("path", "status"),
    [
        (f"{URL}/forward?version=4", 404),
        (f"{URL}/forward?version=two", 400),
        (f"{URL}/forward?version=1&version=2", 400),
        ("/v2/models/clf/versions/4/infer", 404),
        ("/v2/models/clf/versions/1/infer?version=2", 400),
        ("/predictions/clf/4.0", 404),
    ],
)
def test_a_version_that_is_absent_or_unclear_is_never_answered_by_another(server, path, status):
    assert server.post(path, json=INFER if "infer" in path else CALL).status_code == status


def test_the_digest_covers_the_data_files(server, tmp_path):
    files = [FIXTURES / "mlp-ptd" / name for name in ("model.pte", "model.ptd")]
    lines = sorted(f"{hashlib.sha256(path.read_bytes()).hexdigest()}\n" for path in files)
    assert (
        upload(server, "/v1/modules/m", "mlp-ptd").json()["digest"]
        == hashlib.sha256("".join(lines).encode()).hexdigest()
    )


def test_traffic_is_shared_out_and_rolled_back_without_a_load(server):
    loads = metric(server, "torchless_load_seconds_count")
    assert server.put(f"{URL}/traffic", json={"2": 90, "3": 10}).json()["version"] == 2
    counts = Counter(answering(server) for _ in range(200))
    assert (counts.keys(), 18 <= counts[3] <= 22) == ({2, 3}, True)
    assert answering(server, "?version=1") == 1
    assert server.get(f"{URL}/traffic").json() == {"2": 90, "3": 10}
    server.put(f"{URL}/traffic", json={"1": 100, "3": 0})
    assert {answering(server) for _ in range(20)} == {1}
    assert server.delete(f"{URL}/traffic").status_code == 204
    assert answering(server) == 3
    assert metric(server, "torchless_load_seconds_count") == loads


@pytest.mark.parametrize(
    ("shares", "status", "words"),
    [
        ({"3": 10}, 400, "add up to 100"),
        ({"2": 110, "3": -10}, 400, "from 0 to 100"),
        ({"2": "100"}, 400, "from 0 to 100"),
        ({"2": True, "3": 99}, 400, "from 0 to 100"),
        ({"latest": 100}, 400, "no version"),
        ({"2": 50, "02": 50}, 400, "twice"),
        ({}, 400, "percentage"),
        ([100], 400, "percentage"),
        ({"2": 90, "4": 10}, 404, "no version 4"),
        ({"2": 100, "4": 0}, 404, "no version 4"),
    ],
)
def test_bad_traffic_changes_nothing(server, shares, status, words):
    server.put(f"{URL}/traffic", json={"1": 100})
    answer = server.put(f"{URL}/traffic", json=shares)
    assert (answer.status_code, words in answer.json()["error"]) == (status, True), answer.text
    assert answering(server) == 1


def test_versions_are_added_and_removed_over_http(server, tmp_path):
    assert [put_version(server, tmp_path, 7).status_code for _ in range(2)] == [201, 200]
    assert put_version(server, tmp_path, 7, **{"If-None-Match": "*"}).status_code == 412
    assert answering(server) == 7
    server.put(f"{URL}/traffic", json={"2": 100, "7": 0})
    put_version(server, tmp_path, 8)
    assert answering(server) == 2
    assert server.delete(f"{URL}/versions/2").status_code == 409
    assert [server.delete(f"{URL}/versions/{number}").status_code for number in (7, 1, 1)] == [204, 204, 404]
    assert server.delete(f"{URL}?version=8").status_code == 204
    described = server.get(URL).json()
    assert (described["versions"], described["traffic"]) == ([2, 3], {"2": 100})
    server.delete(f"{URL}/traffic")
    assert [server.delete(f"{URL}/versions/{number}").status_code for number in (3, 2)] == [204, 204]
    assert server.get(URL).status_code == 404


def test_a_handle_with_no_versions_is_version_one_and_a_put_makes_it_so_again(server, tmp_path):
    described = upload(server, "/v1/modules/plain", "mlp-pt2").json()
    assert (described["version"], described["versions"]) == (1, [1])
    put_version(server, tmp_path, 2, "plain")
    assert answering(server, handle="plain") == 2
    server.put("/v1/modules/plain/traffic", json={"1": 100})
    assert_answers_as(server, "/v1/modules/plain", "mlp-pt2")
    assert upload(server, "/v1/modules/plain?version=2", "cnn-pte").status_code == 400
    described = upload(server, "/v1/modules/plain", "cnn-pte").json()
    assert (described["versions"], described["traffic"]) == ([1], {})


def test_a_clone_and_a_stepped_run_stay_on_their_version_and_a_handles_own_state_is_not_split(server):
    url = "/v1/modules/counter"
    for number in (1, 2):
        upload(server, f"{url}/versions/{number}", "counter-pte")
    server.put(f"{url}/traffic", json={"1": 60, "2": 40})
    for call in range(3):
        assert_answers_as(server, url, "counter-pte", call)
    clones = [server.post(f"{url}/clone").json() for _ in range(5)]
    assert Counter(clone["version"] for clone in clones).keys() == {1, 2}
    inputs = server.get(f"{url}/methods/forward/example_inputs").json()
    run = server.post(f"{url}/methods/forward/runs", json=inputs).json()["run"]
    server.put(f"{url}/traffic", json={"2": 100})
    assert server.post(f"{url}/runs/{run}/step").status_code == 200
    server.delete(f"{url}/versions/1")
    old = "/v1/modules/" + next(clone["handle"] for clone in clones if clone["version"] == 1)
    assert_answers_as(server, old, "counter-pte")
    assert [server.get(f"{old}?version={number}").status_code for number in (1, 2)] == [200, 404]
    assert server.put(f"{old}/traffic", json={"1": 100}).status_code == 409


def test_each_version_has_its_metrics_and_a_successor_inherits_none(server, tmp_path):
    for query in ("?version=1", "", ""):
        answering(server, query)
    server.post(f"{URL}/forward", json={"inputs": [1]})
    assert [metric(server, "torchless_calls_total", module="clf", version=number) for number in "123"] == [1, 0, 2]
    assert metric(server, "torchless_failed_calls_total", module="clf", version="3") == 1
    assert metric(server, "torchless_stage_seconds_count", module="clf", version="3", stage="run") == 2
    put_version(server, tmp_path, 3)
    answering(server)
    assert [metric(server, "torchless_calls_total", module="clf", version=number) for number in "13"] == [1, 1]
    server.delete(URL)
    assert "clf" not in server.get("/metrics").text


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"latest": {"num_versions": 2}}, [2, 3]),
        ({"specific": {"versions": ["1", 3]}}, [1, 3]),
        ({"all": {}}, [1, 2, 3]),
    ],
)
def test_a_loads_version_policy_is_honoured(server, policy, expected):
    assert load(server, policy).status_code == 200
    assert ready_versions(server) == expected
    assert load(server).status_code == 200
    assert ready_versions(server) == [1, 2, 3]


@pytest.mark.parametrize(
    "policy", [{}, {"newest": {}}, {"latest": {"num_versions": 0}}, {"specific": {"versions": [4]}}, "latest"]
)
def test_any_other_version_policy_is_refused(server, policy):
    answer = load(server, policy)
    assert (answer.status_code, "version_policy" in answer.json()["error"]) == (400, True)
    assert ready_versions(server) == [1, 2, 3]


def test_a_load_does_not_take_away_a_version_that_has_traffic(server):
    server.put(f"{URL}/traffic", json={"1": 100})
    assert load(server, {"latest": {"num_versions": 1}}).status_code == 409
    assert load(server).status_code == 200
    assert answering(server) == 1


def test_the_policy_in_a_models_configuration_is_honoured(models):
    (models / "clf/config.pbtxt").write_text(
        'name: "clf"\ninput [ { name: "x" data_type: TYPE_FP32 dims: [ -1 ] } ]\n'
        'parameters { key: "a" value: { string_value: "b" } }\nversion_policy: { specific: { versions: [1, 2] } }\n'
    )
    with serving("--model-repository", models) as client:
        assert (ready_versions(client), answering(client)) == ([1, 2], 2)


def test_sent_files_and_a_model_root_have_versions_too(models):
    files = {
        f"file:{n}/model.onnx": base64.b64encode((models / f"clf/{n}/model.onnx").read_bytes()).decode() for n in "13"
    }
    with serving("--model-root", models) as client:
        client.post("/v2/repository/models/sent/load", json={"parameters": files})
        load(client)
        assert (ready_versions(client, "sent"), ready_versions(client)) == ([1, 3], [1, 2, 3])
        assert answering(client, "?version=1", "sent") == 1


def test_a_bad_version_costs_only_itself(models):
    (models / "clf/3/model.onnx").write_bytes(b"half a download")
    with serving("--model-repository", models) as client:
        assert (answering(client), index(client)[3][0]) == (2, "UNAVAILABLE")
        assert "could not be loaded" in client.post(f"{URL}/forward?version=3", json=CALL).json()["error"]
        assert client.put(f"{URL}/traffic", json={"3": 100}).status_code == 404
        assert load(client).status_code == 422
        assert ready_versions(client) == [1, 2]


def test_what_requests_did_to_a_repositorys_model_outlasts_a_restart(models, tmp_path):
    flags = "--model-repository", models, "--state-dir", tmp_path / "state"
    with serving(*flags) as client:
        load(client, {"specific": {"versions": [1, 2]}})
        put_version(client, tmp_path, 9)
        client.delete(f"{URL}/versions/1")
        client.put(f"{URL}/traffic", json={"2": 100})
    write_version(models / "clf", 4)
    with serving(*flags) as client:
        assert (ready_versions(client), answering(client)) == ([2, 4, 9], 2)
    shutil.rmtree(models / "clf/2")
    with serving(*flags) as client:
        assert answering(client) == 2  # from the copy that the load stored
        client.put(f"{URL}/traffic", json={"4": 100})
    shutil.rmtree(models / "clf/4")
    with serving(*flags) as client:
        refused = client.post(f"{URL}/forward", json=CALL)
        assert (refused.status_code, "its traffic" in refused.json()["error"]) == (404, True)
        assert client.delete(f"{URL}/traffic").status_code == 204
        assert answering(client) == 9


def test_replicas_have_the_same_versions_and_traffic(tmp_path):
    with serving("--state-dir", tmp_path / "state") as first, serving("--state-dir", tmp_path / "state") as second:
        put_version(first, tmp_path, 1)
        put_version(second, tmp_path, 2)
        assert answering(first) == 2
        for number in (1, 2, 1):
            first.put(f"{URL}/traffic", json={str(number): 100})
            assert answering(second) == number
        second.delete(f"{URL}/versions/2")
        assert first.get(URL).json()["versions"] == [1]


def test_the_sample_with_versions_opens_whole(tmp_path):
    state = shutil.copytree(ROOT / "tests/state-v1-versions", tmp_path / "state")
    for number in (1, 2, 3):
        (tmp_path / f"models/found/{number}").mkdir(parents=True)
        shutil.copy(program("mlp-pte"), tmp_path / f"models/found/{number}")
    with serving("--state-dir", state, "--model-repository", tmp_path / "models") as client:
        described = client.get(URL).json()
        assert (described["versions"], described["traffic"]) == ([2, 3], {"2": 87.5, "3": 12.5})
        assert [answering(client, f"?version={number}") for number in (2, 3)] == [2, 3]
        assert ready_versions(client, "found") == [1, 3]
