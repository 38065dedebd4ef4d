"""Builds the image, starts it through its entry point, and checks an answer against PyTorch's. `make test-image`.

It uses Docker if an engine is running. Otherwise, as root on Debian, it uses buildah and a base image made with
debootstrap, which needs no image registry.
"""

import json
import math
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[1]
FIXTURE = ROOT / "tests/fixtures/mlp-pt2"
IMAGE, BASE = "localhost/torchless-check", "localhost/torchless-check-base"
BUILDAH = ["buildah", "--storage-driver", "vfs"]
IS_CLEAN = "import importlib.util, os; assert os.getuid() != 0 and not importlib.util.find_spec('torch')"


def run(*command: str) -> None:
    subprocess.run(command, check=True, cwd=ROOT)


def output(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def succeeds(*command: str) -> bool:
    return shutil.which(command[0]) is not None and subprocess.run(command, capture_output=True).returncode == 0


def with_docker(port: int, models: str) -> None:
    run("docker", "build", "--tag", IMAGE, ".")
    run("docker", "run", "--rm", "--entrypoint", "python3", IMAGE, "-c", IS_CLEAN)
    check(
        ["docker", "run", "--rm", "--publish", f"127.0.0.1:{port}:8000", "--volume", f"{models}:/models:ro", IMAGE],
        port,
    )


def with_buildah(port: int, models: str) -> None:
    if not (shutil.which("buildah") and shutil.which("debootstrap")):
        run("apt-get", "update", "--quiet")
        run("apt-get", "install", "--quiet", "--yes", "buildah", "debootstrap")
    if not succeeds(*BUILDAH, "inspect", "--type", "image", BASE):
        make_base()
    # The build reaches packages the way this machine does.
    settings = [path for path in ("/etc/ssl/certs/ca-certificates.crt", "/etc/pip.conf") if Path(path).exists()]
    options = ["--isolation=chroot", "--format=docker", "--pull-never", *(f"--volume={p}:{p}:ro" for p in settings)]
    run(*BUILDAH, "bud", *options, f"--build-arg=BASE={BASE}", f"--tag={IMAGE}", ".")
    config = json.loads(output(*BUILDAH, "inspect", "--type", "image", IMAGE))["Docker"]["config"]
    container = output(*BUILDAH, "from", "--pull-never", IMAGE)
    try:
        # A chroot shares this machine's network, so the server is kept to loopback.
        address = ["--env=TORCHLESS_HOST=127.0.0.1", f"--env=TORCHLESS_PORT={port}"]
        inside = [*BUILDAH, "run", "--isolation=chroot", *address, f"--volume={models}:/models:ro", container, "--"]
        run(*inside, "python3", "-c", IS_CLEAN)
        check([*inside, *config["Entrypoint"], *config["Cmd"]], port)
    finally:
        run(*BUILDAH, "rm", container)
        run(*BUILDAH, "rmi", IMAGE)


def make_base() -> None:
    run("apt-get", "update", "--quiet")
    mirrors = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    with tempfile.TemporaryDirectory() as parent:
        root = f"{parent}/root"
        run(
            "debootstrap",
            "--variant=minbase",
            "--include=python3,python3-venv,ca-certificates",
            "trixie",
            root,
            mirrors[0],
        )
        container = output(*BUILDAH, "from", "scratch")
        run(*BUILDAH, "add", container, root, "/")
        run(*BUILDAH, "commit", "--rm", container, BASE)


def check(command: list[str], port: int) -> None:
    call = json.loads((FIXTURE / "calls.json").read_text())[0]
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    try:
        wait_until_ready(f"http://127.0.0.1:{port}/v2/health/ready", server)
        body = json.dumps({"inputs": call["inputs"]}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/modules/model/forward", body, timeout=60) as answer:
            (got,), (want,) = json.load(answer)["outputs"], call["outputs"]
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait(60)
    pairs = zip(got["data"], want["data"], strict=True)
    if got["shape"] != want["shape"] or not all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-5) for a, b in pairs):
        raise SystemExit(f"the image answered {got}, and PyTorch {want}")
    print("The image runs without root and without torch, and gives PyTorch's answer.")


def wait_until_ready(url: str, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(url, timeout=5).close()
            return
        except OSError:
            time.sleep(0.2)
    raise SystemExit("the container did not become ready")


def main() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as models:
        Path(models).chmod(0o755)
        Path(shutil.copy(FIXTURE / "model.pt2", models)).chmod(0o644)
        (with_docker if succeeds("docker", "info") else with_buildah)(port, models)


if __name__ == "__main__":
    main()
