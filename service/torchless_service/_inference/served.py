"""What inference keeps for each loaded module: the queue of each method, and what its calls have cost."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass, field

import torchless
from torchless_service._host.metrics import STAGES
from torchless_service._inference.scheduler import Queue
from torchless_service._models.loaded import LoadedModule

_CONCURRENCY = max(4, torchless.available_cpus())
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
    statistics: Statistics = field(default_factory=Statistics)
    fast_shapes: set[Hashable] = field(default_factory=set)
    """The shapes of inputs for which a call has been fast enough to run on the event loop."""

    def note_cost(self, shapes: Hashable, seconds: float) -> None:
        if seconds > _NO_LONGER_FAST_S:
            self.fast_shapes.discard(shapes)
        elif seconds < _FAST_S and len(self.fast_shapes) < _MAX_FAST_SHAPES:
            self.fast_shapes.add(shapes)


class ServedModule:
    """It holds no reference to its `LoadedModule`, so that the two are freed together."""

    def __init__(self, loaded: LoadedModule) -> None:
        self.state_queue = Queue(concurrency=1)
        """Everything that uses the module's state waits here, and so runs in order."""
        self.methods = {name: ServedMethod(self._queue_for(meta, loaded)) for name, meta in loaded.methods.items()}

    def _queue_for(self, meta: torchless.MethodMeta, loaded: LoadedModule) -> Queue:
        if meta["stateful"]:
            return self.state_queue
        if meta["batchable"] and loaded.max_batch > 1:
            # One batch runs at a time, so the next is whatever arrived meanwhile.
            return Queue(concurrency=1, batch_size=loaded.max_batch)
        return Queue(_CONCURRENCY)
