"""Shows whether a server's memory, threads and descriptors stay level.

It loads and unloads programs, then keeps up a mixed load with one burst of connections in it.
"""

import json
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx2
import psutil

from tests.programs import counting_program, tagged_calls
from tests.service.process import assert_answers_as, begin, eventually, finish, ready, upload

PROGRAMS = ["mlp-pt2", "cnn-xnnpack", "mlp-onnx", "transformer-pt2", "counter-pte", "mlp-ptd"]
COUNT = "/v1/modules/count/forward"


class Levels(NamedTuple):
    megabytes: float
    threads: int
    descriptors: int

    @classmethod
    def of(cls, process: psutil.Process, stage: str) -> "Levels":
        levels = cls(process.memory_info().rss / 1e6, process.num_threads(), process.num_fds())
        print(f"| {stage} | {levels.megabytes:.1f} | {levels.threads} | {levels.descriptors} |", flush=True)
        return levels

    def is_level_with(self, earlier: "Levels") -> bool:
        """Thread pools and connections come and go by a few."""
        return all(now <= then + slack for now, then, slack in zip(self, earlier, (15, 8, 8), strict=True))


def cycle(client: httpx2.Client, number: int) -> None:
    name, url = PROGRAMS[number % len(PROGRAMS)], f"/v1/modules/cycle-{number % 50}"
    upload(client, url, name).raise_for_status()
    assert_answers_as(client, url, name)
    client.delete(url).raise_for_status()


def mixed_load(client: httpx2.Client) -> list[Callable[[int], None]]:
    """Each raises if the server's answer is not the right one."""
    for name in PROGRAMS:
        upload(client, f"/v1/modules/{name}", name).raise_for_status()

    def call(number: int) -> None:
        assert_answers_as(client, f"/v1/modules/{PROGRAMS[number % 4]}", PROGRAMS[number % 4])

    def converse(_: int) -> None:
        url = f"/v1/modules/{client.post('/v1/modules/counter-pte/clone').json()['handle']}"
        for index in range(len(tagged_calls("counter-pte"))):
            assert_answers_as(client, url, "counter-pte", index)
        client.delete(url).raise_for_status()

    def misbehave(number: int) -> None:
        body = [b"{", b'{"inputs": [[[1, "x"]]]}', json.dumps({"inputs": [[[0.5] * 50_000]]})][number % 3]
        assert client.post("/v1/modules/mlp-pt2/forward", content=body).status_code == 400
        begin(client, COUNT, b'{"inputs"', Content_Length="99").close()
        begin(client, COUNT, json.dumps({"inputs": [2**62, 0.0]})).close()
        client.get("/metrics").raise_for_status()
        time.sleep(0.1)

    def swap(number: int) -> None:
        upload(client, "/v1/modules/mlp-pt2", "mlp-pt2").raise_for_status()
        cycle(client, number)
        time.sleep(0.5)

    return [call, call, converse, misbehave, swap]


def keep_up(work: list[Callable[[int], None]], seconds: float) -> int:
    done = threading.Event()

    def repeat(action: Callable[[int], None]) -> int:
        number = 0
        while not done.is_set():
            action(number := number + 1)
        return number

    with ThreadPoolExecutor(len(work)) as pool:
        rounds = pool.map(repeat, work)
        time.sleep(seconds)
        done.set()
        return sum(rounds)


def burst(client: httpx2.Client, connections: int) -> Counter[int]:
    callers = [begin(client, COUNT, json.dumps({"inputs": [30_000, 0.0]})) for _ in range(connections)]
    answers = [finish(caller) for caller in callers]
    assert all(status == 503 or answer["outputs"][0]["data"] == [30_000] for status, answer in answers)
    return Counter(status for status, _ in answers)


def soak(cycles: int, minutes: float, connections: int) -> list[str]:
    """Returns what went wrong."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        ready(counting_program(Path(scratch, "count.onnx")), f"--state-dir={scratch}/state", "--max-batch=8") as pair,
    ):
        process, client = psutil.Process(pair[0].pid), pair[1]
        print("| After | Resident MB | Threads | Descriptors |\n|---|---|---|---|")
        for number in range(warm_up := 2 * len(PROGRAMS)):
            cycle(client, number)
        before_cycles = Levels.of(process, f"{warm_up} cycles of load, call and unload")
        for number in range(cycles):
            cycle(client, number)
        after_cycles = Levels.of(process, f"{cycles} more")
        work, fifth = mixed_load(client), minutes * 12
        rounds = keep_up(work, fifth)
        before_load = Levels.of(process, f"{minutes / 5:g} minutes of mixed load")
        statuses = burst(client, connections)
        Levels.of(process, f"a burst of {connections} connections")
        rounds += keep_up(work, 4 * fifth)
        eventually(lambda: client.post(COUNT, json={"inputs": [1, 0.0]}).is_success)
        after_load = Levels.of(process, f"{minutes:g} minutes in all")
        print(f"\n{rounds:,} rounds, all answered rightly. The burst's statuses: {dict(statuses)}")
        is_level = after_cycles.is_level_with(before_cycles) and after_load.is_level_with(before_load)
        return [] if is_level and "Traceback" not in pair[0].log() else ["not level, or the log has a traceback"]
