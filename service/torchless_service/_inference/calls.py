"""The stages of one call: decoding, running and encoding, alone or in a batch."""

from collections.abc import Sequence
from time import perf_counter
from typing import Self, TypeVar

import torchless
from torchless_service._inference.payloads import Payload
from torchless_service._inference.scheduler import Job
from torchless_service._models.loaded import LoadedModule

_Answer = TypeVar("_Answer")

# Indices of `Call.seconds`, in the order of the metrics' STAGES.
QUEUE, DECODE, RUN, ENCODE = range(4)


class Call(Job[_Answer]):
    def __init__(self, loaded: LoadedModule, method: str, payload: Payload[_Answer]) -> None:
        """Raises NotFoundError if the module has no such method."""
        self.loaded = loaded
        self.method = method
        self.meta = loaded.meta(method)
        # Only a run shows whether an interpreted method writes to state, so it is treated as if it does.
        self.mutates_state = self.meta["stateful"] or self.meta.is_interpreted
        self.seconds = [0.0] * 4
        self.batch_size = 1
        self.is_first_in_batch = True
        self._payload = payload
        self._inputs: list[torchless.Value] | None = None
        self._stage_start = perf_counter()

    @classmethod
    def run_batch(cls, jobs: Sequence[Self], stop: torchless.Stop) -> Sequence[_Answer | Exception]:
        """A call that cannot be decoded, or whose inputs are refused, fails alone."""
        first = jobs[0]
        if len(jobs) == 1:
            first._end_stage(QUEUE)
            return [first.run_alone(stop)]
        outcomes: dict[Self, _Answer | Exception] = {}
        inputs: dict[Self, list[torchless.Value]] = {}
        for call in jobs:
            call._end_stage(QUEUE)
            try:
                inputs[call] = call.decode()
            except torchless.Error as error:
                outcomes[call] = error
        loaded = first.loaded
        start = perf_counter()
        results = loaded.module.run_batch(first.method, list(inputs.values()), max_rows=loaded.max_batch, stop=stop)
        run_seconds = perf_counter() - start
        for index, (call, result) in enumerate(zip(inputs, results, strict=True)):
            call.seconds[RUN] = run_seconds
            call.batch_size = len(inputs)
            call.is_first_in_batch = index == 0
            call._stage_start = perf_counter()
            outcomes[call] = result if isinstance(result, torchless.Error) else call._encode(result)
        return [outcomes[call] for call in jobs]

    def decode(self) -> list[torchless.Value]:
        """Returns the inputs, which are decoded only the first time."""
        if self._inputs is None:
            self._inputs = self._payload.decode(self.meta)
            self._end_stage(DECODE)
        return self._inputs

    def run_alone(self, stop: torchless.Stop | None) -> _Answer:
        if self.meta.is_interpreted:
            return self._run_interpreted(stop)
        outputs = self.loaded.module.run(self.method, *self.decode(), stop=stop)
        self._end_stage(RUN)
        return self._encode(outputs)

    def has_revealed_state(self) -> bool:
        """Whether a run has shown the method to write to state, though its metadata here still says otherwise."""
        return not self.meta["stateful"] and self.loaded.module.method_meta(self.method)["stateful"]

    def _run_interpreted(self, stop: torchless.Stop | None) -> _Answer:
        """Encodes the outputs and claims the state before the run is committed, since either may refuse the call."""
        answers: list[_Answer] = []

        def encode_and_claim(outputs: list[torchless.Value]) -> None:
            self._end_stage(RUN)
            answers.append(self._encode(outputs))
            if self.has_revealed_state():
                self.loaded.claim_state()

        self.loaded.module.run(self.method, *self.decode(), stop=stop, check=encode_and_claim)
        return answers[0]

    def _encode(self, outputs: list[torchless.Value]) -> _Answer:
        answer = self._payload.encode(outputs, self.meta)
        self._end_stage(ENCODE)
        return answer

    def _end_stage(self, stage: int) -> None:
        now = perf_counter()
        self.seconds[stage] = now - self._stage_start
        self._stage_start = now
