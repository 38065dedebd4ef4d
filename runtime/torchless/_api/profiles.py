"""Adds the times of kernels up by layer, and lays them out as a Chrome trace."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchless._engine.jobs import TimedKernel


def summarize(runs: Sequence[Sequence[TimedKernel]]) -> dict[str, Any]:
    """Every time is the median over the runs. The trace is of the run whose total is the median."""
    layers = _medians(runs, lambda kernel: kernel.layer)
    total = sum(layers.values())
    operators_of: dict[str, dict[str, None]] = defaultdict(dict)
    for kernel in sorted(runs[0], key=lambda kernel: -kernel.duration_us):
        operators_of[kernel.layer][kernel.operator] = None
    by_total = sorted(runs, key=lambda run: sum(kernel.duration_us for kernel in run))

    def rows(seconds_of: dict[str, float]) -> list[dict[str, Any]]:
        slowest_first = sorted(seconds_of.items(), key=lambda item: -item[1])
        whole = sum(seconds_of.values()) or 1
        return [{"name": name, "seconds": seconds, "share": seconds / whole} for name, seconds in slowest_first]

    return {
        "runs": len(runs),
        "seconds": total,
        "layers": [row | {"operators": list(operators_of[row["name"]])} for row in rows(layers)],
        "operators": rows(_medians(runs, lambda kernel: kernel.operator)),
        "traceEvents": list(_events(by_total[len(runs) // 2], depth=0)),
    }


def _medians(runs: Sequence[Sequence[TimedKernel]], key: Callable[[TimedKernel], str]) -> dict[str, float]:
    totals: dict[str, list[int]] = defaultdict(lambda: [0] * len(runs))
    for index, run in enumerate(runs):
        for kernel in run:
            totals[key(kernel)][index] += kernel.duration_us
    return {name: statistics.median(times) / 1e6 for name, times in totals.items()}


def _events(kernels: Sequence[TimedKernel], depth: int) -> Iterator[dict[str, Any]]:
    """Neighbours in one module share an event, within which its submodules and then the kernels nest."""
    for path, group in itertools.groupby(kernels, lambda kernel: _path(kernel)[: depth + 1]):
        members = list(group)
        if len(path) <= depth:
            for kernel in members:
                yield _event(kernel.operator, "operator", kernel, kernel) | {"args": {"layer": kernel.layer}}
        else:
            yield _event(".".join(path), "layer", members[0], members[-1])
            yield from _events(members, depth + 1)


def _path(kernel: TimedKernel) -> list[str]:
    """What is in no layer is named for its operator, in brackets."""
    return [kernel.layer] if kernel.layer.startswith("(") else kernel.layer.split(".", 15)


def _event(name: str, category: str, first: TimedKernel, last: TimedKernel) -> dict[str, Any]:
    duration_us = last.start_us + last.duration_us - first.start_us
    return {"name": name, "cat": category, "ph": "X", "ts": first.start_us, "dur": duration_us, "pid": 1, "tid": 1}
