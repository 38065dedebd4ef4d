"""`infer`, through which every transport calls a method."""

import asyncio
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

import torchless
from torchless_service._host.metrics import Metrics
from torchless_service._host.reports import ENCODE, RUN, CallReport
from torchless_service._inference.calls import Call
from torchless_service._inference.payloads import Payload
from torchless_service._inference.queues import Job, Queue, RequestContext, Share
from torchless_service._inference.scheduler import Scheduler
from torchless_service._inference.served import ServedMethod, ServedModule
from torchless_service._models.handles import Versions
from torchless_service._models.loaded import LoadedModule, Program
from torchless_service._models.memory.account import WouldWaitError
from torchless_service._models.registry import Registry

_Answer = TypeVar("_Answer")

_MAX_REPORTS = 128  # a handler may make any number of calls


@dataclass(slots=True)
class Result(Generic[_Answer]):
    answer: _Answer
    seconds: list[float]
    """The time in each of STAGES."""
    batch_size: int


class Inference:
    """Used only on the event loop."""

    def __init__(self, registry: Registry, scheduler: Scheduler, metrics: Metrics) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._metrics = metrics
        self._served: weakref.WeakKeyDictionary[LoadedModule, ServedModule] = weakref.WeakKeyDictionary()
        self._shares: weakref.WeakKeyDictionary[Program, Share] = weakref.WeakKeyDictionary()

    async def choose(
        self, handle: str, context: RequestContext, choose: Callable[[Versions], int] = Versions.draw_unless_stateful
    ) -> LoadedModule:
        """The module for a call: that of the version which the request pins, or else of one drawn by the traffic.

        The caller uses it before it next awaits, and then to the call's end, even if it is replaced meanwhile.
        """
        loaded = await self._registry.find(handle, context.pinned_version(), choose)
        context.version = loaded.program.version
        return loaded

    async def infer(
        self, loaded: LoadedModule, method: str, payload: Payload[_Answer], context: RequestContext
    ) -> Result[_Answer]:
        """Queues, batches, runs and times one call.

        A stateless method of fixed cost runs on the event loop, for inputs of shapes that it has already been fast on.
        """
        with loaded:
            call = Call(loaded, method, payload)
            served = self.served(loaded).methods[method]
            shapes = None
            try:
                if payload.is_small:
                    inputs = call.decode()
                    if call.meta["fixed_cost"] and not call.mutates_state:
                        shapes = _shapes_of(inputs)
                is_fast = shapes in served.fast_shapes
                if is_fast:
                    try:
                        answer = call.run_alone(stop=None)
                    except WouldWaitError:
                        is_fast = False
                        call.wait_again()
                if not is_fast:
                    answer = await self._run_on_thread(call, context)
            except (torchless.Error, asyncio.CancelledError):
                served.statistics.failed += 1
                self.note(call.report(succeeded=False), context)
                raise
        seconds = call.seconds
        if shapes is not None:
            served.note_cost(shapes, seconds[RUN] + seconds[ENCODE])
        served.statistics.count_success(seconds, call.is_first_in_batch)
        self.note(call.report(succeeded=True), context)
        return Result(answer, seconds, call.batch_size)

    def note(self, report: CallReport, context: RequestContext) -> None:
        """Counts a call that has ended, and leaves its report for the request's log and trace."""
        self._metrics.count_call(report)
        if len(context.reports) < _MAX_REPORTS:
            context.reports += (report,)

    def served(self, loaded: LoadedModule) -> ServedModule:
        """The module's queues and statistics, which last as long as it does."""
        try:
            return self._served[loaded]
        except KeyError:
            share = self._shares.setdefault(loaded.program, Share())
            return self._served.setdefault(loaded, ServedModule(loaded, share))

    def share_of(self, handle: str) -> Share | None:
        """The share of the handle's program, if that is loaded."""
        loaded = self._registry.peek(handle)
        return self.served(loaded).share if loaded else None

    async def _run_on_thread(self, call: Call[_Answer], context: RequestContext) -> _Answer:
        module = self.served(call.loaded)
        method = module.methods[call.method]
        if call.meta["stateful"]:
            call.loaded.claim_state()
        queue = method.queue
        if method.max_rows > 1:
            if not call.is_decoded:
                await self._scheduler.run(module.utility_queue, Job(call.decode), context)
            queue = _queue_by_inputs(call, method)
        try:
            return await self._scheduler.run(queue, call, context)
        finally:
            if call.meta.is_interpreted and call.has_revealed_state():
                call.meta["stateful"] = True
                method.queue = module.state_queue


def _queue_by_inputs(call: Call[Any], method: ServedMethod) -> Queue:
    """Calls wait together only if they can be joined, so that none waits for another that it could run beside."""
    inputs = call.decode()
    key = call.loaded.module.batch_key(call.method, inputs)
    if key is None:
        return method.queue
    call.rows = next(len(value) for value in inputs if isinstance(value, np.ndarray))
    return method.batch_queue(key) if call.rows < method.max_rows else method.queue


def _shapes_of(inputs: list[torchless.Value]) -> Hashable:
    """A scalar stands for itself, since the cost of a call may depend on its value."""
    return tuple([value.shape if isinstance(value, np.ndarray) else value for value in inputs])
