"""What inference keeps for each loaded module: the queue of each method, and what its calls have cost."""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torchless
from torchless_service._host.reports import STAGES
from torchless_service._inference.calls import Call
from torchless_service._inference.queues import Queue, Share
from torchless_service._models.loaded import LoadedModule

# A call that takes less than this costs less than handing it to a thread.
_FAST_S = 300e-6
_NO_LONGER_FAST_S = 2e-3
_MAX_FAST_SHAPES = 256


@dataclass
class Statistics:
    succeeded: int = 0
    failed: int = 0
    batches: int = 0
    seconds: list[float] = field(default_factory=lambda: [0.0] * len(STAGES))
    """The total time in each stage."""

    def count_success(self, seconds: list[float], is_first_in_batch: bool) -> None:
        self.succeeded += 1
        self.batches += is_first_in_batch
        self.seconds = [*map(operator.add, self.seconds, seconds)]


@dataclass
class ServedMethod:
    queue: Queue
    """For the calls that run alone."""
    max_rows: int = 1
    """The most that a batch may have."""
    statistics: Statistics = field(default_factory=Statistics)
    fast_shapes: set[Hashable] = field(default_factory=set)
    """The shapes of inputs for which a call has been fast enough to run on the event loop."""
    _batch_queues: WeakValueDictionary[Hashable, Queue] = field(default_factory=WeakValueDictionary)

    def batch_queue(self, key: Hashable) -> Queue:
        """The queue of the calls with this batch key. One batch runs at a time, and the next is what came meanwhile."""
        queue = self._batch_queues.get(key)
        if queue is None:
            queue = Queue(self.queue.share, concurrency=1, choose=functools.partial(_oldest_that_fit, self.max_rows))
            self._batch_queues[key] = queue
        return queue

    def note_cost(self, shapes: Hashable, seconds: float) -> None:
        if seconds > _NO_LONGER_FAST_S:
            self.fast_shapes.discard(shapes)
        elif seconds < _FAST_S and len(self.fast_shapes) < _MAX_FAST_SHAPES:
            self.fast_shapes.add(shapes)


class ServedModule:
    """It holds no reference to its `LoadedModule`, so that the two are freed together."""

    def __init__(self, loaded: LoadedModule, share: Share) -> None:
        self.share = share
        self.state_queue = Queue(share, concurrency=1)
        """Everything that uses the module's state waits here, and so runs in order."""
        self.utility_queue = Queue(share, concurrency=share.threads // 2)
        """Decoding, stepping, verifying and the like wait here, so that they leave threads for calls."""
        self.methods = {name: self._served(meta, loaded) for name, meta in loaded.methods.items()}

    def _served(self, meta: torchless.MethodMeta, loaded: LoadedModule) -> ServedMethod:
        if meta["stateful"]:
            return ServedMethod(self.state_queue)
        queue = Queue(self.share, concurrency=self.share.threads)
        if not meta["batchable"]:
            return ServedMethod(queue)
        bounds = [spec["max_shape"][0] for spec in meta["inputs"] if spec.get("max_shape")]
        return ServedMethod(queue, max_rows=min([loaded.max_batch, *filter(None, bounds)]))


def _oldest_that_fit(max_rows: int, waiting: Sequence[Call[Any]]) -> list[Call[Any]]:
    totals = itertools.accumulate(call.rows for call in waiting)
    return [call for call, total in zip(waiting, totals, strict=True) if total <= max_rows]
