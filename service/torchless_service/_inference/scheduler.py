"""Runs jobs on threads. Its queues are bounded, each job has a deadline, and a job stops when its client leaves."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import torchless
from torchless_service._errors import BusyError, DeadlineError, DisconnectedError, drop_frames

_Result = TypeVar("_Result")

_THREADS = 32
_WATCH_AFTER_S = 0.05  # most calls are over by then, and never pay for a task that watches their connection


class RequestContext(Protocol):
    """What a transport tells the scheduler about the request that a job serves."""

    async def wait_for_disconnect(self) -> None:
        """Returns when the client has left."""


class Job(Generic[_Result]):
    """Work for a thread.

    Once a job that `mutates_state` has started, its outcome is awaited even after it has been told to stop. The client
    is thus never told that a change failed when it took effect.
    """

    def __init__(self, work: Callable[[torchless.Stop], _Result], mutates_state: bool = False) -> None:
        self.work = work
        self.mutates_state = mutates_state

    @classmethod
    def run_batch(cls, jobs: Sequence[Self], stop: torchless.Stop) -> Sequence[_Result | Exception]:
        """Runs jobs that were dequeued together, and returns the outcome of each."""
        return [job.work(stop) for job in jobs]


class Queue:
    """Jobs that wait in order. Up to `concurrency` threads serve it, and each takes up to `batch_size` jobs at once."""

    def __init__(self, concurrency: int, batch_size: int = 1) -> None:
        self.concurrency = concurrency
        self.batch_size = batch_size
        self.waiting: deque[_Ticket] = deque()
        self.running = 0


class _Ticket:
    """A job, from when it is queued until it is answered."""

    def __init__(self, job: Job[Any], queue: Queue) -> None:
        self.job = job
        self.queue = queue
        self.answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.cancel_reason: Exception | None = None
        self.watcher: asyncio.Task[None] | None = None
        self.batch: _Batch | None = None
        """Set while the job is running."""


class _Batch(NamedTuple):
    tickets: list[_Ticket]
    stop: torchless.Stop


class Scheduler:
    """Used only on the event loop."""

    def __init__(self, max_queue: int, timeout_s: float) -> None:
        self.queued = 0
        self._max_queue = max_queue
        self._timeout_s = timeout_s
        self._threads = ThreadPoolExecutor(_THREADS, "call")
        self._running = 0
        self._backlogged: dict[Queue, None] = {}
        """The queues that have jobs waiting, in the order in which they get a thread."""
        self._tickets: set[_Ticket] = set()
        self._closed = False

    async def run(self, queue: Queue, job: Job[_Result], context: RequestContext) -> _Result:
        """Raises what the job does, or BusyError, DeadlineError or DisconnectedError."""
        if self._closed:
            raise BusyError("the server is shutting down")
        if self.queued >= self._max_queue and not self._has_free_thread(queue):
            raise BusyError(f"{self.queued} calls are waiting, which is the limit (--max-queue); try again soon")
        ticket = _Ticket(job, queue)
        self._tickets.add(ticket)
        queue.waiting.append(ticket)
        self._backlogged[queue] = None
        self.queued += 1
        self._dispatch(queue)
        delay_s = min(_WATCH_AFTER_S, self._timeout_s)
        timer = asyncio.get_running_loop().call_later(delay_s, self._watch, ticket, context, self._timeout_s - delay_s)
        try:
            result: _Result = await ticket.answer
        except asyncio.CancelledError:
            self._cancel(ticket, DisconnectedError("the request was cancelled"))
            raise
        finally:
            timer.cancel()
            self._tickets.remove(ticket)
            if ticket.watcher:
                ticket.watcher.cancel()
                ticket.watcher = None  # its CancelledError holds the ticket, and with it the answer
        return result

    async def drain(self, timeout_s: float) -> None:
        """Returns when the jobs that are here now have been answered, or the time is up."""
        if self._tickets:
            await asyncio.wait([ticket.answer for ticket in self._tickets], timeout=timeout_s)

    def close(self) -> None:
        self._closed = True
        for ticket in list(self._tickets):
            self._cancel(ticket, BusyError("the server is shutting down"))
        self._threads.shutdown(wait=False)

    def _has_free_thread(self, queue: Queue) -> bool:
        return queue.running < queue.concurrency and self._running < _THREADS

    def _dispatch(self, queue: Queue) -> None:
        while queue.waiting and self._has_free_thread(queue):
            tickets = [queue.waiting.popleft() for _ in range(min(queue.batch_size, len(queue.waiting)))]
            self.queued -= len(tickets)
            queue.running += 1
            self._running += 1
            batch = _Batch(tickets, torchless.Stop())
            for ticket in tickets:
                ticket.batch = batch
            self._threads.submit(self._run_in_thread, batch, asyncio.get_running_loop())
        if not queue.waiting:
            self._backlogged.pop(queue, None)

    def _run_in_thread(self, batch: _Batch, loop: asyncio.AbstractEventLoop) -> None:
        jobs = [ticket.job for ticket in batch.tickets]
        try:
            outcomes = jobs[0].run_batch(jobs, batch.stop)
        except Exception as error:
            outcomes = [error] * len(jobs)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._finish, batch.tickets, outcomes)

    def _finish(self, tickets: list[_Ticket], outcomes: Sequence[object]) -> None:
        queue = tickets[0].queue
        queue.running -= 1
        self._running -= 1
        for ticket, outcome in zip(tickets, outcomes, strict=True):
            ticket.batch = None
            if ticket.cancel_reason and isinstance(outcome, Exception):
                drop_frames(outcome)
            if ticket.answer.done():
                continue
            if isinstance(outcome, Exception):
                ticket.answer.set_exception(ticket.cancel_reason or outcome)
            else:
                ticket.answer.set_result(outcome)
        if queue in self._backlogged:
            self._backlogged[queue] = self._backlogged.pop(queue)  # it has had a turn, so the others go first
        for backlogged in list(self._backlogged):
            self._dispatch(backlogged)

    def _watch(self, ticket: _Ticket, context: RequestContext, seconds_left: float) -> None:
        """Starts a task that cancels the job when its deadline passes or its client leaves."""

        async def watch() -> None:
            try:
                async with asyncio.timeout(seconds_left):
                    await context.wait_for_disconnect()
            except TimeoutError:
                limit = f"{self._timeout_s:g} s (--call-timeout)"
                self._cancel(ticket, DeadlineError(f"the call was not done within {limit}, and was stopped"))
            else:
                self._cancel(ticket, DisconnectedError("the client left"))

        ticket.watcher = asyncio.create_task(watch())

    def _cancel(self, ticket: _Ticket, reason: Exception) -> None:
        ticket.cancel_reason = reason
        if ticket.batch:
            if all(other.cancel_reason for other in ticket.batch.tickets):
                ticket.batch.stop.set()
            if ticket.job.mutates_state:
                return
        elif ticket in ticket.queue.waiting:
            ticket.queue.waiting.remove(ticket)
            self.queued -= 1
            if not ticket.queue.waiting:
                del self._backlogged[ticket.queue]
        if not ticket.answer.done():
            ticket.answer.set_exception(reason)
