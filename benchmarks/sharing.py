"""How the server spends and shares its CPUs: with no flag, beside each fixed number of threads."""

import functools
import http.client
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import httpx2 as httpx
import numpy as np
import psutil

from benchmarks import PRODUCT, launching
from benchmarks.report import Table, Target
from benchmarks.servers import exported
from benchmarks.timing import THREADS, Options
from benchmarks.traffic import Request, ServerError, encoded

DEFAULT = "no flag"
FIXED = [f"--threads {count}" for count in range(1, THREADS + 1)]
ROWS = {"small": 1, "large": 10}
CROWD = 16
CALLS_A_SECOND = 20


def server(flags: str, setup: launching.Setup) -> list[object]:
    programs = [setup.model / "model.pt2", setup.scratch / "tiny.pt2"]
    programs[1].symlink_to(exported("tiny") / "model.pt2")
    threads = [] if flags == DEFAULT else flags.split()
    return [PRODUCT / "torchless", "serve", *programs, f"--host={launching.HOST}", f"--port={setup.port}", *threads]


def request_for(url: str, model: str, rows: int, folder: Path) -> Request:
    answers = np.load(exported(model) / "answers.npz")
    headers, content = encoded(answers["inputs"][:rows], native=True, binary=True)
    body = folder / f"{model}-{rows}"
    body.write_bytes(content)
    request = Request(url, headers, body, answers["outputs"][:rows])
    request.check()
    return request


def paced(request: Request, calls: int, pause_s: float) -> list[float]:
    """The seconds that each call took, over one connection."""
    url = httpx.URL(request.url)
    body = request.body.read_bytes()
    seconds = []
    with closing(http.client.HTTPConnection(url.host, url.port)) as connection:
        for _ in range(calls):
            start = time.perf_counter()
            connection.request("POST", url.path, body, request.headers)
            answer = connection.getresponse()
            answer.read()
            seconds.append(time.perf_counter() - start)
            if answer.status != 200:
                raise ServerError(f"a call got the status {answer.status}")
            time.sleep(max(pause_s - seconds[-1], 0))
    return seconds


def cpu_ms_a_call(request: Request, pid: int) -> float:
    calls = 2 * CALLS_A_SECOND
    before = sum(psutil.Process(pid).cpu_times()[:2])
    paced(request, calls, 1 / CALLS_A_SECOND)
    return (sum(psutil.Process(pid).cpu_times()[:2]) - before) / calls * 1e3


def p99_ms_beside(tiny: Request, saturating: Request) -> float:
    with ThreadPoolExecutor(1) as thread:
        crowd = thread.submit(saturating.repeat, 4 * CROWD, probed=False, seconds=7)
        time.sleep(1)
        seconds = paced(tiny, 500, 0.01)
        crowd.result()
    return float(np.percentile(seconds, 99)) * 1e3


def run(options: Options) -> Iterator[Table | Target]:
    turns = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {
            flags: stack.enter_context(launching.serving(functools.partial(server, flags), exported("encoder")))
            for flags in [DEFAULT, *FIXED]
        }

        def request(flags: str, size: str) -> Request:
            return request_for(f"{servers[flags][0]}/v1/modules/model/forward", "encoder", ROWS[size], folder)

        for _ in range(options.rounds or 5):
            for flags, (_, pid) in servers.items():
                turns["small: CPU ms a call, at 20 a second"][flags].append(cpu_ms_a_call(request(flags, "small"), pid))
                for size in ROWS:
                    turns[f"{size}: ms alone"][flags].append(request(flags, size).repeat(1, probed=False).median_ms)
                    crowded = request(flags, size).repeat(CROWD, probed=False, seconds=2)
                    turns[f"{size}: calls a second in a crowd"][flags].append(crowded.per_second)
        tiny = request_for(f"{servers[DEFAULT][0]}/v1/modules/tiny/forward", "tiny", 1, folder)
        p99_ms = p99_ms_beside(tiny, request(DEFAULT, "large"))

    rows = {name: {flags: statistics.median(taken) for flags, taken in row.items()} for name, row in turns.items()}
    yield Table("Threads", rows)
    cpu = rows["small: CPU ms a call, at 20 a second"]
    yield Target("CPU of two threads over one's", cpu["--threads 2"] / cpu["--threads 1"], at_most=1.5)
    for size in ROWS:
        alone = rows[f"{size}: ms alone"]
        crowded = rows[f"{size}: calls a second in a crowd"]
        yield Target(f"{size}: latency over the best fixed", alone[DEFAULT] / min(map(alone.get, FIXED)), at_most=1.1)
        best = max(map(crowded.get, FIXED))
        yield Target(f"{size}: the best fixed throughput over ours", best / crowded[DEFAULT], at_most=1.1)
    yield Target("A tiny model's p99 beside a saturated one, ms", p99_ms, at_most=50)
