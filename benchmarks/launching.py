"""Starts torchless or a peer on loopback, serving one model as `model` on one onnxruntime thread."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks import BUILD, PRODUCT, traffic

HOST, MAX_BATCH = "127.0.0.1", 32
PEERS = Path(__file__).with_name("peers")


@dataclass(frozen=True)
class Setup:
    model: Path
    """The folder with `model.pt2`, `model.onnx` and `answers.npz`."""
    batched: bool
    port: int
    scratch: Path
    grpc_port: int | None = None


def torchless(setup: Setup) -> list[object]:
    batching = [f"--max-batch={MAX_BATCH}"] if setup.batched else []
    flags = [f"--host={HOST}", f"--port={setup.port}", "--threads=1", *batching]
    if setup.grpc_port:
        flags.append(f"--grpc-port={setup.grpc_port}")
    return [PRODUCT / "torchless", "serve", setup.model / "model.pt2", *flags]


def floor(setup: Setup) -> list[object]:
    return [PRODUCT / "python", PEERS / "floor.py", HOST, setup.port]


def triton(setup: Setup) -> list[object]:
    """The server binary inside PyTriton's wheel. It has the Python backend, and none for ONNX."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    packages = environment("triton", "nvidia-pytriton==0.7.0") / f"lib/python{python}/site-packages"
    home = packages / "pytriton/tritonserver"
    backend = shutil.copytree(home / "backends/python", setup.scratch / "backends/python")
    shutil.copy(home / f"python_backend_stubs/{python}/triton_python_backend_stub", backend)
    (model := setup.scratch / "models/model/1").mkdir(parents=True)
    shutil.copy(PEERS / "triton_model.py", model / "model.py")
    answers = np.load(setup.model / "answers.npz")
    config = ['backend: "python"', "max_batch_size: 32", "instance_group { kind: KIND_CPU }"]
    for role in ("input", "output"):
        config.append(f'{role} {{ name: "{role}" data_type: TYPE_FP32 dims: {list(answers[f"{role}s"].shape[1:])} }}')
    (model.parent / "config.pbtxt").write_text("\n".join(config + ["dynamic_batching {}"] * setup.batched))
    libraries = f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}"
    grpc = [f"--grpc-address={HOST}", f"--grpc-port={setup.grpc_port}"] if setup.grpc_port else ["--allow-grpc=false"]
    return [
        *("env", f"PYTHONHOME={sys.base_prefix}", f"PACKAGES={packages}", f"LD_LIBRARY_PATH={libraries}"),
        *(home / "bin/tritonserver", "--model-repository=models", f"--backend-directory={backend.parent}"),
        *(f"--http-address={HOST}", f"--http-port={setup.port}", *grpc, "--allow-metrics=false"),
    ]


def mlserver(setup: Setup) -> list[object]:
    ports = {"host": HOST, "http_port": setup.port, "grpc_port": free_port(), "metrics_endpoint": None}
    batching = {"max_batch_size": MAX_BATCH, "max_batch_time": 0.002} if setup.batched else {}
    model = {"name": "model", "implementation": "mlserver_model.Model", **batching}
    (setup.scratch / "settings.json").write_text(json.dumps(ports | {"parallel_workers": 0, "debug": False}))
    (setup.scratch / "model-settings.json").write_text(json.dumps(model))
    shutil.copy(PEERS / "mlserver_model.py", setup.scratch)
    tracing = [f"opentelemetry-instrumentation-{name}==0.58b0" for name in ("fastapi", "grpc")]  # or pip finds none
    return [environment("mlserver", "mlserver==1.7.1", "httptools", *tracing) / "bin/mlserver", "start", "."]


def environment(name: str, *packages: str) -> Path:
    """A peer's own virtual environment, with the onnxruntime that torchless has."""
    folder, requirements = BUILD / "peers" / name, [*packages, f"onnxruntime=={version('onnxruntime')}"]
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text().split() != requirements:
        print(f"Installing {name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text(" ".join(requirements))
    return folder


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(
    server: Callable[[Setup], list[object]],
    model: Path,
    batched: bool = False,
    arguments: Sequence[object] = (),
    probe: str = "/v2/health/ready",
    grpc_port: int | None = None,
) -> Iterator[tuple[str, int]]:
    """Gives the server's address and process id once it is ready."""
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as output:
        setup = Setup(model, batched, free_port(), Path(scratch), grpc_port)
        variables = os.environ | {"ONNX_MODEL": str(model / "model.onnx")}
        command, address = [*map(str, [*server(setup), *arguments])], f"http://{HOST}:{setup.port}"
        # MLServer says that it is ready before it has looked at its models.
        ready = address + ("/v2/models/model/ready" if server is mlserver else probe)
        with subprocess.Popen(command, cwd=scratch, env=variables, stdout=output, stderr=output) as process:
            try:
                deadline = time.monotonic() + 180
                while not traffic.answers(ready):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise traffic.ServerError(f"the server did not start:\n{log.read_text()[-2000:]}")
                    time.sleep(0.02)
                yield address, process.pid
            finally:
                process.terminate()
