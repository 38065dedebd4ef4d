"""One call of a method, from its body to its answer: on the event loop, on a thread, or in a batch."""

import operator
from collections.abc import Awaitable, Callable, Hashable, Sequence
from time import perf_counter
from typing import Self, TypeAlias

import numpy as np

import torchless
from torchless_service._host.metrics import Metrics
from torchless_service._inference.scheduler import Job, Scheduler
from torchless_service._models.loaded import Entry, Served
from torchless_service._wire.responses import Body

Encoder: TypeAlias = Callable[[list[torchless.Value]], Body]
Decoder: TypeAlias = Callable[[], tuple[list[torchless.Value], Encoder]]

_QUEUE, _DECODE, _RUN, _ENCODE = range(4)
_QUICK_S, _NO_LONGER_QUICK_S, _MAX_QUICK_SHAPES = 300e-6, 2e-3, 256


class CallJob(Job[Body]):
    def __init__(self, entry: Entry, name: str, method: Served, decoder: Decoder) -> None:
        self.entry, self.name, self.method, self._decoder = entry, name, method, decoder
        self.decisive = method.meta["stateful"] or entry.format == "ptl"
        self.inputs: list[torchless.Value] | None = None
        self.seconds = [0.0] * 4
        self.company, self.leads = 1, True
        self._since = perf_counter()

    async def answer(
        self, is_light: bool, scheduler: Scheduler, metrics: Metrics, departure: Callable[[], Awaitable[None]]
    ) -> Body:
        """If its body `is_light`, decoding takes too little time to need a thread."""
        method, shapes = self.method, None
        try:
            if is_light:
                inputs = self._decode()
                shapes = _shapes(inputs) if method.meta["fixed_cost"] and not self.decisive else None
            if shapes in method.quick:
                body = self._run_alone(None)
            else:
                if method.meta["stateful"]:
                    self.entry.claim_state()
                try:
                    body = await scheduler.run(method.lane, self, departure)
                finally:
                    if self.entry.format == "ptl":
                        self.entry.notice_state(self.name)
        except torchless.Error:
            method.failed += 1
            raise
        self._record(shapes, metrics)
        return body

    @classmethod
    def perform(cls, jobs: Sequence[Self], stop: torchless.Stop) -> Sequence[Body | Exception]:
        if len(jobs) == 1:
            jobs[0]._lap(_QUEUE)
            return [jobs[0]._run_alone(stop)]
        outcomes: dict[Self, Body | Exception] = {}
        calls: dict[Self, list[torchless.Value]] = {}
        for job in jobs:
            job._lap(_QUEUE)
            try:
                calls[job] = job._decode()
            except torchless.Error as error:
                outcomes[job] = error
        entry, start = jobs[0].entry, perf_counter()
        results = entry.module.run_batch(jobs[0].name, list(calls.values()), max_rows=entry.max_batch, stop=stop)
        seconds = perf_counter() - start
        for index, (job, result) in enumerate(zip(calls, results, strict=True)):
            job.seconds[_RUN], job.company, job.leads, job._since = seconds, len(calls), not index, perf_counter()
            outcomes[job] = result if isinstance(result, torchless.Error) else job._encode(result)
        return [outcomes[job] for job in jobs]

    def _run_alone(self, stop: torchless.Stop | None) -> Body:
        if self.entry.format == "ptl":
            return self._run_mobile(stop)
        outputs = self.entry.module.run(self.name, *self._decode(), stop=stop)
        self._lap(_RUN)
        return self._encode(outputs)

    def _run_mobile(self, stop: torchless.Stop | None) -> Body:
        """Only a call shows a `.ptl`'s outputs, and whether it writes to state. Either may get the call refused."""
        module = self.entry.module
        bodies: list[Body] = []

        def encode_and_claim(outputs: list[torchless.Value]) -> None:
            self._lap(_RUN)
            bodies.append(self._encode(outputs))
            if not self.method.meta["stateful"] and module.method_meta(self.name)["stateful"]:
                self.entry.claim_state()

        module.run(self.name, *self._decode(), stop=stop, check=encode_and_claim)
        return bodies[0]

    def _decode(self) -> list[torchless.Value]:
        if self.inputs is None:
            self.inputs, self._encoder = self._decoder()
            self._lap(_DECODE)
        return self.inputs

    def _encode(self, outputs: list[torchless.Value]) -> Body:
        body = self._encoder(outputs)
        self._lap(_ENCODE)
        return body

    def _lap(self, stage: int) -> None:
        now = perf_counter()
        self.seconds[stage], self._since = now - self._since, now

    def _record(self, shapes: Hashable, metrics: Metrics) -> None:
        method, seconds = self.method, self.seconds
        cost = seconds[_RUN] + seconds[_ENCODE]
        if cost > _NO_LONGER_QUICK_S:
            method.quick.discard(shapes)
        elif cost < _QUICK_S and shapes is not None and len(method.quick) < _MAX_QUICK_SHAPES:
            method.quick.add(shapes)
        method.answered += 1
        method.runs += self.leads
        method.seconds = [*map(operator.add, method.seconds, seconds)]
        metrics.count_call(self.entry.label, self.name, seconds, self.company * self.leads)


def _shapes(inputs: list[torchless.Value]) -> Hashable:
    return tuple([value.shape if isinstance(value, np.ndarray) else value for value in inputs])
