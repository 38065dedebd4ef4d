"""The tenants' calls. Each kind runs in a process of its own, so that one client's GIL is not in another's latency."""

import http.client
import io
import itertools
import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.synchronize import Event
from typing import NamedTuple

import numpy as np

from tests.large_programs import WIDTH
from tests.programs import calls, tagged_calls

MODELS = 30
WRONG = "wrong"
CUT_OFF = "cut off"

_SATURATING_CLIENTS = 24
_SATURATING_ROWS = 64
_NPY = {"Accept": "application/x-npy"}


class Outcome(NamedTuple):
    at: float
    seconds: float
    status: int | str


def tiny(port: int, done: Event) -> list[Outcome]:
    body = json.dumps({"inputs": tagged_calls("mlp-pt2")[0]["inputs"]}).encode()
    expected = calls("mlp-pt2")[0][2][0]

    def is_right(answer: bytes) -> bool:
        return np.allclose(json.loads(answer)["outputs"][0]["data"], expected.ravel(), rtol=1e-4, atol=1e-5)

    return _keep_calling(port, done, lambda: _Call("tiny", body, {}, is_right), pause_s=0.01)


def saturated(port: int, done: Event) -> list[Outcome]:
    call = _rolling_call(0, _SATURATING_ROWS)
    return _together(_SATURATING_CLIENTS, lambda _: _keep_calling(port, done, lambda: call, pause_s=0))


def others(port: int, done: Event) -> list[Outcome]:
    """Most of these calls find their model asleep."""

    def client(seed: int) -> list[Outcome]:
        choices = random.Random(seed)
        return _keep_calling(port, done, lambda: _rolling_call(choices.randrange(1, MODELS), rows=2), pause_s=0.05)

    return _together(3, client)


class _Call(NamedTuple):
    handle: str
    body: bytes
    headers: dict[str, str]
    is_right: Callable[[bytes], bool]


def _rolling_call(model: int, rows: int) -> _Call:
    """Each model rolls its input by its own number, so an answer from another's weights shows."""
    x = np.arange(rows * WIDTH, dtype=np.float32).reshape(rows, WIDTH)
    body = io.BytesIO()
    np.save(body, x)
    expected = np.roll(x, model, axis=1)
    return _Call(f"roll-{model}", body.getvalue(), _NPY, lambda got: np.array_equal(np.load(io.BytesIO(got)), expected))


def _together(clients: int, client: Callable[[int], list[Outcome]]) -> list[Outcome]:
    with ThreadPoolExecutor(clients) as pool:
        return list(itertools.chain.from_iterable(pool.map(client, range(clients))))


def _keep_calling(port: int, done: Event, next_call: Callable[[], _Call], pause_s: float) -> list[Outcome]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    outcomes = []
    while not done.is_set():
        handle, body, headers, is_right = next_call()
        start = time.monotonic()
        try:
            connection.request("POST", f"/v1/modules/{handle}/forward", body, headers)
            answer = connection.getresponse()
            content = answer.read()
            status = WRONG if answer.status == 200 and not is_right(content) else answer.status
        except (OSError, http.client.HTTPException):
            connection.close()
            status = CUT_OFF
        outcomes.append(Outcome(start, time.monotonic() - start, status))
        time.sleep(pause_s if status == 200 else 0.05)
    connection.close()
    return outcomes
