"""The stages of one request for a task: preparing its items, running them as rows, and making the answer."""

import functools
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

import torchless
from torchless_service._host.reports import DECODE, ENCODE, QUEUE, RUN, CallReport
from torchless_service._inference.queues import Job, Queue, RequestContext
from torchless_service._inference.scheduler import Scheduler
from torchless_service._inference.served import ServedModule
from torchless_service._models.loaded import LoadedModule
from torchless_service._tasks.batching import Row, RowModel, Tally, choose_batch, slices
from torchless_service._tasks.signature import Array

_Result = TypeVar("_Result")

_queues: weakref.WeakKeyDictionary[RowModel, Queue] = weakref.WeakKeyDictionary()


class TaskCall:
    """Used only on the event loop. A step that `is_small` runs there, since a thread would cost more than the step."""

    def __init__(
        self, loaded: LoadedModule, served: ServedModule, scheduler: Scheduler, context: RequestContext
    ) -> None:
        self.loaded = loaded
        self.tally = Tally()
        self._served = served
        self._scheduler = scheduler
        self._context = context
        self._start = perf_counter()
        self._seconds = [0.0] * 4

    async def decode(self, work: Callable[[torchless.Stop], _Result], is_small: bool) -> _Result:
        return await self._step(DECODE, work, is_small)

    async def encode(self, work: Callable[[], _Result], is_small: bool) -> _Result:
        return await self._step(ENCODE, lambda _: work(), is_small)

    async def run(self, model: RowModel, items: Sequence[Any], lengths: Sequence[int]) -> Array:
        """One vector for each item, in order."""
        rows = [
            Row(self.loaded, model, item, max(length, model.limits.min_length), self.tally)
            for item, length in zip(items, lengths, strict=True)
        ]
        results: dict[Row, Array] = {}
        for part in slices(rows):
            answers = await self._scheduler.run_all(self._queue(model), part, self._context)
            results.update(zip(part, answers, strict=True))
        vectors = np.array([results[row] for row in rows])
        if not np.isfinite(vectors).all():
            raise torchless.InvalidArgumentError("the model gives NaN or infinity for this input")
        return vectors

    def report(self, succeeded: bool) -> CallReport:
        """Whatever time was not work was waiting."""
        seconds = list(self._seconds)
        seconds[RUN] = self.tally.run_seconds
        seconds[QUEUE] = max(perf_counter() - self._start - sum(seconds), 0.0)
        task = next(iter(self.loaded.tasks), "task")
        batch_size = self.tally.batch_size
        series = self.loaded.program.series
        return CallReport(series, task, self._start, seconds, True, succeeded, batch_size, batch_size > 0)

    async def _step(self, stage: int, work: Callable[[torchless.Stop], _Result], is_small: bool) -> _Result:
        def timed(stop: torchless.Stop) -> _Result:
            start = perf_counter()
            result = work(stop)
            self._seconds[stage] += perf_counter() - start
            return result

        if is_small:
            return timed(torchless.Stop())
        return await self._scheduler.run(self._served.utility_queue, Job(timed), self._context)

    def _queue(self, model: RowModel) -> Queue:
        """Only one batch runs for each CPU, so that rows which come meanwhile can be sorted into the next ones."""
        if model not in _queues:
            share = self._served.share
            concurrency = share.threads if model.limits.max_rows == 1 else torchless.available_cpus()
            _queues[model] = Queue(share, concurrency, functools.partial(choose_batch, model.limits))
        return _queues[model]
