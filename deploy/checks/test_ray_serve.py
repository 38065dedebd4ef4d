"""`make test-ray`: two real Ray Serve replicas on one state directory, started from `deploy/ray_serve.yaml`."""

import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import psutil
import pytest

from tests.programs import ROOT, calls
from tests.service.process import BIN, assert_answers_as, upload

ADMIN_KEY = "for-this-test"
pytestmark = pytest.mark.filterwarnings("ignore")  # Ray has many


@pytest.fixture(scope="module")
def serve_run():
    """The process of `serve run`, on a cluster that is this process's own."""
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"], "run `make test-ray`"
    # pytest's own folder has too long a path for Ray's sockets.
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        # Without this file Ray asks the clouds' metadata services where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        for name, value in {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, makes the node's address 127.0.0.1
            "RAY_worker_niceness": "0",  # on a busy machine, workers at the default fail their first health check
            "TORCHLESS_STATE_DIR": f"{home}/state",
            "TORCHLESS_CACHE_DIR": f"{home}/cache",
            "TORCHLESS_ADMIN_KEY": ADMIN_KEY,
        }.items():
            patch.setenv(name, value)
        import ray  # it reads the variables as it is imported

        cluster = stack.enter_context(ray.init("local", num_cpus=2, include_dashboard=False))
        command = [BIN / "serve", "run", "--address", cluster.address_info["gcs_address"], "deploy/ray_serve.yaml"]
        process = stack.enter_context(subprocess.Popen(command, cwd=ROOT))
        yield process
        process.send_signal(signal.SIGINT)


@pytest.fixture
def both_replicas(serve_run):
    """Finds a client for each replica, by the fact that a clone lives on only one."""

    def connect(session):
        headers = {"X-Session-Id": session, "Authorization": f"Bearer {ADMIN_KEY}"}
        client = httpx2.Client(base_url="http://127.0.0.1:8000", headers=headers, timeout=300, trust_env=False)
        return stack.enter_context(client)

    def find():
        deadline = time.monotonic() + 600
        while serve_run.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError, httpx2.HTTPStatusError):
                clone = first.post("/v1/modules/digits/clone").raise_for_status().json()["handle"]
                elsewhere = [other for other in others if other.get(f"/v1/modules/{clone}").status_code == 404]
                if first.delete(f"/v1/modules/{clone}").is_success and elsewhere:
                    return first, elsewhere[0]
            time.sleep(1)
        pytest.fail("two replicas did not start")

    with ExitStack() as stack:
        first, *others = (connect(str(session)) for session in range(16))
        yield find


def test_unloading_needs_the_admin_key(both_replicas):
    client, _ = both_replicas()
    del client.headers["Authorization"]
    assert client.delete("/v1/modules/digits").status_code == 401


def test_each_conversation_keeps_its_own_state(both_replicas):
    clients = both_replicas()
    upload(clients[0], "/v1/modules/counter", "counter-pt2").raise_for_status()
    clones = [client.post("/v1/modules/counter/clone").json()["handle"] for client in clients]
    for call in range(len(calls("counter-pt2"))):
        for client, clone in zip(clients, clones, strict=True):
            assert_answers_as(client, f"/v1/modules/{clone}", "counter-pt2", call)


def test_a_load_through_one_replica_is_served_by_both_and_outlives_either(both_replicas):
    clients = both_replicas()
    upload(clients[0], "/v1/modules/cnn", "cnn-pte").raise_for_status()
    for client in clients:
        assert_answers_as(client, "/v1/modules/cnn", "cnn-pte")

    victim, _ = (
        child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::ServeRepl")
    )
    victim.kill()
    psutil.wait_procs([victim], timeout=10)
    for client in clients * 10:
        assert_answers_as(client, "/v1/modules/cnn", "cnn-pte")

    for client in both_replicas():  # one of them is new
        assert_answers_as(client, "/v1/modules/cnn", "cnn-pte")
