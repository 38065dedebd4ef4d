"""Times several contestants in turns, so that a machine whose speed drifts slows them all alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch

THREADS = 2
_SETTLE_S = 0.25  # the previous contestant's threads spin for a while before they sleep


@dataclass(frozen=True)
class Options:
    """What to measure. Without `rounds`, each part has a number of its own."""

    case_patterns: tuple[str, ...]
    contestant_patterns: tuple[str, ...]
    rounds: int | None

    def cases(self, names: Iterable[str]) -> list[str]:
        return _matching(list(names), self.case_patterns)

    def contestants(self, names: Iterable[str]) -> list[str]:
        return _matching(list(names), self.contestant_patterns)


def _matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    if chosen := [name for name in names if any(fnmatch(name.lower(), pattern) for pattern in patterns)]:
        return chosen
    raise ValueError(f"{','.join(patterns)} matches none of {', '.join(names)}")


def interleaved(contestants: Mapping[str, Callable[[], object]], rounds: int, calls: int) -> dict[str, float]:
    """Each contestant's median seconds for a call. The first call of each turn is not counted."""
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            time.sleep(_SETTLE_S)
            call()
            for _ in range(calls):
                start = time.perf_counter()
                call()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
