"""`Generation`, through which a route generates. A conversation is one job, which the scheduler runs in turns."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Sequence
from time import perf_counter
from typing import Any, Self

import torchless
from torchless_service._host.metrics import Metrics
from torchless_service._host.reports import GENERATE, CallReport
from torchless_service._inference.infer import Inference
from torchless_service._inference.queues import UNFINISHED, Job, Queue, RequestContext
from torchless_service._inference.scheduler import Scheduler
from torchless_service._models.handles import Versions
from torchless_service._models.loaded import LoadedModule
from torchless_service._tasks.generation.answers import Answer
from torchless_service._tasks.generation.conversation import Conversation
from torchless_service._tasks.generation.engine import Engine
from torchless_service._tasks.generation.requests import ChatRequest, CompletionRequest
from torchless_service._tasks.generation.task import TextGenerator
from torchless_service._tasks.tasks import task_of

_MAX_CONVERSATIONS = 32


class _ConversationJob(Job[Any]):
    def __init__(self, conversation: Conversation, engine: Engine, queue: Queue, has_chunks: asyncio.Event) -> None:
        self.mutates_state = False
        self.conversation = conversation
        self.start_time: float | None = None
        self.batch_size = 1
        """The most conversations that have shared a turn with it, itself included."""
        self._engine = engine
        self._queue = queue
        self._has_chunks = has_chunks
        self._loop = asyncio.get_running_loop()

    @classmethod
    def run_batch(cls, jobs: Sequence[Self], stop: torchless.Stop) -> Sequence[Any]:
        first = jobs[0]
        for job in jobs:
            job.start_time = job.start_time or perf_counter()
            job.batch_size = max(job.batch_size, len(jobs))

        def after_step() -> bool:
            """Wakes the streams, with one hop to the event loop for all. A newcomer ends the turn, so as to join."""
            events = [
                job._has_chunks for job in jobs if job.conversation.answer.chunks and not job.conversation.is_over
            ]
            if events:
                first._loop.call_soon_threadsafe(_set_all, events)
            return len(jobs) == _MAX_CONVERSATIONS or not first._queue.waiting

        conversations = [job.conversation for job in jobs]
        first._engine.run_turn(conversations, stop, after_step)
        return [each.failure or (None if each.is_over else UNFINISHED) for each in conversations]


def _set_all(events: Sequence[asyncio.Event]) -> None:
    for event in events:
        event.set()


def _oldest(waiting: Sequence[_ConversationJob]) -> Sequence[_ConversationJob]:
    return waiting[:_MAX_CONVERSATIONS]


class Generation:
    """Used only on the event loop."""

    def __init__(self, scheduler: Scheduler, inference: Inference, metrics: Metrics) -> None:
        self._scheduler = scheduler
        self._inference = inference
        self._metrics = metrics
        self._queues: weakref.WeakKeyDictionary[LoadedModule, Queue] = weakref.WeakKeyDictionary()

    async def generate(
        self, request: ChatRequest | CompletionRequest, context: RequestContext
    ) -> AsyncGenerator[bytes, None]:
        """Yields the answer's body as it grows. Closing the iterator stops the work.

        The work is a task of its own, so a reader that is slow holds neither a cache nor the module.
        """
        answer = Answer(request)
        has_chunks = asyncio.Event()
        work = asyncio.create_task(self._answer(request, answer, has_chunks, context))
        work.add_done_callback(lambda _: has_chunks.set())
        try:
            while answer.chunks or not work.done():
                if not answer.chunks:
                    await has_chunks.wait()
                has_chunks.clear()
                if answer.chunks:
                    yield answer.take()
            work.result()
        finally:
            work.cancel()
            del work  # or its error would form a cycle with this frame

    async def _answer(
        self,
        request: ChatRequest | CompletionRequest,
        answer: Answer,
        has_chunks: asyncio.Event,
        context: RequestContext,
    ) -> None:
        with await self._inference.choose(request.model, context, Versions.draw) as loaded:
            arrival = perf_counter()
            task = task_of(loaded, TextGenerator, "generate")
            served = self._inference.served(loaded)
            begin = Job(lambda _: task.begin(request, answer))
            conversation = await self._scheduler.run(served.utility_queue, begin, context)
            prepared = perf_counter()
            engine = task.engine_of(loaded)
            queue = self._queues.setdefault(loaded, Queue(served.share, concurrency=1, choose=_oldest))
            job = _ConversationJob(conversation, engine, queue, has_chunks)
            succeeded = False
            try:
                await self._scheduler.run(queue, job, context)
                succeeded = True
            finally:
                engine.leave(conversation)
                series = loaded.program.series
                if conversation.first_token_time:
                    self._metrics.count_generation(series, conversation.first_token_time - arrival, *conversation.usage)
                end = perf_counter()
                start = job.start_time or end
                seconds = [start - prepared, prepared - arrival, end - start, 0.0]
                report = CallReport(series, GENERATE, arrival, seconds, True, succeeded, job.batch_size, True)
                self._inference.note(report, context)
