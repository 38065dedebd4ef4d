"""Stepped runs in progress. Only the event loop touches the table, and one thread at a time steps a run."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

import torchless
from torchless_service._errors import BusyError
from torchless_service._models.loaded import Entry
from torchless_service._wire import values
from torchless_service._wire.responses import describe_step

_MAX_VALUE_BYTES = 2**24


@dataclass
class Run:
    entry: Entry
    method: torchless.Method
    outputs: list[int]
    last_used: float = 0.0
    steps_taken: int = 0
    busy: bool = False

    def advance(self, count: int, in_full: bool, stop: torchless.Stop) -> list[values.Json]:
        """Up to `count` steps: fewer at the end, before one that fails, once there is much to send, or if stopped."""
        steps: list[values.Json] = []
        size = 0
        while len(steps) < count and size < _MAX_VALUE_BYTES and not stop.is_set():
            try:
                if not self.method.step() or (step := self.method.last_step) is None:
                    break
            except torchless.InvalidArgumentError:
                if steps:
                    break  # the next request meets the same error, and these steps are not lost
                raise
            self.steps_taken += 1
            steps.append(describe_step(step, in_full))
            size += sum(np.asarray(value).nbytes for value in (*step.inputs, *step.outputs)) if in_full else 0
        return steps

    def describe(self, id_: str) -> values.Json:
        described = {"run": id_, "steps_taken": self.steps_taken, "finished": self.method.finished}
        if self.method.finished:
            described["outputs"] = [values.encode(self.method.get_output(index)) for index in self.outputs]
        return described


class Runs:
    def __init__(self, limit: int, clock: Callable[[], float]) -> None:
        self._runs: dict[str, Run] = {}
        self._limit, self._clock = limit, clock

    def add(self, run: Run) -> str:
        if len(self._runs) >= self._limit:
            raise BusyError(f"{self._limit} runs are open already; end one, or wait for one to expire")
        id_ = secrets.token_hex(8)
        self._runs[id_], run.last_used = run, self._clock()
        return id_

    @contextmanager
    def use(self, id_: str, entry: Entry) -> Iterator[Run]:
        run = self._runs.get(id_)
        if run is None or run.entry is not entry:
            raise torchless.NotFoundError(f"this module has no run {id_[:40]!r}; it may have expired")
        if run.busy:
            raise torchless.InvalidStateError("another request is stepping this run")
        run.busy = True
        try:
            yield run
        finally:
            run.busy, run.last_used = False, self._clock()

    def remove(self, id_: str) -> None:
        self._runs.pop(id_, None)

    def drop_stale(self, idle_s: float, loaded: set[Entry]) -> None:
        for id_, run in list(self._runs.items()):
            if run.entry not in loaded or (not run.busy and self._clock() - run.last_used > idle_s):
                del self._runs[id_]
