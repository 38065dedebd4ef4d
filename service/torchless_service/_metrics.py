"""What `/metrics` reports. With several workers, each writes to a shared folder and any of them adds it all up."""

import os
from pathlib import Path

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
STAGES = ("queue", "decode", "run", "encode")

_MAX_SERIES = 200
_SECONDS = (*(float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 2.5, 5)), 120)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(name, text, labels, "torchless", registry=registry, buckets=buckets)

        names = ["module", "method"]
        self._calls = Counter("torchless_calls", "Calls answered with outputs.", names, registry=registry)
        self._errors = Counter("torchless_errors", "Requests refused or failed.", ["code"], registry=registry)
        self._call_seconds = histogram("call_seconds", "From a call's body to its answer.", _SECONDS, *names)
        stages = histogram("stage_seconds", "Time that a call spends in each stage.", _SECONDS, "stage")
        self.stages = [stages.labels(stage) for stage in STAGES]
        self.batch_size = histogram("batch_size", "Calls that ran together.", tuple(2**n for n in range(9)))
        self.load_seconds = histogram("load_seconds", "Time to load a program.", (0.1, 0.3, 1, 3, 10, 30, 100, 300))
        self._modules = Gauge("torchless_modules", "Handles.", ["kind"], registry=registry, multiprocess_mode="livemax")
        self._queued, self._memory = (
            Gauge(name, text, registry=registry, multiprocess_mode="livesum")
            for name, text in [
                ("torchless_queued_calls", "Calls waiting for their turn."),
                ("torchless_memory_bytes", "Resident memory of the serving processes."),
            ]
        )
        self._series: dict[tuple[str, str], tuple[Counter, Histogram]] = {}

    def count_call(self, module: str, method: str, seconds: float) -> None:
        calls, call_seconds = self._series.get((module, method)) or self._new_series(module, method)
        calls.inc()
        call_seconds.observe(seconds)

    def count_error(self, code: str) -> None:
        self._errors.labels(code).inc()

    def set_levels(self, modules: int, clones: int, queued: int) -> None:
        self._modules.labels("module").set(modules)
        self._modules.labels("clone").set(clones)
        self._queued.set(queued)
        self._memory.set(psutil.Process().memory_info().rss)

    def render(self) -> bytes:
        if FOLDER_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        for file in Path(os.environ[FOLDER_VARIABLE]).glob("gauge_livesum_*.db"):
            if not psutil.pid_exists(pid := int(file.stem.rpartition("_")[2])):
                multiprocess.mark_process_dead(pid)
        multiprocess.MultiProcessCollector(everyone := CollectorRegistry())
        return generate_latest(everyone)

    def _new_series(self, module: str, method: str) -> tuple[Counter, Histogram]:
        """Users choose these names, so only so many get series of their own."""
        labels = (module, method[:128]) if len(self._series) < _MAX_SERIES else ("other", "other")
        return self._series.setdefault(labels, (self._calls.labels(*labels), self._call_seconds.labels(*labels)))
