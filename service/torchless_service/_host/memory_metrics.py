"""The metrics of the memory budget."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge

from torchless_service._host.series import LABELS, OTHER, Series

_MAX_MODULES = 200  # that get a label of their own


class MemoryMetrics:
    def __init__(self, registry: CollectorRegistry, is_shared: bool) -> None:
        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, namespace="torchless", registry=registry, multiprocess_mode="livesum")

        self._budget = gauge("memory_budget_bytes", "The memory budget.")
        self._asleep = gauge("sleeping_modules", "Modules that are asleep, counted in each worker.")
        self._modules = gauge("module_memory_bytes", "What a module and its clones take now.", *LABELS)
        self._wakes = Counter("torchless_wakes", "Programs opened from the cache.", registry=registry)
        self._wakes_counted = 0
        self._is_shared = is_shared
        self._series: set[Series] = set()

    def set(self, budget_bytes: int, module_bytes: Mapping[Series, int], asleep: int, wakes: int) -> None:
        """Users choose the modules' labels, so those past `_MAX_MODULES` share the label "other"."""
        self._budget.set(budget_bytes)
        self._asleep.set(asleep)
        self._wakes.inc(wakes - self._wakes_counted)
        self._wakes_counted = wakes
        totals: dict[Series, int] = {}
        for series, nbytes in module_bytes.items():
            counted = series if len(totals) < _MAX_MODULES else OTHER
            totals[counted] = totals.get(counted, 0) + nbytes
        for series in self._series - totals.keys():
            self._modules.labels(*series).set(0)
            if not self._is_shared:  # a series cannot be removed from a worker's file
                self._modules.remove(*series)
        for series, nbytes in totals.items():
            self._modules.labels(*series).set(nbytes)
        self._series = {*totals}
