"""One request, checked against PyTorch's answer and then repeated by wrk."""

import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2 as httpx
import numpy as np
import orjson

CLIENT = httpx.Client(trust_env=False, timeout=60, headers={"Connection": "close"})


class ServerError(Exception):
    """A wrong answer, or one that is not a 200. A fast failure is no result."""


@dataclass(frozen=True)
class Turn:
    per_second: float
    median_ms: float
    slowest_probe_ms: float


def encoded(array: np.ndarray, native: bool, binary: bool) -> tuple[dict[str, str], bytes]:
    """Headers and body, for torchless's own routes or for the Open Inference Protocol."""
    if native:
        tensor, size = {"tag": "Tensor", "dtype": "float32"}, {"nbytes": array.nbytes}
    else:
        tensor, size = {"name": "input", "datatype": "FP32"}, {"parameters": {"binary_data_size": array.nbytes}}
    content = size if binary else {"data": array.ravel().tolist()}
    text = orjson.dumps({"inputs": [tensor | {"shape": array.shape} | content]})
    if not binary:
        return {"Content-Type": "application/json"}, text
    headers = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": str(len(text))}
    return headers, text + array.tobytes()


def answers(url: str) -> bool:
    try:
        return CLIENT.get(url).status_code == 200
    except httpx.TransportError:
        return False


@dataclass(frozen=True)
class Request:
    url: str
    headers: dict[str, str]
    body: Path
    expected: np.ndarray

    def check(self) -> None:
        try:
            response = CLIENT.post(self.url, headers=self.headers, content=self.body.read_bytes())
        except httpx.TransportError as error:
            raise ServerError(repr(error)) from error
        if response.status_code != 200:
            raise ServerError(f"{response.status_code} {response.text[:200]}")
        output = response.json()["outputs"][0]
        found = np.reshape(output["data"], output["shape"])
        if found.shape != self.expected.shape or not np.allclose(found, self.expected, rtol=1e-4, atol=1e-5):
            raise ServerError(f"answered {found}, but PyTorch gives {self.expected}")

    def repeat(self, connections: int, probed: bool, seconds: int = 1) -> Turn:
        """If `probed`, the liveness probe is asked every 10 ms meanwhile."""
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s"]
        command += [f"--header={name}: {value}" for name, value in self.headers.items()]
        command += ["--script", Path(__file__).with_name("wrk.lua"), self.url, "--", self.body]
        probes = [0.0]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            while probed and wrk.poll() is None:
                time.sleep(0.01)
                probes.append(self._probe_seconds())
            output = wrk.communicate()[0]
        if wrk.returncode:
            raise ServerError(f"wrk ended with status {wrk.returncode}")
        count, failures, duration_us, median_us = map(float, output.splitlines()[-1].split())
        if failures:
            raise ServerError(f"{failures:.0f} requests failed")
        self.check()  # which also waits for the requests that wrk abandoned, so that they do not slow the next turn
        if count == 0:
            return self.repeat(connections, probed, seconds * 2)
        return Turn(count / duration_us * 1e6, median_us / 1e3, max(probes) * 1e3)

    def _probe_seconds(self) -> float:
        start = time.perf_counter()
        if not answers(str(httpx.URL(self.url).join("/v2/health/live"))):
            raise ServerError("the liveness probe failed")
        return time.perf_counter() - start
