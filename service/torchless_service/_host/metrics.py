"""What `/metrics` reports. With several workers, each writes to a shared folder and any of them adds it all up."""

import asyncio
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import psutil
from anyio import to_thread
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from torchless_service._host.memory_metrics import MemoryMetrics
from torchless_service._host.reports import GENERATE, STAGES, CallReport
from torchless_service._host.series import LABELS, OTHER, CurrentSeries, Series

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_MAX_METHODS = 200  # of all the modules' versions, that have labels of their own at one time
_MAX_METHODS_EVER = 2000  # in a worker's files, from which no series can be removed
_COUNT_DELAY_S = 0.005
# The buckets are 0.0001, 0.00025, 0.0005, 0.001 and so on up to 50, and then 120.
_SECONDS_BUCKETS = (*(float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 2.5, 5)), 120)


class _MethodMetrics(NamedTuple):
    series: Series
    calls: Counter
    failed_calls: Counter
    call_seconds: Histogram
    stages: list[Histogram]


class Metrics:
    """Used only on the event loop."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace="torchless", registry=registry)

        def histogram(name: str, text: str, *labels: str, buckets: tuple[float, ...] = _SECONDS_BUCKETS) -> Histogram:
            return Histogram(name, text, labels, namespace="torchless", registry=registry, buckets=buckets)

        self._calls = counter("calls", "Calls answered with outputs.", *LABELS, "method")
        self._failed_calls = counter("failed_calls", "Calls that reached a module and failed.", *LABELS, "method")
        self._errors = counter("errors", "Requests refused or failed.", "code")
        self._call_seconds = histogram("call_seconds", "From a call's body to its answer.", *LABELS, "method")
        self._stages = histogram("stage_seconds", "Time that a call spends in each stage.", *LABELS, "stage")
        self._batch_size = histogram("batch_size", "Calls that ran together.", buckets=tuple(2**n for n in range(9)))
        self.load_seconds = histogram(
            "load_seconds", "Time to load a program.", buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300)
        )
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
        self._first_token_seconds = histogram("first_token_seconds", "From a request to its first token.", *LABELS)
        self._tokens = counter("tokens", "Tokens of prompts and of answers.", *LABELS, "kind")
        self._is_shared = FOLDER_VARIABLE in os.environ
        self.budget = MemoryMetrics(registry, self._is_shared)
        self._pending: list[CallReport] = []
        self._methods: dict[tuple[Series, str], _MethodMetrics] = {}
        self._num_methods_ever = 0
        self._current: Collection[Series] = ()

    def count_call(self, report: CallReport) -> None:
        """Notes a call, to be counted shortly."""
        if not self._pending:
            asyncio.get_running_loop().call_later(_COUNT_DELAY_S, self._count_pending)
        self._pending.append(report)

    def count_generation(self, series: Series, first_token_s: float, prompt: int, cached: int, completion: int) -> None:
        """The last three are numbers of tokens. Those that were `cached` are among the prompt's."""
        labels = self._of_method(series, GENERATE).series
        self._first_token_seconds.labels(*labels).observe(first_token_s)
        self._tokens.labels(*labels, "prompt").inc(prompt)
        self._tokens.labels(*labels, "cached").inc(cached)
        self._tokens.labels(*labels, "completion").inc(completion)

    def count_error(self, code: str) -> None:
        self._errors.labels(code).inc()

    def set_gauges(self, modules: int, clones: int, queued: int) -> None:
        self._modules.labels("module").set(modules)
        self._modules.labels("clone").set(clones)
        self._queued.set(queued)
        self._memory.set(psutil.Process().memory_info().rss)

    def keep_only(self, current: Collection[Series]) -> None:
        """Drops the series of the modules that have been unloaded."""
        self._count_pending()
        self._current = current
        for series, method in list(self._methods):
            if series.load and series not in current:
                del self._methods[series, method]
                self._remove(series)

    async def render(self) -> bytes:
        self._count_pending()
        if not self._is_shared:
            return await to_thread.run_sync(generate_latest, CurrentSeries(self._registry, self._current))
        await asyncio.sleep(4 * _COUNT_DELAY_S)  # so that the other workers count their pending calls too
        return await to_thread.run_sync(self._render_all_workers)

    def _count_pending(self) -> None:
        """Counting many calls at once costs less than one by one, since the code is then in the processor's cache."""
        pending = self._pending
        self._pending = []
        for report in pending:
            method = self._of_method(report.series, report.method)
            if not report.succeeded:
                method.failed_calls.inc()
                continue
            method.calls.inc()
            method.call_seconds.observe(sum(report.seconds))
            for stage, spent in zip(method.stages, report.seconds, strict=True):
                stage.observe(spent)
            if report.counts_batch:
                self._batch_size.observe(report.batch_size)

    def _render_all_workers(self) -> bytes:
        # A worker that has died leaves its gauges behind, and they would still be added in.
        for file in Path(os.environ[FOLDER_VARIABLE]).glob("gauge_livesum_*.db"):
            pid = int(file.stem.rpartition("_")[2])
            if not psutil.pid_exists(pid):
                multiprocess.mark_process_dead(pid)
        combined = CollectorRegistry()
        multiprocess.MultiProcessCollector(combined)
        return generate_latest(CurrentSeries(combined, self._current))

    def _of_method(self, series: Series, method: str) -> _MethodMetrics:
        """Users choose module and method names, so those past the limits share the label "other"."""
        key = series, method[:128]
        if key not in self._methods and not self._has_room():
            key = OTHER, "other"
        if key not in self._methods:
            series, method = key
            self._methods[key] = _MethodMetrics(
                series,
                self._calls.labels(*series, method),
                self._failed_calls.labels(*series, method),
                self._call_seconds.labels(*series, method),
                [self._stages.labels(*series, stage) for stage in STAGES],
            )
            self._num_methods_ever += 1
        return self._methods[key]

    def _has_room(self) -> bool:
        is_file_full = self._is_shared and self._num_methods_ever >= _MAX_METHODS_EVER
        return len(self._methods) < _MAX_METHODS and not is_file_full

    def _remove(self, series: Series) -> None:
        if self._is_shared:
            return
        of_calls = self._calls, self._failed_calls, self._call_seconds, self._stages
        for metric in (*of_calls, self._first_token_seconds, self._tokens):
            metric.remove_by_labels(series._asdict())
