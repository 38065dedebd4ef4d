"""Times several contestants in turns, so that a machine whose speed drifts slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

THREADS = 2
_SETTLE_S = 0.25  # the previous contestant's threads spin for a while before they sleep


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


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(cells)} |")
    print()
