"""Runs handlers under the scheduler's queues and deadlines."""

import asyncio
import itertools
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from time import perf_counter
from typing import TypeVar

import torchless
from torchless_service._errors import BusyError
from torchless_service._host.reports import STAGES, CallReport
from torchless_service._host.series import Series
from torchless_service._inference.infer import Inference
from torchless_service._inference.queues import THREADS_PER_PROGRAM, Job, Queue, RequestContext, Share
from torchless_service._inference.scheduler import Scheduler
from torchless_service._tasks.handlers.plugins import Function
from torchless_service._tasks.handlers.request import Modules, Request
from torchless_service._tasks.tasks import Tasks

_Answer = TypeVar("_Answer")

# A handler mostly waits for modules, and with more threads than they have, it gives them calls to batch.
THREADS = 2 * THREADS_PER_PROGRAM
_CHECK_FOR_EXIT_S = 0.2


class Handlers:
    """Used only on the event loop. Each handler has a share of the server, as a program does."""

    def __init__(
        self,
        functions: Mapping[str, Function],
        scheduler: Scheduler,
        inference: Inference,
        tasks: Tasks,
    ) -> None:
        self.queues = {name: Queue(Share(THREADS), THREADS) for name in functions}
        self._functions = functions
        self._scheduler = scheduler
        self._inference = inference
        self._tasks = tasks

    async def call(
        self,
        name: str,
        request_with: Callable[[Modules], Request],
        encode: Callable[[object], _Answer],
        context: RequestContext,
    ) -> _Answer:
        """Makes the request, calls the handler and encodes what it returns, all off the event loop."""
        modules = Modules(self._inference, self._tasks)
        loop = asyncio.get_running_loop()
        times = [perf_counter()]

        def work(_: torchless.Stop) -> _Answer:
            times.append(perf_counter())
            modules.deadline = context.deadline
            request = request_with(modules)
            times.append(perf_counter())
            returned = _call(self._functions[name], request, loop)
            times.append(perf_counter())
            answer = encode(returned)
            times.append(perf_counter())
            return answer

        succeeded = False
        try:
            answer = await self._scheduler.run(self.queues[name], Job(work), context)
            succeeded = True
        finally:
            modules.ended.set()
            marks = [*times, *[perf_counter()] * len(STAGES)][: len(STAGES) + 1]  # a failure ends the stages early
            seconds = [end - start for start, end in itertools.pairwise(marks)]
            report = CallReport(Series(name), "handler", times[0], seconds, False, succeeded, 1, False)
            context.reports = modules.reports
            self._inference.note(report, context)
        return answer


def _call(function: Function, request: Request, loop: asyncio.AbstractEventLoop) -> object:
    """Calls it on a daemon thread and waits, so that a handler that never returns cannot keep the process alive."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(function(request))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="handler", daemon=True).start()
    while not wait([outcome], _CHECK_FOR_EXIT_S).done:
        if loop.is_closed():
            raise BusyError("the server has shut down")
    error = outcome.exception()
    if isinstance(error, StopIteration) or not isinstance(error, Exception | None):
        # The scheduler cannot pass these on, such as the SystemExit of `sys.exit`, and would never answer.
        raise RuntimeError(f"the handler raised {type(error).__name__}") from error
    return outcome.result()
