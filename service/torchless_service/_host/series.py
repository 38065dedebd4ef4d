"""The labels that tell one module's metrics from another's."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.registry import Collector


class Series(NamedTuple):
    module: str
    version: str = ""
    load: str = ""
    """It tells a module from its successor, and is never shown. A series that has none is never dropped."""


LABELS = Series._fields
UNNAMED = Series("unnamed")
OTHER = Series("other")


class CurrentSeries(Collector):
    """Leaves out the modules that have been unloaded, whose series cannot be removed from the files of workers."""

    def __init__(self, metrics: Collector, current: Collection[Series]) -> None:
        self._metrics = metrics
        self._current = current

    def collect(self) -> Iterator[Metric]:
        for family in self._metrics.collect():
            shown = [sample for sample in family.samples if self._is_current(sample.labels)]
            family.samples = [sample._replace(labels=_visible(sample.labels)) for sample in shown]
            yield family

    def _is_current(self, labels: dict[str, str]) -> bool:
        return not labels.get("load") or Series(*(labels[name] for name in LABELS)) in self._current


def _visible(labels: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in labels.items() if name != "load"}
