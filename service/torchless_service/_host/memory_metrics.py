"""The metrics of the memory budget."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge

_MAX_MODULES = 200  # that get a label of their own


class MemoryMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, namespace="torchless", registry=registry, multiprocess_mode="livesum")

        self._budget = gauge("memory_budget_bytes", "The memory budget.")
        self._asleep = gauge("sleeping_modules", "Modules that are asleep, counted in each worker.")
        self._modules = gauge("module_memory_bytes", "What a module and its clones take now.", "module")
        self._wakes = Counter("torchless_wakes", "Programs opened from the cache.", registry=registry)
        self._wakes_counted = 0
        self._labels: set[str] = set()

    def set(self, budget_bytes: int, module_bytes: Mapping[str, int], asleep: int, wakes: int) -> None:
        """Users choose the modules' labels, so those past `_MAX_MODULES` share the label "other"."""
        self._budget.set(budget_bytes)
        self._asleep.set(asleep)
        self._wakes.inc(wakes - self._wakes_counted)
        self._wakes_counted = wakes
        totals = dict.fromkeys(self._labels, 0)  # a series cannot be removed from a worker's file
        for label, nbytes in module_bytes.items():
            name = label if label in totals or len(totals) < _MAX_MODULES else "other"
            totals[name] = totals.get(name, 0) + nbytes
        for name, nbytes in totals.items():
            self._modules.labels(name).set(nbytes)
        self._labels = {*totals}
