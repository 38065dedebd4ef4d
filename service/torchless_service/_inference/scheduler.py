"""The queue of work for threads: bounded, with a deadline, and forgetful of clients that leave."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

import torchless
from torchless_service._errors import BusyError, DeadlineError, DepartedError, drop_frames

_Result = TypeVar("_Result")

_THREADS = 32
_WATCH_AFTER_S = 0.05  # most calls are over by then, and never pay for a task that watches their connection


class Job(Generic[_Result]):
    """Work for a thread. If it is `decisive`, it changes state, so once started it is waited for even when stopped."""

    def __init__(self, work: Callable[[torchless.Stop], _Result], decisive: bool = False) -> None:
        self.work, self.decisive = work, decisive

    @classmethod
    def perform(cls, jobs: Sequence[Self], stop: torchless.Stop) -> Sequence[_Result | Exception]:
        return [job.work(stop) for job in jobs]


class Lane:
    """Jobs that wait in order. `width` threads serve it, and each takes up to `batch` jobs at once."""

    def __init__(self, width: int, batch: int = 1) -> None:
        self.width, self.batch = width, batch
        self.waiting: deque[_Ticket] = deque()
        self.running = 0


class _Ticket:
    def __init__(self, job: Job[Any], lane: Lane) -> None:
        self.job, self.lane = job, lane
        self.answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.given_up: Exception | None = None
        self.watcher: asyncio.Task[None] | None = None
        self.started: tuple[list[_Ticket], torchless.Stop] | None = None


class Scheduler:
    """Used only on the event loop."""

    def __init__(self, max_queue: int, timeout_s: float) -> None:
        self.queued = 0
        self._max_queue, self._timeout_s = max_queue, timeout_s
        self._threads = ThreadPoolExecutor(_THREADS, "call")
        self._running = 0
        self._lanes: dict[Lane, None] = {}
        """Those with jobs waiting, in the order in which they get a thread."""
        self._tickets: set[_Ticket] = set()
        self._closed = False

    async def run(self, lane: Lane, job: Job[_Result], departure: Callable[[], Awaitable[None]]) -> _Result:
        """`departure` returns when the client has left. Raises BusyError, DeadlineError or DepartedError."""
        if self._closed:
            raise BusyError("the server is shutting down")
        if self.queued >= self._max_queue and not self._has_room(lane):
            raise BusyError(f"{self.queued} calls are waiting, which is the limit (--max-queue); try again soon")
        ticket, loop = _Ticket(job, lane), asyncio.get_running_loop()
        self._tickets.add(ticket)
        lane.waiting.append(ticket)
        self._lanes[lane] = None
        self.queued += 1
        self._dispatch(lane)
        delay = min(_WATCH_AFTER_S, self._timeout_s)
        timer = loop.call_later(delay, self._watch, ticket, departure, self._timeout_s - delay)
        try:
            result: _Result = await ticket.answer
        except asyncio.CancelledError:
            self._give_up(ticket, DepartedError("the request was cancelled"))
            raise
        finally:
            timer.cancel()
            self._tickets.remove(ticket)
            if ticket.watcher:
                ticket.watcher.cancel()
                ticket.watcher = None  # its CancelledError holds the ticket, and with it the answer
        return result

    async def settled(self, timeout_s: float) -> None:
        """Returns when the jobs that are here now have been answered, or the time is up."""
        if self._tickets:
            await asyncio.wait([ticket.answer for ticket in self._tickets], timeout=timeout_s)

    def close(self) -> None:
        self._closed = True
        for ticket in list(self._tickets):
            self._give_up(ticket, BusyError("the server is shutting down"))
        self._threads.shutdown(wait=False)

    def _has_room(self, lane: Lane) -> bool:
        return lane.running < lane.width and self._running < _THREADS

    def _dispatch(self, lane: Lane) -> None:
        while lane.waiting and self._has_room(lane):
            tickets = [lane.waiting.popleft() for _ in range(min(lane.batch, len(lane.waiting)))]
            self.queued -= len(tickets)
            lane.running, self._running = lane.running + 1, self._running + 1
            stop = torchless.Stop()
            for ticket in tickets:
                ticket.started = tickets, stop
            self._threads.submit(self._perform, tickets, stop, asyncio.get_running_loop())
        if not lane.waiting:
            self._lanes.pop(lane, None)

    def _perform(self, tickets: list[_Ticket], stop: torchless.Stop, loop: asyncio.AbstractEventLoop) -> None:
        try:
            outcomes = tickets[0].job.perform([ticket.job for ticket in tickets], stop)
        except Exception as error:
            outcomes = [error] * len(tickets)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._finish, tickets, outcomes)

    def _finish(self, tickets: list[_Ticket], outcomes: Sequence[object]) -> None:
        lane = tickets[0].lane
        lane.running, self._running = lane.running - 1, self._running - 1
        for ticket, outcome in zip(tickets, outcomes, strict=True):
            ticket.started = None
            if ticket.given_up and isinstance(outcome, Exception):
                drop_frames(outcome)
            if ticket.answer.done():
                continue
            if isinstance(outcome, Exception):
                ticket.answer.set_exception(ticket.given_up or outcome)
            else:
                ticket.answer.set_result(outcome)
        if lane in self._lanes:
            self._lanes[lane] = self._lanes.pop(lane)  # it has had a turn, so the others go first
        for waiting in list(self._lanes):
            self._dispatch(waiting)

    def _watch(self, ticket: _Ticket, departure: Callable[[], Awaitable[None]], seconds: float) -> None:
        async def watch() -> None:
            try:
                async with asyncio.timeout(seconds):
                    await departure()
            except TimeoutError:
                limit = f"{self._timeout_s:g} s (--call-timeout)"
                self._give_up(ticket, DeadlineError(f"the call was not done within {limit}, and was stopped"))
            else:
                self._give_up(ticket, DepartedError("the client left"))

        ticket.watcher = asyncio.create_task(watch())

    def _give_up(self, ticket: _Ticket, reason: Exception) -> None:
        ticket.given_up = reason
        if ticket.started:
            company, stop = ticket.started
            if all(other.given_up for other in company):
                stop.set()
            if ticket.job.decisive:
                return
        elif ticket in ticket.lane.waiting:
            ticket.lane.waiting.remove(ticket)
            self.queued -= 1
            if not ticket.lane.waiting:
                del self._lanes[ticket.lane]
        if not ticket.answer.done():
            ticket.answer.set_exception(reason)
