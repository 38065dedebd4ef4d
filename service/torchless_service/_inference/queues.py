"""What the scheduler is given: jobs, the queues that they wait in, and each program's share of the server."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeAlias, TypeVar

import torchless
from torchless_service._host.reports import CallReport

_Result = TypeVar("_Result")

THREADS_PER_PROGRAM = max(4, torchless.available_cpus())

UNFINISHED = object()
"""The outcome of a job that has more to do. It goes back to the head of its queue, still as the same call."""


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


class Share:
    """What one program is using of the server. Each limit holds for a share, so one program cannot starve another."""

    def __init__(self, threads: int = THREADS_PER_PROGRAM) -> None:
        self.threads = threads
        self.running = 0
        self.queued = 0
        """The number of requests that have a job waiting."""
        self.body_bytes = 0


Choose: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]
"""Is given the waiting jobs, oldest first, and returns one or more of them to run together.

It runs on the event loop, and must give every job its turn before long.
"""


class Queue:
    """Jobs that wait in order, served by up to `concurrency` threads. Without `choose`, each job runs alone."""

    def __init__(self, share: Share, concurrency: int, choose: Choose | None = None) -> None:
        self.share = share
        self.concurrency = concurrency
        self.waiting: deque[Job[Any]] = deque()
        self.running = 0
        self._choose = choose

    def take(self) -> Sequence[Job[Any]]:
        """Removes and returns the jobs that run next."""
        if self._choose is None or len(self.waiting) == 1:
            return [self.waiting.popleft()]
        chosen = self._choose(list(self.waiting))
        self.remove(chosen)
        return chosen

    def remove(self, jobs: Sequence[Job[Any]]) -> None:
        removed = set(map(id, jobs))
        self.waiting = deque([job for job in self.waiting if id(job) not in removed])


class RequestContext:
    """What a transport tells the scheduler about the request that a job serves."""

    deadline: float | None = None
    """By `time.monotonic`. The request's first job sets it, and its later jobs keep it."""
    version: int | None = None
    """The version that was chosen for it."""
    reports: tuple[CallReport, ...] = ()
    """Its calls that have ended."""

    def pinned_version(self) -> int | None:
        """The version that the request asks for. Raises InvalidArgumentError if that is no number."""
        return None

    async def wait_for_disconnect(self) -> None:
        """Returns when the client has left."""
        raise NotImplementedError

    def count_under(self, share: Share) -> None:
        """Counts the request's body as the program's. Raises BusyError if the program has no room for it."""
