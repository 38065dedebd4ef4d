"""The state directory, and the processes that share one."""

import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import httpx2
import pytest

from tests.programs import FIXTURES, ROOT, counting_program, program, tagged_calls
from tests.service.process import (
    BIN,
    assert_answers_as,
    begin,
    children,
    eventually,
    finish,
    metric,
    ready,
    serving,
    suspended_compiler,
    upload,
)

SAMPLE = ROOT / "tests/state-v1"


def handles(client):
    return {module["handle"] for module in client.get("/v1/modules").json()["modules"]}


def test_what_was_acknowledged_survives_sigkill_at_any_moment(tmp_path):
    names, random = ["mlp-pt2", "mlp-ptd", "mlp-onnx", "cnn-pte"], Random(0)
    acknowledged, in_flight = {}, {}

    def change(client, handle, progress):
        own = Random(random.random())
        with suppress(httpx2.TransportError):
            while True:
                name = in_flight[handle] = own.choice([*names, None] if acknowledged.get(handle) else names)
                url = f"/v1/modules/{handle}"
                assert (upload(client, url, name) if name else client.delete(url)).is_success
                acknowledged[handle] = name
                progress.release()

    for round_ in range(5):
        with ready("--state-dir", tmp_path) as (process, client), ThreadPoolExecutor() as pool:
            stored = {
                json.loads(record.read_text())["handle"]: record for record in tmp_path.glob("modules/*/record.json")
            }
            assert handles(client) == stored.keys()
            for handle in in_flight:
                held = None
                if handle in stored:
                    content = next(stored[handle].parent.glob("*/0/model.*")).read_bytes()
                    held = next(name for name in names if program(name).read_bytes() == content)
                    assert_answers_as(client, f"/v1/modules/{handle}", held)
                assert held in (acknowledged.get(handle), in_flight[handle])
                acknowledged[handle] = held
            assert not list(tmp_path.glob("loading/*"))
            assert [len(list(folder.iterdir())) for folder in tmp_path.glob("modules/*")] == [2] * len(stored)
            if round_ < 4:
                progress = threading.Semaphore(0)
                changers = [pool.submit(change, client, f"m{index}", progress) for index in range(4)]
                for _ in range(random.randrange(8, 24)):
                    assert progress.acquire(timeout=60)
                process.kill()
                for changer in changers:
                    changer.result()


def test_a_stored_module_needs_neither_its_files_nor_the_cache_and_starts_with_fresh_state(tmp_path, empty_cache):
    models = shutil.copytree(FIXTURES / "mlp-onnx", tmp_path / "models")
    with ready("--state-dir", tmp_path / "state", "--model-root", models) as (process, client):
        made = client.post("/v1/modules", json={"path": "model.onnx", "max_batch": 4}).json()
        upload(client, "/v1/modules/counter", "counter-pte")
        assert_answers_as(client, "/v1/modules/counter", "counter-pte")
        client.post("/v1/modules/counter/clone")
        process.kill()
    shutil.rmtree(models)
    shutil.rmtree(empty_cache)
    with ready("--state-dir", tmp_path / "state") as (_, client):
        assert client.get(f"/v1/modules/{made['handle']}").json() == made
        assert_answers_as(client, f"/v1/modules/{made['handle']}", "mlp-onnx")
        assert_answers_as(client, "/v1/modules/counter", "counter-pte")
        assert metric(client, "torchless_modules") == 2


def test_the_sample_of_the_first_format_opens_whole(tmp_path):
    state = shutil.copytree(SAMPLE, tmp_path / "state")
    named = [shutil.copy(program("mlp-pt2"), tmp_path / f"{stem}.pt2") for stem in ("gone", "back")]
    with ready(*named, "--state-dir", state) as (_, client):
        modules = {module["handle"]: module for module in client.get("/v1/modules").json()["modules"]}
        [generated] = modules.keys() - {"back", "with data", "flip"}
        for handle, name in [("back", "mlp-pt2"), ("with data", "mlp-ptd"), (generated, "mlp-onnx")]:
            assert_answers_as(client, f"/v1/modules/{handle}", name)
        assert (modules["flip"]["methods"], modules["with data"]["max_batch"]) == (["flip"], 8)


def test_a_damaged_entry_stops_no_other_and_loses_nothing(tmp_path):
    with ready("--state-dir", tmp_path) as (_, client):
        for handle in ("sound", "record", "weights", "missing"):
            upload(client, f"/v1/modules/{handle}", "mlp-ptd")
    folders = {json.loads(path.read_text())["handle"]: path.parent for path in tmp_path.glob("modules/*/record.json")}
    (folders["record"] / "record.json").write_text('{"handle": "rec')
    weights = next(folders["weights"].glob("*/1/model.ptd"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    next(folders["missing"].glob("*/0/model.pte")).unlink()
    (tmp_path / "modules/stray").write_text("")
    with ready("--state-dir", tmp_path) as (process, client):
        assert handles(client) == {"sound"}
        assert_answers_as(client, "/v1/modules/sound", "mlp-ptd")
        for handle in ("record", "weights"):
            answer = client.get(f"/v1/modules/{handle}")
            assert (answer.status_code, "damaged" in answer.json()["error"]) == (404, True)
        assert folders["record"].name in process.log()
        assert list(folders["record"].glob("*/0/model.pte"))
        assert upload(client, "/v1/modules/record", "cnn-pte").status_code == 201
        assert_answers_as(client, "/v1/modules/record", "cnn-pte")
        assert client.delete("/v1/modules/missing").status_code == 204
        assert not folders["missing"].exists()


@pytest.mark.parametrize(("name", "words"), [("format", "'torchless state 2'"), ("modules/mine", "other contents")])
def test_a_directory_that_is_not_of_this_format_is_left_alone(tmp_path, name, words):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("torchless state 2\n")
    ended = subprocess.run([BIN / "torchless", "serve", "--state-dir", tmp_path], capture_output=True, text=True)
    assert (ended.returncode, words in ended.stderr, "Traceback" in ended.stderr) == (1, True, False)
    assert (tmp_path / name).read_text() == "torchless state 2\n"


def test_replicas_see_the_same_handles_and_never_split_state(tmp_path):
    url = "/v1/modules/shared"
    with ready("--state-dir", tmp_path) as (process, first), ready("--state-dir", tmp_path) as (_, second):
        for writer, reader, name in [(first, second, "mlp-pt2"), (second, first, "counter-pte")]:
            upload(writer, url, name)
            assert_answers_as(reader, url, name)
        refused = second.post(f"{url}/forward", json={"inputs": tagged_calls("counter-pte")[1]["inputs"]})
        assert (refused.status_code, "another replica" in refused.json()["error"]) == (409, True)
        assert_answers_as(first, url, "counter-pte", call=1)
        clone = f"/v1/modules/{second.post(f'{url}/clone').json()['handle']}"
        assert_answers_as(second, clone, "counter-pte")
        assert first.get(clone).status_code == 404
        upload(first, "/v1/modules/other", "mlp-pt2")
        assert handles(second) == {"shared", "other", clone.rpartition("/")[2]}
        assert first.delete("/v1/modules/other").status_code == 204
        assert second.get("/v1/modules/other").status_code == 404
        process.kill()
        process.wait()
        assert_answers_as(second, url, "counter-pte")


def test_workers_see_the_same_handles_count_together_and_refuse_state():
    def everywhere(path, body=b"", method="GET"):
        """Connections that are open together are spread over the workers."""
        return [finish(each) for each in [begin(client, path, body, method) for _ in range(20)]]

    with ready(program("mlp-pt2"), "--workers=2") as (process, client):
        call = json.dumps({"inputs": tagged_calls("cnn-pte")[0]["inputs"]})
        assert upload(client, "/v1/modules/cnn", "cnn-pte").status_code == 201
        assert {status for status, _ in everywhere("/v1/modules/cnn/forward", call, "POST")} == {200}
        assert client.delete("/v1/modules/model").status_code == 204
        assert {status for status, _ in everywhere("/v1/modules/model")} == {404}
        refusals = [
            upload(client, "/v1/modules/counter", "counter-pte"),
            client.post("/v1/modules/cnn/clone"),
            client.post("/v1/modules/cnn/methods/forward/runs", content=call),
        ]
        assert [(a.status_code, "--workers 1" in a.json()["error"]) for a in refusals] == [(422, 1), (409, 1), (409, 1)]

        client.headers["Connection"] = "close"
        client.get("/v2")
        for worker in (workers := children(process, "spawn_main")):
            worker.kill()
        eventually(lambda: len({*children(process, "spawn_main")} - {*workers}) == 2)
        assert {status for status, _ in everywhere("/v1/modules/cnn/forward", call, "POST")} == {200}
        assert metric(client, "torchless_calls_total", module="cnn") == 40
        assert metric(client, "torchless_errors_total", code="NotFound") == 20
        assert handles(client) == {"cnn"}

        workers = children(process, "spawn_main")
        process.kill()
        eventually(lambda: all(not each.is_running() or each.status() == "zombie" for each in workers))


def test_a_worker_that_is_replaced_serves_the_same_program_whatever_became_of_its_file(tmp_path):
    def totals_after_replacing_a_worker():
        (workers := children(process, "spawn_main"))[0].kill()
        eventually(lambda: {*children(process, "spawn_main")} - {*workers})
        workers[1].suspend()  # so that the new one must answer
        totals = [finish(begin(client, "/v1/modules/count/forward", '{"inputs": [3, 0.0]}'))[1]]
        workers[1].resume()
        totals += [finish(begin(client, "/v1/modules/count/forward", '{"inputs": [3, 0.0]}'))[1] for _ in range(8)]
        return {answer["outputs"][0]["data"][0] for answer in totals}

    path = counting_program(tmp_path / "count.onnx", 1)
    with ready(path, "--workers=2") as (process, client):
        client.headers["Connection"] = "close"
        counting_program(path, 2)
        assert totals_after_replacing_a_worker() == {3}
        eventually(lambda: client.get("/v2"))
        assert client.post("/v2/repository/models/count/load").status_code == 200
        path.unlink()
        assert totals_after_replacing_a_worker() == {6}


def test_a_replica_waits_only_so_long_for_a_load_and_tries_it_again_if_it_was_killed(tmp_path, monkeypatch):
    url = "/v1/modules/shared"
    with ready("--state-dir", tmp_path / "state") as (_, first):
        monkeypatch.setenv("TORCHLESS_CACHE_DIR", str(tmp_path / "own-cache"))
        with ready("--state-dir", tmp_path / "state", "--call-timeout=1") as (process, second):
            compiler = suspended_compiler(process, second)
            upload(first, url, "mlp-pt2")
            assert (second.get(url).status_code, handles(second)) == (503, set())
            eventually(lambda: list(tmp_path.glob("own-cache/*draft-*")))
            compiler.kill()
            eventually(lambda: "could not be loaded" in process.log())
            assert eventually(lambda: {second.get(url).status_code} - {503}) == {200}
            assert_answers_as(second, url, "mlp-pt2")


def test_a_named_program_that_was_reloaded_must_still_load_at_the_next_start(tmp_path):
    path, state = shutil.copy(program("mlp-pt2"), tmp_path), f"--state-dir={tmp_path / 'state'}"
    with ready(path, state) as (_, client):
        assert client.post("/v2/repository/models/model/load").status_code == 200
    (tmp_path / "model.pt2").write_bytes(b"half a file")
    with serving(path, state) as (process, _):
        assert process.wait(60) == 1
