"""`make test-image`: builds the image and runs it as an orchestrator would."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import closing, contextmanager

import httpx2
import pytest
from tritonclient.grpc import InferenceServerClient

from deploy.checks.engines import Buildah, Docker, output, succeeds
from tests.programs import program
from tests.service.process import assert_answers_as, free_port, upload

IMAGE, BAKED = "localhost/torchless-check", "localhost/torchless-check-baked"
PROVIDER = os.environ.get("PROVIDER", "cpu")
STATE, CACHE = "/var/lib/torchless", "/var/cache/torchless"


@pytest.fixture(scope="module")
def engine():
    with closing(Docker() if succeeds("docker", "info") else Buildah()) as engine:
        engine.build(IMAGE, f"--build-arg=PROVIDER={PROVIDER}", ".")
        yield engine


@pytest.fixture
def volumes(tmp_path):
    folders = {target: tmp_path / str(index) for index, target in enumerate(["/models", "/tmp", STATE, CACHE])}
    for folder in folders.values():
        folder.mkdir()
        folder.chmod(0o777)
    shutil.copyfile(program("mlp-pt2"), folders["/models"] / "mlp.pt2")
    return folders


@pytest.fixture
def environment():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return {"TORCHLESS_HOST": "127.0.0.1", "TORCHLESS_PORT": str(probe.getsockname()[1])}


def is_healthy(engine, image, environment):
    _, *check = engine.config(image)["Healthcheck"]["Test"]
    return succeeds(*engine.command(image, check, environment, {}))


@contextmanager
def serving(engine, image, environment, mounts):
    """Starts the image's own command, waits until its health check passes, and expects a clean exit on SIGTERM."""
    config = engine.config(image)
    command = engine.command(image, config["Entrypoint"] + config["Cmd"], environment, mounts)
    address, deadline = f"http://127.0.0.1:{environment['TORCHLESS_PORT']}", time.monotonic() + 300
    with subprocess.Popen(command) as process, httpx2.Client(base_url=address, timeout=300, trust_env=False) as client:
        try:
            while not is_healthy(engine, image, environment):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.5)
            yield client
        finally:
            if process.poll() is None:
                engine.terminate(process)
        assert process.wait(30) == 0


def test_it_has_no_torch_and_runs_as_a_user_who_owns_only_the_volumes(engine):
    code = f"""
import importlib.util, os
print(importlib.util.find_spec("torch"), [os.stat(path).st_uid for path in {[STATE, CACHE, "/opt/torchless"]}])
"""
    assert output(*engine.command(IMAGE, ["python3", "-c", code], {}, {})) == "None [10001, 10001, 0]"
    assert engine.config(IMAGE)["User"] == "10001:10001"


@pytest.mark.skipif(PROVIDER != "cpu", reason="the other builds of onnxruntime are larger")
def test_it_is_under_550_mb(engine):
    # Another user's folders, such as /root, cannot be read, and hold next to nothing.
    size = int(output(*engine.command(IMAGE, ["sh", "-c", "du -sx -B1 / 2>/dev/null | cut -f1"], {}, {})))
    print(f"{size / 1e6:.0f} MB unpacked")
    assert size < 550e6


def test_it_serves_its_models_and_is_healthy_only_meanwhile(engine, environment, volumes):
    with serving(engine, IMAGE, environment, volumes) as client:
        assert_answers_as(client, "/v1/modules/mlp", "mlp-pt2")
        providers = client.get("/v1/modules/mlp/methods/forward").json()["providers"]
        assert providers[0].lower() == f"{PROVIDER}executionprovider"
    assert not is_healthy(engine, IMAGE, environment)


def test_it_serves_grpc_and_can_trace(engine, environment, volumes):
    port = free_port()
    asked = {"TORCHLESS_GRPC_PORT": str(port)}
    with serving(engine, IMAGE, environment | asked, volumes), InferenceServerClient(f"127.0.0.1:{port}") as client:
        assert client.is_model_ready("mlp")
    code = "from torchless_service._host.traces import tracer_from_environment as tracer; print(bool(tracer()))"
    assert output(*engine.command(IMAGE, ["python3", "-c", code], {"OTEL_TRACES_EXPORTER": "otlp"}, {})) == "True"


def test_an_upload_outlives_the_container_in_the_state_volume(engine, environment, volumes):
    with serving(engine, IMAGE, environment, volumes) as client:
        answer = upload(client, "/v1/modules/cnn", "cnn-pte")
        assert answer.is_success, answer.text
    with serving(engine, IMAGE, environment, volumes) as client:
        assert_answers_as(client, "/v1/modules/cnn", "cnn-pte")


def test_a_baked_model_starts_without_compiling(engine, environment, volumes):
    engine.build(BAKED, f"--build-arg=IMAGE={IMAGE}", "--file=deploy/baked.Dockerfile", volumes["/models"])
    # With the cache and /tmp read-only, there is nowhere to compile to.
    with serving(engine, BAKED, environment, {STATE: volumes[STATE]}) as client:
        assert_answers_as(client, "/v1/modules/mlp", "mlp-pt2")
