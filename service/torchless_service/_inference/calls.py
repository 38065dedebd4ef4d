"""The stages of one call: decoding, running and encoding, alone or in a batch."""

from collections.abc import Sequence
from time import perf_counter
from typing import Self, TypeVar

import numpy as np

import torchless
from torchless_service._host.reports import DECODE, ENCODE, QUEUE, RUN, CallReport
from torchless_service._inference.payloads import CopyingPayload, Payload
from torchless_service._inference.queues import Job
from torchless_service._models.loaded import LoadedModule

_Answer = TypeVar("_Answer")


class Call(Job[_Answer]):
    def __init__(self, loaded: LoadedModule, method: str, payload: Payload[_Answer]) -> None:
        """Raises NotFoundError if the module has no such method."""
        self.loaded = loaded
        self.method = method
        self.meta = loaded.meta(method)
        # Only a run shows whether an interpreted method writes to state, so it is treated as if it does.
        self.mutates_state = self.meta["stateful"] or self.meta.is_interpreted
        self.seconds = [0.0] * 4
        self.rows = 0
        """Known once the call has a batch key."""
        self.batch_size = 1
        self.is_first_in_batch = True
        self._payload = payload
        self._inputs: list[torchless.Value] | None = None
        self._start = perf_counter()
        self._stage_start = self._start
        self._stage = QUEUE

    @classmethod
    def run_batch(cls, jobs: Sequence[Self], stop: torchless.Stop) -> Sequence[_Answer | Exception]:
        """Several calls come here only if they have the same batch key. One whose data is refused fails alone."""
        first = jobs[0]
        if len(jobs) == 1:
            return [first.run_alone(stop)]
        for call in jobs:
            call._begin(RUN)
        results = first.loaded.run_batch(first.method, [call.decode() for call in jobs], stop)
        # When a joined run fails, its calls are run again one by one.
        were_joined = not any(isinstance(result, torchless.Error) for result in results)
        for call in jobs:
            call._begin(QUEUE)  # it waits for the others to be encoded
            if were_joined:
                call.batch_size = len(jobs)
                call.is_first_in_batch = call is first
        return [call._encode_or_fail(result, stop) for call, result in zip(jobs, results, strict=True)]

    @property
    def is_decoded(self) -> bool:
        return self._inputs is not None

    def decode(self, stop: torchless.Stop | None = None) -> list[torchless.Value]:
        """Returns the inputs, which are decoded only the first time."""
        if self._inputs is None:
            self._begin(DECODE)
            payload = self._payload
            memory = self.loaded.memory
            nbytes = payload.decoding_bytes() if not payload.is_small and isinstance(payload, CopyingPayload) else 0
            if nbytes > 8 * memory.budget.negligible_bytes:
                with memory.reserve_decoding(nbytes, stop):
                    self._inputs = payload.decode(self.meta)
            else:
                self._inputs = payload.decode(self.meta)
            self._begin(QUEUE)
        return self._inputs

    def run_alone(self, stop: torchless.Stop | None) -> _Answer:
        inputs = self.decode(stop)
        self._begin(RUN)
        if self.mutates_state:
            return self._run_on_state(inputs, stop)
        return self._encode(self.loaded.run(self.method, *inputs, stop=stop), stop)

    def wait_again(self) -> None:
        """It could not run on the event loop after all."""
        self._begin(QUEUE)

    def report(self, succeeded: bool) -> CallReport:
        """A call that has failed or was given up ends in whichever stage it had reached."""
        seconds = self.seconds
        if not succeeded:
            seconds = list(seconds)
            seconds[self._stage] += perf_counter() - self._stage_start
        series = self.loaded.program.series
        batch = self.batch_size, self.is_first_in_batch
        return CallReport(series, self.method, self._start, seconds, self._payload.is_small, succeeded, *batch)

    def has_revealed_state(self) -> bool:
        """Whether a run has shown the method to write to state, though its metadata here still says otherwise."""
        return not self.meta["stateful"] and self.loaded.module.method_meta(self.method)["stateful"]

    def _run_on_state(self, inputs: list[torchless.Value], stop: torchless.Stop | None) -> _Answer:
        """Encodes the outputs and claims the state before the run is committed, since either may refuse the call."""
        answers: list[_Answer] = []

        def encode_and_claim(outputs: list[torchless.Value]) -> None:
            answers.append(self._encode(outputs, stop))
            if self.has_revealed_state():
                self.loaded.claim_state()

        self.loaded.run(self.method, *inputs, stop=stop, check=encode_and_claim)
        return answers[0]

    def _encode(self, outputs: list[torchless.Value], stop: torchless.Stop | None) -> _Answer:
        """Without `stop` this is the event loop, where only small answers are made."""
        self._begin(ENCODE)
        payload = self._payload
        memory = self.loaded.memory
        nbytes = sum(value.nbytes for value in outputs if isinstance(value, np.ndarray)) if stop else 0
        if nbytes > memory.budget.negligible_bytes and isinstance(payload, CopyingPayload):
            with memory.reserve_answer(nbytes, payload.encoded_bytes(outputs, self.meta), stop):
                answer = payload.encode(outputs, self.meta)
        else:
            answer = payload.encode(outputs, self.meta)
        self._begin(QUEUE)
        return answer

    def _encode_or_fail(
        self, result: list[torchless.Value] | torchless.Error, stop: torchless.Stop
    ) -> _Answer | torchless.Error:
        if isinstance(result, torchless.Error):
            return result
        try:
            return self._encode(result, stop)
        except torchless.Error as error:
            return error

    def _begin(self, stage: int) -> None:
        now = perf_counter()
        self.seconds[self._stage] += now - self._stage_start
        self._stage = stage
        self._stage_start = now
