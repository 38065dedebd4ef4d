"""Stepped runs in progress. Only the event loop touches the table, and one thread at a time steps a run."""

import secrets
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torchless
from torchless_service._errors import BusyError
from torchless_service._models.loaded import LoadedModule


@dataclass
class Run:
    loaded: LoadedModule
    method: torchless.Method
    output_indices: list[int]
    """The outputs to report when the run has finished."""
    last_used: float = 0.0
    steps_taken: int = 0
    busy: bool = False

    def steps(self, count: int, stop: torchless.Stop) -> Iterator[torchless.Step]:
        """Takes up to `count` steps. It ends sooner at the method's end, before a step that fails, or if stopped."""
        for index in range(count):
            try:
                if stop.is_set() or not self.loaded.memory.run(lambda: self.method.step(stop=stop), stop):
                    return
            except (torchless.InvalidArgumentError, torchless.TooLargeError, BusyError):
                if index > 0:
                    return  # the next request meets the same error, and the steps before it are not lost
                raise
            step = self.method.last_step
            if step is None:
                return
            self.steps_taken += 1
            yield step


class Runs:
    def __init__(self, limit: int, clock: Callable[[], float]) -> None:
        self._runs: dict[str, Run] = {}
        self._limit = limit
        self._clock = clock

    def add(self, run: Run) -> str:
        """Returns the run's new id."""
        if len(self._runs) >= self._limit:
            raise BusyError(f"{self._limit} runs are open already; end one, or wait for one to expire")
        run_id = secrets.token_hex(8)
        run.last_used = self._clock()
        self._runs[run_id] = run
        return run_id

    @contextmanager
    def use(self, run_id: str, modules: Collection[LoadedModule]) -> Iterator[Run]:
        """The run must be of one of the modules."""
        run = self._runs.get(run_id)
        if run is None or run.loaded not in modules:
            raise torchless.NotFoundError(f"this module has no run {run_id[:40]!r}; it may have expired")
        if run.busy:
            raise torchless.InvalidStateError("another request is stepping this run")
        run.busy = True
        try:
            with run.loaded:
                yield run
        finally:
            run.busy = False
            run.last_used = self._clock()

    def remove(self, run_id: str) -> None:
        self._runs.pop(run_id, None)

    def drop_stale(self, idle_timeout_s: float, still_loaded: set[LoadedModule]) -> None:
        for run_id, run in list(self._runs.items()):
            is_idle = not run.busy and self._clock() - run.last_used > idle_timeout_s
            if is_idle or run.loaded not in still_loaded:
                del self._runs[run_id]
