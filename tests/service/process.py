"""A real `torchless serve` for a test."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.programs import assert_same, calls, plain, program, tagged_calls

BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(*arguments, launcher=(), **client_options):
    """Gives the process, whose `log()` is what it has printed, and a client. It does not wait for the server."""
    port = free_port()
    command = [*launcher, BIN / "torchless", "serve", *map(str, arguments)]
    url = f"{'https' if 'verify' in client_options else 'http'}://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=os.environ | {"TORCHLESS_PORT": str(port)}, stderr=log) as process,
        httpx2.Client(base_url=url, timeout=120, trust_env=False, **client_options) as client,
    ):
        process.log = Path(log.name).read_text
        try:
            yield process, client
        finally:
            client.close()
            process.terminate()


@contextmanager
def ready(*arguments, **client_options):
    with serving(*arguments, **client_options) as (process, client):
        wait_for(client, process, "ready")
        yield process, client


def wait_for(client, process, probe):
    while process.poll() is None:
        with suppress(httpx2.TransportError):
            if client.get(f"/v2/health/{probe}").status_code == 200:
                return
        time.sleep(0.02)
    pytest.fail(process.log())


def eventually(condition):
    """Its first true value. The limit only turns a hang into a failure."""
    limit = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < limit
        time.sleep(0.01)
    return value


def records(process):
    return [json.loads(line) for line in process.log().splitlines() if line.endswith("}")]


def children(process, word):
    """The server's descendants whose command has that word in it."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * (word in " ".join(child.cmdline()))
    return found


def suspended_compiler(process, client):
    """A load starts it, so the cache must be empty."""
    upload(client, "/v1/modules/first", "logarithm-pt2").raise_for_status()
    client.delete("/v1/modules/first").raise_for_status()
    [compiler] = children(process, "_compiler.worker")
    compiler.suspend()
    return compiler


def metric(client, name, **labels):
    """The sum of the samples with that name and those labels."""
    samples = [s for family in text_string_to_metric_families(client.get("/metrics").text) for s in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def assert_answers_as(client, url, name, call=0):
    answer = client.post(f"{url}/forward", json={"inputs": tagged_calls(name)[call]["inputs"]})
    assert answer.status_code == 200, answer.text
    assert_same(plain(answer.json()["outputs"]), calls(name)[call][2])


def upload(client, url, name, **fields):
    """PUTs a fixture with its data."""
    data = [path for path in program(name).parent.iterdir() if path.suffix in (".ptd", ".data")]
    files = [("program", program(name)), *(("data", path) for path in data)]
    return client.put(url, files=[(part, (path.name, path.read_bytes())) for part, path in files], data=fields)


def begin(client, path, body=b"", method="POST", **headers):
    """Sends a request on a connection of its own, and leaves the answer to be read."""
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request(method, path, body, {key.replace("_", "-"): value for key, value in headers.items()})
    return connection


def finish(connection):
    with closing(connection):
        answer = connection.getresponse()
        return answer.status, json.loads(answer.read() or "null")
