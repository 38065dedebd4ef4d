"""What is done to the server while its tenants call. Each fault is a generator of the statuses that it was answered."""

import itertools
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import numpy as np
import psutil

from scripts.soak.traffic import WRONG
from tests.programs import FIXTURES, tagged_calls
from tests.service.process import begin, children, upload

Statuses = Iterator[int | str]

_ANSWERS = json.loads((FIXTURES / "memory/answers.json").read_text())
_RANGE = "/v1/modules/range/forward"


class Disk:
    """A tmpfs for the server's cache and TMPDIR, in a mount namespace of its own."""

    def __init__(self, folder: Path, megabytes: int) -> None:
        self.folder = folder
        folder.mkdir()
        script = f'mount -t tmpfs -o size={megabytes}m none "$0" && exec "$@"'
        variables = [f"TMPDIR={folder}", f"TORCHLESS_CACHE_DIR={folder}/cache"]
        self.launcher = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, folder]
        self.launcher += ["env", *variables]
        self.is_allowed = not subprocess.run([*self.launcher, "true"], capture_output=True).returncode

    @contextmanager
    def full(self, pid: int) -> Iterator[None]:
        filler = Path(f"/proc/{pid}/root{self.folder}/filler")
        with filler.open("wb") as file:
            usage = os.statvfs(filler)
            os.posix_fallocate(file.fileno(), 0, usage.f_bavail * usage.f_frsize)
        yield
        filler.unlink()

    @contextmanager
    def cache_read_only(self, pid: int) -> Iterator[None]:
        inside = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]
        cache = self.folder / "cache"
        subprocess.run([*inside, "mount", "--bind", "-o", "ro", cache, cache], check=True)
        yield
        subprocess.run([*inside, "umount", "--lazy", cache], check=True)


@dataclass
class Faults:
    process: subprocess.Popen[bytes]
    client: httpx2.Client
    disk: Disk
    budget_mb: int
    seconds: float

    def nothing(self) -> Statuses:
        time.sleep(self.seconds)
        yield from ()

    def huge_calls(self) -> Statuses:
        """Tensors and answers from a fraction of the budget up to far past it."""
        shares = itertools.cycle([("range", 100), ("range", 0.08), ("swelling", 0.3), ("swelling", 0.05)])
        for _, (handle, share) in zip(self._turns(), shares, strict=False):
            count = int(share * self.budget_mb * 1e6 / 8)
            answer = self.client.post(f"/v1/modules/{handle}/forward", json={"inputs": [count]})
            last = count - 1 if handle == "range" else count + 1
            yield _judged(answer, answer.content.endswith(b"%d]}]}" % last))

    def unread_answers(self) -> Statuses:
        with ExitStack() as connections:
            for _ in self._turns(pause_s=0.1):
                body = json.dumps({"inputs": [self.budget_mb * 5000]})
                connections.enter_context(closing(begin(self.client, _RANGE, body, Accept="application/x-npy")))
        yield from ()

    def endless_headers(self) -> Statuses:
        with ExitStack() as connections:
            for _ in self._turns(pause_s=0.1):
                for header in (b"X: slow", b"X: " + b"x" * 2**22):
                    connection = socket.create_connection(("127.0.0.1", self.client.base_url.port), timeout=5)
                    with suppress(OSError):
                        connections.enter_context(connection).sendall(b"GET /v2/health/live HTTP/1.1\r\n" + header)
        yield from ()

    def clones_without_end(self) -> Statuses:
        """Each clone that was made must still have its state when the budget is full."""
        yield self.client.put("/v1/modules/tally", json={"path": str(FIXTURES / "memory/tally.pte")}).status_code
        calls = {"tally": 0}
        for _ in self._turns(pause_s=0.05):
            answer = self.client.post("/v1/modules/tally/clone")
            yield answer.status_code
            if answer.is_success:
                calls[answer.json()["handle"]] = 0
            handle = min(calls, key=calls.__getitem__)
            answer = self.client.post(f"/v1/modules/{handle}/forward", json={"inputs": [[1.0]]})
            calls[handle] += answer.is_success
            yield _judged(answer, answer.content.endswith(b"%.1f]}]}" % calls[handle]))
        for handle in calls:
            yield self.client.delete(f"/v1/modules/{handle}").status_code

    def new_shapes(self) -> Statuses:
        for _, (height, expected) in zip(self._turns(), itertools.cycle(_ANSWERS["wide"].items()), strict=False):
            yield self._call_wide(int(height), expected)

    def killed_compilers(self) -> Statuses:
        for compiler in children(self.process, "_compiler.worker"):
            compiler.kill()
        time.sleep(0.5)
        yield from self._writes("cnn-pt2")

    def no_descriptors(self) -> Statuses:
        server = psutil.Process(self.process.pid)
        limits = server.rlimit(psutil.RLIMIT_NOFILE)
        server.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        for _ in self._turns(pause_s=0.5):
            yield self.client.get("/metrics").status_code
        server.rlimit(psutil.RLIMIT_NOFILE, limits)

    def full_disk(self) -> Statuses:
        with self.disk.full(self.process.pid):
            yield from self._writes("logarithm-pt2")

    def read_only_cache(self) -> Statuses:
        with self.disk.cache_read_only(self.process.pid):
            yield from self._writes("pair-pt2")

    def _writes(self, fixture: str) -> Statuses:
        """A load, a first step and a new shape, each of which adds to the cache."""
        height, expected = [*_ANSWERS["wide"].items()][-1]
        for _ in self._turns(pause_s=0.5):
            yield upload(self.client, "/v1/modules/uploaded", fixture).status_code
            yield self._call_wide(int(height), expected)
            inputs = tagged_calls("mlp-pt2")[0]["inputs"]
            run = self.client.post("/v1/modules/tiny/methods/forward/runs", json={"inputs": inputs}).json()["run"]
            yield self.client.post(f"/v1/modules/tiny/runs/{run}/step").status_code
            self.client.delete(f"/v1/modules/tiny/runs/{run}")

    def _call_wide(self, height: int, expected: list[float]) -> int | str:
        image = np.arange(height * 256, dtype=np.float32).reshape(1, 1, height, 256) / 2**14
        answer = self.client.post("/v1/modules/wide/forward", json={"inputs": [image.tolist()]})
        return _judged(answer, answer.is_success and np.allclose(answer.json()["outputs"][0]["data"], expected))

    def _turns(self, pause_s: float = 0) -> Iterator[None]:
        end = time.monotonic() + self.seconds
        while time.monotonic() < end:
            yield
            time.sleep(pause_s)


def _judged(answer: httpx2.Response, is_right: bool) -> int | str:
    return WRONG if answer.is_success and not is_right else answer.status_code
