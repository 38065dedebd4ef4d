"""`--watch`. The watcher is made to look by the test, and not by the clock."""

import shutil

import pytest
from starlette.testclient import TestClient

from tests.service.process import metric
from tests.service.rollouts import answering, index, put_version, ready_versions, write_version
from torchless_service import create_app
from torchless_service._server import Server


@pytest.fixture
def models(tmp_path):
    """It is a link, as a Kubernetes volume's is."""
    write_version(tmp_path / "first/clf", 1)
    (tmp_path / "models").symlink_to("first")
    return tmp_path / "models"


@pytest.fixture(params=["in memory", "durable"])
def server(request, models, tmp_path, monkeypatch):
    async def no_upkeep(_):
        pass

    monkeypatch.setattr(Server, "run_upkeep", no_upkeep)
    state = ["--state-dir", str(tmp_path / "state")] * (request.param == "durable")
    with TestClient(create_app(["--model-repository", str(models), "--watch", *state]), "http://127.0.0.1") as client:
        look(client)
        yield client


def look(client, times=2):
    for _ in range(times):
        client.portal.call(client.app.state.server.watcher.look)


def test_versions_and_models_come_change_and_go(server, models):
    write_version(models / "clf", 2)
    write_version(models / "new", 5)
    look(server)
    assert (answering(server), answering(server, "?version=1"), answering(server, handle="new")) == (2, 1, 5)
    before = server.get("/v1/modules/clf").json()["digest"]
    write_version(models / "clf", 2, step=20)
    look(server)
    assert server.get("/v1/modules/clf").json()["digest"] != before
    shutil.rmtree(models / "clf/2")
    shutil.rmtree(models / "new")
    look(server)
    assert (answering(server), server.get("/v1/modules/new").status_code) == (1, 404)
    write_version(models / "clf", 2)
    look(server)
    assert answering(server) == 2


def test_it_waits_for_a_file_that_is_growing_or_still_open(server, models, tmp_path):
    content = write_version(tmp_path / "spare", 2).read_bytes()
    (models / "clf/2").mkdir()
    path = models / "clf/2/model.onnx"
    for size in (10, 20, 30):
        path.write_bytes(content[:size])
        look(server, times=1)
    with path.open("wb", buffering=0) as file:
        file.write(content[:40])
        look(server, times=3)
        assert index(server) == {1: ("READY", None), 2: ("UNAVAILABLE", "unloaded")}
        file.write(content[40:])
    look(server)
    assert answering(server) == 2


def test_a_bad_version_leaves_the_old_one_serving_and_shows_its_error(server, models):
    (models / "clf/2").mkdir()
    (models / "clf/2/model.onnx").write_bytes(b"not a model")
    (models / "clf/1/model.onnx").write_bytes(b"nor is this")
    look(server)
    rows = index(server)
    assert (rows[1][0], rows[2][0]) == ("READY", "UNAVAILABLE")
    assert all("not a" in reason for _, reason in rows.values()), rows
    shutil.rmtree(models / "clf/1")
    look(server, times=4)
    assert answering(server) == 1
    write_version(models / "clf", 2)
    look(server)
    assert index(server) == {2: ("READY", None)}


def test_a_swapped_link_reloads_only_what_differs(server, models, tmp_path):
    answering(server)
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    write_version(tmp_path / "second/clf", 2)
    (tmp_path / "next").symlink_to("second")
    (tmp_path / "next").replace(models)
    shutil.rmtree(tmp_path / "first")
    look(server)
    assert ready_versions(server) == [1, 2]
    assert (metric(server, "torchless_load_seconds_count"), metric(server, "torchless_calls_total")) == (2, 1)


def test_a_version_that_has_traffic_outlives_its_folder(server, models):
    server.put("/v1/modules/clf/traffic", json={"1": 100})
    write_version(models / "clf", 2)
    shutil.rmtree(models / "clf/1")
    look(server)
    assert (ready_versions(server), answering(server)) == ([1, 2], 1)
    server.delete("/v1/modules/clf/traffic")
    look(server)
    assert ready_versions(server) == [2]


def test_it_undoes_no_request(server, models, tmp_path):
    write_version(models / "clf", 2)
    look(server)
    server.delete("/v1/modules/clf/versions/2")
    put_version(server, tmp_path, 1)
    for number in (1, 2):
        write_version(models / "clf", number, step=50)
    look(server)
    assert (ready_versions(server), answering(server)) == ([1], 1)
    server.post("/v2/repository/models/clf/unload")
    write_version(models / "clf", 3)
    look(server)
    assert ready_versions(server) == []
    server.post("/v2/repository/models/clf/load")
    write_version(models / "clf", 4)
    look(server)
    assert ready_versions(server) == [1, 2, 3, 4]


def test_a_repository_that_is_empty_for_a_while_undoes_no_rollback(server, models, tmp_path):
    write_version(models / "clf", 2)
    look(server)
    server.put("/v1/modules/clf/traffic", json={"1": 100}).raise_for_status()
    (models / "clf").rename(tmp_path / "away")
    look(server)
    assert server.get("/v1/modules/clf").status_code == 404
    (tmp_path / "away").rename(models / "clf")
    look(server)
    assert (answering(server), ready_versions(server)) == (1, [1, 2])


def test_deleting_the_only_version_does_not_end_the_watch(server, models):
    server.delete("/v1/modules/clf/versions/1").raise_for_status()
    write_version(models / "clf", 2)
    look(server)
    assert ready_versions(server) == [2]


def test_a_version_that_left_with_traffic_goes_once_it_has_none(server, models, tmp_path):
    put_version(server, tmp_path, 2).raise_for_status()
    server.put("/v1/modules/clf/traffic", json={"1": 100}).raise_for_status()
    shutil.rmtree(models / "clf")
    look(server)
    assert answering(server) == 1
    server.put("/v1/modules/clf/traffic", json={"2": 100}).raise_for_status()
    look(server)
    assert ready_versions(server) == [2]


def test_a_reload_keeps_an_older_version_whose_file_has_gone_bad(server, models):
    write_version(models / "clf", 2)
    (models / "clf/1/model.onnx").write_bytes(b"not a model")
    server.post("/v2/repository/models/clf/load").raise_for_status()
    assert (answering(server), answering(server, "?version=1")) == (2, 1)


@pytest.fixture
def start(models, tmp_path):
    arguments = ["--model-repository", str(models), "--watch", "--state-dir", str(tmp_path / "state")]
    return lambda: TestClient(create_app(arguments), "http://127.0.0.1")


def test_a_version_with_traffic_outlasts_a_restart_whatever_the_policy(start, models):
    (models / "clf/config.pbtxt").write_text("version_policy { latest { num_versions: 1 } }")
    with start() as client:
        client.put("/v1/modules/clf/traffic", json={"1": 100}).raise_for_status()
        write_version(models / "clf", 2)
        look(client)
    with start() as client:
        assert answering(client) == 1
        client.put("/v1/modules/clf/traffic", json={"2": 100}).raise_for_status()
        assert (answering(client), ready_versions(client)) == (2, [2])


def test_a_rollback_by_policy_outlasts_a_restart(start, models):
    (models / "clf/config.pbtxt").write_text("version_policy { latest { num_versions: 1 } }")
    write_version(models / "clf", 2)
    with start() as client:
        config = '{"version_policy": {"specific": {"versions": [1]}}}'
        client.post("/v2/repository/models/clf/load", json={"parameters": {"config": config}}).raise_for_status()
    with start() as client:
        assert answering(client) == 1


@pytest.mark.parametrize("handle", ["clf", "new"])
def test_what_was_found_replaced_and_deleted_stays_deleted(start, models, tmp_path, handle):
    with start() as client:
        write_version(models / handle, 2)
        look(client)
        put_version(client, tmp_path, 2, handle).raise_for_status()
        client.delete("/v1/modules/clf/versions/2" if handle == "clf" else "/v1/modules/new").raise_for_status()
    with start() as client:
        assert 2 not in ready_versions(client, handle)
