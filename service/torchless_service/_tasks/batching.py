"""Which texts run together. Padding is computed like any token, so only those of similar length share a batch."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol, Self

import torchless
from torchless_service._inference.queues import Job
from torchless_service._models.loaded import LoadedModule
from torchless_service._tasks.signature import Array

_TOKEN_BUDGET = 1024
"""The most tokens in a batch, with its padding. A text that is longer runs alone."""
_RUN_COST_TOKENS = 24
"""Starting a run costs about as much as this many tokens, so a batch may have that much padding."""
_WINDOW = 256
"""A batch is chosen among this many of the oldest rows, which bounds the event loop's work."""
_SLICE_TOKENS = 8 * _TOKEN_BUDGET
_SLICE_ROWS = 128


@dataclass(frozen=True)
class Limits:
    """What a program allows in a batch."""

    max_rows: int
    may_pad: bool = False
    """Whether rows of different lengths may be joined."""
    min_length: int = 1
    """Any row is padded to this, so shorter ones cost no less."""
    has_fixed_rows: bool = False
    """Whether a run costs the same however few of its rows are used."""


class RowModel(Protocol):
    """A program with the steps before and after it. It takes one row for each text or image."""

    @property
    def limits(self) -> Limits: ...

    def run(self, loaded: LoadedModule, items: Sequence[Any], stop: torchless.Stop | None) -> Sequence[Array]: ...


@dataclass(eq=False, slots=True)
class Tally:
    """What one request's rows have cost."""

    run_seconds: float = 0.0
    batch_size: int = 0
    """The most requests in any batch that began with one of its rows."""


@dataclass(eq=False)
class Row(Job[Array]):
    loaded: LoadedModule
    model: RowModel
    item: Any
    length: int
    tally: Tally
    mutates_state: bool = field(default=False, init=False)

    @classmethod
    def run_batch(cls, jobs: Sequence[Self], stop: torchless.Stop) -> Sequence[Array | Exception]:
        """If the program fails on a batch, each row is tried alone, so that one cannot fail its neighbours."""
        first = jobs[0]
        start = perf_counter()
        try:
            results = first.model.run(first.loaded, [row.item for row in jobs], stop)
        except torchless.Error as error:
            if len(jobs) == 1 or stop.is_set():
                return [error] * len(jobs)
            return [cls.run_batch([row], stop)[0] for row in jobs]
        seconds = perf_counter() - start
        tallies = {row.tally for row in jobs}
        for tally in tallies:
            tally.run_seconds += seconds
        first.tally.batch_size = max(first.tally.batch_size, len(tallies))
        return results


def choose_batch(limits: Limits, waiting: Sequence[Row]) -> list[Row]:
    """The oldest row, and those nearest to it in length for as long as joining them costs less than it saves."""
    oldest = waiting[0]
    others = list(itertools.islice(waiting, 1, _WINDOW))
    # The next candidate of each list is its last. Among rows of one length, that is the one that has waited longest.
    shorter = sorted((row for row in reversed(others) if row.length <= oldest.length), key=lambda row: row.length)
    longer = sorted((row for row in reversed(others) if row.length > oldest.length), key=lambda row: -row.length)
    batch = [oldest]
    length = oldest.length
    padding = 0
    while (shorter or longer) and len(batch) < limits.max_rows:
        options = [(_added_padding(len(batch), length, side[-1].length), side) for side in (shorter, longer) if side]
        added, side = min(options, key=lambda option: option[0])
        new_length = max(length, side[-1].length)
        if not _is_worthwhile(limits, (len(batch) + 1) * new_length, padding + added):
            break
        batch.append(side.pop())
        length = new_length
        padding += added
    return batch


def slices(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """A request's rows by length, a few batches' worth at a time. Other callers get their turns between slices."""
    current: list[Row] = []
    tokens = 0
    for row in sorted(rows, key=lambda row: row.length):
        if current and (tokens + row.length > _SLICE_TOKENS or len(current) == _SLICE_ROWS):
            yield current
            current = []
            tokens = 0
        current.append(row)
        tokens += row.length
    yield current


def _added_padding(num_rows: int, batch_length: int, row_length: int) -> int:
    if row_length <= batch_length:
        return batch_length - row_length
    return num_rows * (row_length - batch_length)


def _is_worthwhile(limits: Limits, tokens: int, padding: int) -> bool:
    if padding and not limits.may_pad:
        return False
    return limits.has_fixed_rows or (tokens <= _TOKEN_BUDGET and padding <= _RUN_COST_TOKENS)
