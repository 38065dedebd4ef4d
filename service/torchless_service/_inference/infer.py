"""`infer`, through which every transport calls a method."""

import weakref
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

import torchless
from torchless_service._host.metrics import Metrics
from torchless_service._inference.calls import ENCODE, RUN, Call
from torchless_service._inference.payloads import Payload
from torchless_service._inference.queues import Job, Queue, RequestContext, Share
from torchless_service._inference.scheduler import Scheduler
from torchless_service._inference.served import ServedMethod, ServedModule
from torchless_service._models.loaded import LoadedModule, Program
from torchless_service._models.memory.account import WouldWaitError
from torchless_service._models.registry import Registry

_Answer = TypeVar("_Answer")

MethodChoice: TypeAlias = str | Callable[[Collection[str]], str]
"""A method's name, or a function that picks one from the names that the module has."""


@dataclass(slots=True)
class Result(Generic[_Answer]):
    answer: _Answer
    seconds: list[float]
    """The time in each of the metrics' STAGES."""
    batch_size: int


class Inference:
    """Used only on the event loop."""

    def __init__(self, registry: Registry, scheduler: Scheduler, metrics: Metrics) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._metrics = metrics
        self._served: weakref.WeakKeyDictionary[LoadedModule, ServedModule] = weakref.WeakKeyDictionary()
        self._shares: weakref.WeakKeyDictionary[Program, Share] = weakref.WeakKeyDictionary()

    async def infer(
        self, handle: str, method: MethodChoice, payload: Payload[_Answer], context: RequestContext
    ) -> Result[_Answer]:
        """Finds the module, then queues, batches, runs and times one call of it.

        The call uses one module from start to end, even if the handle is replaced meanwhile. A stateless method of
        fixed cost runs on the event loop, for inputs of shapes that it has already been fast on.
        """
        with await self._registry.find(handle) as loaded:
            name = method if isinstance(method, str) else method(loaded.methods)
            call = Call(loaded, name, payload)
            served = self.served(loaded).methods[name]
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
                if not is_fast:
                    answer = await self._run_on_thread(call, context)
            except torchless.Error:
                served.statistics.failed += 1
                raise
        seconds = call.seconds
        if shapes is not None:
            served.note_cost(shapes, seconds[RUN] + seconds[ENCODE])
        served.statistics.count_success(seconds, call.is_first_in_batch)
        self._metrics.count_call(loaded.label, name, seconds, call.batch_size if call.is_first_in_batch else 0)
        return Result(answer, seconds, call.batch_size)

    def served(self, loaded: LoadedModule) -> ServedModule:
        """The module's queues and statistics, which last as long as it does."""
        try:
            return self._served[loaded]
        except KeyError:
            share = self._shares.setdefault(loaded.program, Share())
            return self._served.setdefault(loaded, ServedModule(loaded, share))

    def share_of(self, handle: str) -> Share | None:
        """The share of the handle's program, if that is loaded."""
        loaded = self._registry.status(handle).loaded
        return self.served(loaded).share if loaded else None

    async def _run_on_thread(self, call: Call[_Answer], context: RequestContext) -> _Answer:
        module = self.served(call.loaded)
        method = module.methods[call.method]
        if call.meta["stateful"]:
            call.loaded.claim_state()
        queue = method.queue
        if method.max_rows > 1:
            if not call.is_decoded:
                await self._scheduler.run(module.utility_queue, Job(call.decode_on_thread), context)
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
