"""What `/metrics` reports. With several workers, each writes to a shared folder and any of them adds it all up."""

import asyncio
import os
from pathlib import Path

import psutil
from anyio import to_thread
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from torchless_service._host.memory_metrics import MemoryMetrics

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
STAGES = ("queue", "decode", "run", "encode")

_MAX_SERIES = 200  # pairs of module and method that get labels of their own
_COUNT_DELAY_S = 0.005
# The buckets are 0.0001, 0.00025, 0.0005, 0.001 and so on up to 50, and then 120.
_SECONDS_BUCKETS = (*(float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 2.5, 5)), 120)


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(name, text, labels, namespace="torchless", registry=registry, buckets=buckets)

        names = ["module", "method"]
        self._calls = Counter("torchless_calls", "Calls answered with outputs.", names, registry=registry)
        self._errors = Counter("torchless_errors", "Requests refused or failed.", ["code"], registry=registry)
        self._call_seconds = histogram("call_seconds", "From a call's body to its answer.", _SECONDS_BUCKETS, *names)
        stages = histogram("stage_seconds", "Time that a call spends in each stage.", _SECONDS_BUCKETS, "stage")
        self._stages = [stages.labels(stage) for stage in STAGES]
        self._batch_size = histogram("batch_size", "Calls that ran together.", tuple(2**n for n in range(9)))
        self.load_seconds = histogram("load_seconds", "Time to load a program.", (0.1, 0.3, 1, 3, 10, 30, 100, 300))
        self._modules = Gauge("torchless_modules", "Handles.", ["kind"], registry=registry, multiprocess_mode="livemax")
        self._queued = Gauge(
            "torchless_queued_calls", "Calls waiting for their turn.", registry=registry, multiprocess_mode="livesum"
        )
        self._memory = Gauge(
            "torchless_memory_bytes",
            "Resident memory of the serving processes.",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self._first_token_seconds = histogram(
            "first_token_seconds", "From a request to its first generated token.", _SECONDS_BUCKETS, "module"
        )
        self._tokens = Counter(
            "torchless_tokens", "Tokens of prompts and of answers.", ["module", "kind"], registry=registry
        )
        self._generating_modules: set[str] = set()
        self.budget = MemoryMetrics(registry)
        self._pending: list[tuple[str, str, list[float], int]] = []
        self._series: dict[tuple[str, str], tuple[Counter, Histogram]] = {}

    def count_call(self, module: str, method: str, seconds: list[float], batch_size: int) -> None:
        """Notes a call, to be counted shortly. It must be called on the event loop.

        `seconds` has the time of each of `STAGES`.
        A batch is counted once, so `batch_size` is 0 for all of its calls but the first.
        """
        if not self._pending:
            asyncio.get_running_loop().call_later(_COUNT_DELAY_S, self._count_pending)
        self._pending.append((module, method, seconds, batch_size))

    def count_generation(self, module: str, first_token_s: float, prompt: int, cached: int, completion: int) -> None:
        """The last three are numbers of tokens. Those that were `cached` are among the prompt's."""
        if len(self._generating_modules) < _MAX_SERIES:
            self._generating_modules.add(module)
        label = module if module in self._generating_modules else "other"
        self._first_token_seconds.labels(label).observe(first_token_s)
        self._tokens.labels(label, "prompt").inc(prompt)
        self._tokens.labels(label, "cached").inc(cached)
        self._tokens.labels(label, "completion").inc(completion)

    def count_error(self, code: str) -> None:
        self._errors.labels(code).inc()

    def set_gauges(self, modules: int, clones: int, queued: int) -> None:
        self._modules.labels("module").set(modules)
        self._modules.labels("clone").set(clones)
        self._queued.set(queued)
        self._memory.set(psutil.Process().memory_info().rss)

    async def render(self) -> bytes:
        self._count_pending()
        if FOLDER_VARIABLE not in os.environ:
            return await to_thread.run_sync(generate_latest, self._registry)
        await asyncio.sleep(4 * _COUNT_DELAY_S)  # so that the other workers count their pending calls too
        return await to_thread.run_sync(self._render_all_workers)

    def _count_pending(self) -> None:
        """Counting many calls at once costs less than one by one, since the code is then in the processor's cache."""
        pending = self._pending
        self._pending = []
        for module, method, seconds, batch_size in pending:
            calls, call_seconds = self._series.get((module, method)) or self._new_series(module, method)
            calls.inc()
            call_seconds.observe(sum(seconds))
            for stage, spent in zip(self._stages, seconds, strict=True):
                stage.observe(spent)
            if batch_size:
                self._batch_size.observe(batch_size)

    def _render_all_workers(self) -> bytes:
        # A worker that has died leaves its gauges behind, and they would still be added in.
        for file in Path(os.environ[FOLDER_VARIABLE]).glob("gauge_livesum_*.db"):
            pid = int(file.stem.rpartition("_")[2])
            if not psutil.pid_exists(pid):
                multiprocess.mark_process_dead(pid)
        combined = CollectorRegistry()
        multiprocess.MultiProcessCollector(combined)
        return generate_latest(combined)

    def _new_series(self, module: str, method: str) -> tuple[Counter, Histogram]:
        """Users choose module and method names, so those past `_MAX_SERIES` share the label "other"."""
        labels = (module, method[:128]) if len(self._series) < _MAX_SERIES else ("other", "other")
        return self._series.setdefault(labels, (self._calls.labels(*labels), self._call_seconds.labels(*labels)))
