"""Runs jobs on threads. Its queues are bounded, each request has a deadline, and a job stops when its client leaves."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torchless
from torchless_service._errors import BusyError, DeadlineError, DisconnectedError, drop_frames
from torchless_service._inference.queues import THREADS_PER_PROGRAM, UNFINISHED, Job, Queue, RequestContext

_Result = TypeVar("_Result")

# Once this many threads are busy, a program gets another only if it has none.
_BUSY_THREADS = max(32, 2 * THREADS_PER_PROGRAM)
_MOST_THREADS = 1024
_WATCH_AFTER_S = 0.05  # most calls are over by then, and never pay for a task that watches their connection


class _Ticket:
    """One request's jobs, from when they are queued until the request is answered."""

    def __init__(self, jobs: Sequence[Job[Any]], queue: Queue) -> None:
        self.jobs = jobs
        self.queue = queue
        self.waiting = len(jobs)
        self.batches: dict[int, _Batch] = {}
        """The batch of each job that is running, by the job's id."""
        self.results: dict[int, object] = {}
        """By the job's id."""
        self.answer: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        self.cancel_reason: Exception | None = None
        self.watcher: asyncio.Task[None] | None = None


class _Batch(NamedTuple):
    jobs: Sequence[Job[Any]]
    tickets: list[_Ticket]
    """The ticket of each job."""
    stop: torchless.Stop


class Scheduler:
    """Used only on the event loop."""

    def __init__(self, max_queue: int, timeout_s: float) -> None:
        self.queued = 0
        self._max_queue = max_queue
        self._timeout_s = timeout_s
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "call")
        self._running = 0
        self._backlogged: dict[Queue, None] = {}
        """The queues that have jobs waiting, in the order in which they get a thread."""
        self._tickets: set[_Ticket] = set()
        self._ticket_of: dict[int, _Ticket] = {}
        """For each waiting job, by its id."""
        self._closed = False

    async def run(self, queue: Queue, job: Job[_Result], context: RequestContext) -> _Result:
        """Raises what the job does, or BusyError, DeadlineError or DisconnectedError."""
        [result] = await self.run_all(queue, [job], context)
        return result

    async def run_all(self, queue: Queue, jobs: Sequence[Job[_Result]], context: RequestContext) -> list[_Result]:
        """Runs jobs that count as one call. The first that fails ends the others, and its error is raised."""
        if not jobs:
            return []
        now = time.monotonic()
        if context.deadline is None:
            context.deadline = now + self._timeout_s
        seconds_left = context.deadline - now
        self._admit(queue, context, seconds_left)
        ticket = self._enqueue(queue, jobs)
        delay_s = min(_WATCH_AFTER_S, seconds_left)
        timer = asyncio.get_running_loop().call_later(delay_s, self._watch, ticket, context, seconds_left - delay_s)
        try:
            return await ticket.answer
        except asyncio.CancelledError:
            self._cancel(ticket, DisconnectedError("the request was cancelled"))
            raise
        finally:
            timer.cancel()
            self._tickets.remove(ticket)
            if ticket.watcher:
                ticket.watcher.cancel()
                ticket.watcher = None  # its CancelledError holds the ticket, and with it the answer

    async def drain(self, timeout_s: float) -> None:
        """Returns when the jobs that are here now have been answered, or the time is up."""
        if self._tickets:
            await asyncio.wait([ticket.answer for ticket in self._tickets], timeout=timeout_s)

    def close(self) -> None:
        self._closed = True
        for ticket in list(self._tickets):
            self._cancel(ticket, BusyError("the server is shutting down"))
        self._threads.shutdown(wait=False)

    def _admit(self, queue: Queue, context: RequestContext, seconds_left: float) -> None:
        if self._closed:
            raise BusyError("the server is shutting down")
        if seconds_left <= 0:
            raise self._too_late()
        queued = queue.share.queued
        if queued >= self._max_queue and not self._has_free_thread(queue):
            raise BusyError(f"{queued} calls are waiting, which is the limit (--max-queue); try again soon")
        context.count_under(queue.share)

    def _enqueue(self, queue: Queue, jobs: Sequence[Job[Any]]) -> _Ticket:
        ticket = _Ticket(jobs, queue)
        self._tickets.add(ticket)
        for job in jobs:
            self._ticket_of[id(job)] = ticket
        queue.waiting.extend(jobs)
        queue.share.queued += 1
        self.queued += 1
        self._backlogged[queue] = None
        self._dispatch(queue)
        return ticket

    def _dequeue(self, job: Job[Any]) -> _Ticket:
        ticket = self._ticket_of.pop(id(job))
        ticket.waiting -= 1
        if not ticket.waiting:
            ticket.queue.share.queued -= 1
            self.queued -= 1
        return ticket

    def _has_free_thread(self, queue: Queue) -> bool:
        share = queue.share
        if queue.running >= queue.concurrency or share.running >= share.threads:
            return False
        return self._running < _BUSY_THREADS or not share.running

    def _dispatch(self, queue: Queue) -> None:
        while queue.waiting and self._has_free_thread(queue):
            jobs = queue.take()
            batch = _Batch(jobs, [self._dequeue(job) for job in jobs], torchless.Stop())
            for job, ticket in zip(jobs, batch.tickets, strict=True):
                ticket.batches[id(job)] = batch
            self._count_running(queue, 1)
            self._threads.submit(self._run_in_thread, batch, asyncio.get_running_loop())
        if not queue.waiting:
            self._backlogged.pop(queue, None)

    def _count_running(self, queue: Queue, change: int) -> None:
        queue.running += change
        queue.share.running += change
        self._running += change

    def _run_in_thread(self, batch: _Batch, loop: asyncio.AbstractEventLoop) -> None:
        try:
            outcomes = batch.jobs[0].run_batch(batch.jobs, batch.stop)
        except Exception as error:
            outcomes = [error] * len(batch.jobs)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._finish, batch, outcomes)

    def _finish(self, batch: _Batch, outcomes: Sequence[object]) -> None:
        queue = batch.tickets[0].queue
        self._count_running(queue, -1)
        unfinished = []
        for job, ticket, outcome in zip(batch.jobs, batch.tickets, outcomes, strict=True):
            del ticket.batches[id(job)]
            if outcome is UNFINISHED:
                unfinished.append((ticket, job))
            else:
                self._record(ticket, job, outcome)
        for ticket, job in reversed(unfinished):
            self._requeue(ticket, job)
        if queue in self._backlogged:
            self._backlogged[queue] = self._backlogged.pop(queue)  # it has had a turn, so the others go first
        for backlogged in list(self._backlogged):
            self._dispatch(backlogged)

    def _requeue(self, ticket: _Ticket, job: Job[Any]) -> None:
        if ticket.cancel_reason:
            self._cancel(ticket, ticket.cancel_reason)
            return
        if not ticket.waiting:
            ticket.queue.share.queued += 1
            self.queued += 1
        ticket.waiting += 1
        self._ticket_of[id(job)] = ticket
        ticket.queue.waiting.appendleft(job)
        self._backlogged[ticket.queue] = None

    def _record(self, ticket: _Ticket, job: Job[Any], outcome: object) -> None:
        if isinstance(outcome, Exception):
            if ticket.cancel_reason and ticket.cancel_reason is not outcome:
                drop_frames(outcome)
            self._cancel(ticket, ticket.cancel_reason or outcome)
        elif not ticket.answer.done():
            ticket.results[id(job)] = outcome
            if len(ticket.results) == len(ticket.jobs):
                ticket.answer.set_result([ticket.results[id(each)] for each in ticket.jobs])
            elif ticket.cancel_reason:
                self._cancel(ticket, ticket.cancel_reason)

    def _watch(self, ticket: _Ticket, context: RequestContext, seconds_left: float) -> None:
        """Starts a task that cancels the request when its deadline passes or its client leaves."""

        async def watch() -> None:
            try:
                async with asyncio.timeout(seconds_left):
                    await context.wait_for_disconnect()
            except TimeoutError:
                self._cancel(ticket, self._too_late())
            else:
                self._cancel(ticket, DisconnectedError("the client left"))

        ticket.watcher = asyncio.create_task(watch())

    def _too_late(self) -> DeadlineError:
        return DeadlineError(f"the call was not done within {self._timeout_s:g} s (--call-timeout), and was stopped")

    def _cancel(self, ticket: _Ticket, reason: Exception) -> None:
        """Drops the request's waiting jobs, and stops each batch that no other request needs."""
        ticket.cancel_reason = reason
        if ticket.waiting:
            waiting = [job for job in ticket.jobs if id(job) in self._ticket_of]
            ticket.queue.remove(waiting)
            for job in waiting:
                self._dequeue(job)
            if not ticket.queue.waiting:
                del self._backlogged[ticket.queue]
        for batch in ticket.batches.values():
            if all(other.cancel_reason for other in batch.tickets):
                batch.stop.set()
        if any(job.mutates_state for job in ticket.jobs if id(job) in ticket.batches):
            return
        if not ticket.answer.done():
            ticket.answer.set_exception(reason)
