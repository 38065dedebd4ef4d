"""Shortages that pass: of descriptors, and of room on the disks of the cache and of TMPDIR."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.programs import FIXTURES, program, tagged_calls
from tests.service.process import (
    assert_answers_as,
    begin,
    children,
    eventually,
    finish,
    metric,
    ready,
    records,
    upload,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses prlimit and mount namespaces")

CALL = {"inputs": tagged_calls("mlp-pt2")[0]["inputs"]}


class SmallDisk:
    """A tmpfs over `folder`, which only the server that `launcher` starts can see."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        script = 'mount -t tmpfs -o size=16m none "$0" && exec "$@"'
        self.launcher = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, folder]
        if subprocess.run([*self.launcher, "true"], capture_output=True).returncode:
            pytest.skip("this machine allows no mount namespace")

    def seen_by(self, process):
        return Path(f"/proc/{process.pid}/root{self.folder}")

    @contextmanager
    def full(self, process):
        filler = self.seen_by(process) / "filler"
        with suppress(OSError):
            filler.write_bytes(bytes(2**25))
        yield
        filler.unlink()

    @contextmanager
    def read_only(self, process):
        inside = ["nsenter", f"--target={process.pid}", "--user", "--mount", "--preserve-credentials"]
        subprocess.run([*inside, "mount", "-o", "remount,bind,ro", self.folder], check=True)
        yield
        subprocess.run([*inside, "mount", "-o", "remount,bind,rw", self.folder], check=True)


def test_upkeep_outlives_a_lack_of_descriptors(tmp_path):
    def logged(message):
        return {record["chore"] for record in records(process) if record["message"].startswith(message)}

    with ready(program("mlp-pt2"), "--idle-timeout=0.2", "--state-dir", tmp_path) as (process, client):
        server = psutil.Process(process.pid)
        run = client.post("/v1/modules/model/methods/forward/runs", json=CALL)
        limits = server.rlimit(psutil.RLIMIT_NOFILE)
        server.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        answers = [client.get("/metrics"), client.get("/v1/modules"), upload(client, "/v1/modules/new", "mlp-pt2")]
        assert (run.status_code, [answer.status_code for answer in answers]) == (201, [503] * 3)
        assert_answers_as(client, "/v1/modules/model", "mlp-pt2")
        eventually(lambda: logged("Upkeep failed") == {"sweep", "refresh"})
        server.rlimit(psutil.RLIMIT_NOFILE, limits)
        eventually(lambda: logged("Upkeep works again") == {"sweep", "refresh"})
        assert client.post("/v1/modules/model/clone").status_code == 201
        eventually(lambda: len(client.get("/v1/modules").json()["modules"]) == 1)


def test_a_full_tmpdir_kills_no_worker_and_no_replacement(tmp_path, monkeypatch):
    def call_everywhere():
        connections = [begin(client, "/v1/modules/model/forward", json.dumps(CALL)) for _ in range(10)]
        assert [finish(connection)[0] for connection in connections] == [200] * 10

    disk = SmallDisk(tmp_path / "tmp")
    monkeypatch.setenv("TMPDIR", str(disk.folder))
    with ready(program("mlp-pt2"), "--workers=2", launcher=disk.launcher) as (process, client):
        client.headers["Connection"] = "close"
        eventually(lambda: process.log().count("startup complete") == 2)
        with disk.full(process):
            survivor, victim = children(process, "spawn_main")
            call_everywhere()
            assert upload(client, "/v1/modules/new", "mlp-pt2").status_code == 503
            assert metric(client, "torchless_calls_total") == 10
            victim.kill()
            eventually(lambda: process.log().count("startup complete") == 3)
            workers = set(children(process, "spawn_main"))
            survivor.suspend()  # so that the replacement must answer
            try:
                call_everywhere()
            finally:
                survivor.resume()
        survivor.suspend()
        try:
            call_everywhere()
        finally:
            survivor.resume()
        assert metric(client, "torchless_calls_total") == 30
        assert set(children(process, "spawn_main")) == workers


def test_a_cache_that_cannot_be_written_is_a_503_until_it_can(tmp_path, monkeypatch):
    def attempts():
        return [
            upload(client, "/v1/modules/new", "logarithm-pt2"),
            client.post(f"/v1/modules/model/runs/{run}/step"),
            new_shape(),
        ]

    def new_shape():
        return client.post("/v1/modules/methods/forward", json={"inputs": [[1.0, 2.0, 3.0]]})

    disk = SmallDisk(tmp_path / "cache")
    monkeypatch.setenv("TORCHLESS_CACHE_DIR", str(disk.folder))
    with ready(program("mlp-pt2"), FIXTURES / "mobile/methods.ptl", launcher=disk.launcher) as (process, client):
        run = client.post("/v1/modules/model/methods/forward/runs", json=CALL).json()["run"]
        with disk.full(process):
            for answer in attempts():
                assert (answer.status_code, answer.json()["code"]) == (503, "OutOfResources"), answer.text
                assert "No space left" in answer.json()["error"]
            assert_answers_as(client, "/v1/modules/model", "mlp-pt2")
            assert not [*disk.seen_by(process).glob("*draft-*"), *disk.seen_by(process).glob("*/steps-*")]
        with disk.read_only(process):  # TMPDIR takes what it can
            assert [answer.status_code for answer in attempts()] == [201, 200, 503]
        assert [answer.status_code for answer in attempts()] == [200] * 3
        assert new_shape().json()["outputs"][0]["data"] == [2, 4, 6]
