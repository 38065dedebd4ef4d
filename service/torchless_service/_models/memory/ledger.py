"""The entries of the budget. They are held weakly, so whatever is dropped without being closed stops counting too."""

import enum
import math
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import torchless


class Weights:
    """A program's weights and sessions, which its modules share. They cannot be put to sleep while they are held."""

    def __init__(self, memory: torchless.Memory) -> None:
        self.nbytes = memory.program_bytes
        self.is_awake = memory.is_awake
        self.has_state = False
        self.sleeps_with_state = False
        self.has_refused_sleep = False
        self.ran_out_at = -math.inf
        """When one of its calls last needed more room than was free."""
        self.holders: list[int] = []
        """The thread of each hold."""
        self.last_used = time.monotonic()
        self.waking = threading.Lock()
        self._modules: weakref.WeakSet[torchless.Module] = weakref.WeakSet()
        self._caches: weakref.WeakSet[Reservation] = weakref.WeakSet()
        self._lock = threading.Lock()

    @property
    def is_in_use(self) -> bool:
        return bool(self._modules)

    @property
    def is_pinned(self) -> bool:
        """A generation holds no weights between its steps, but its cache shows that it will need them again."""
        if self.has_state and not self.sleeps_with_state:
            return True
        with self._lock:
            return any(cache.nbytes and not cache.is_reclaimable for cache in self._caches)

    @property
    def is_reclaimable(self) -> bool:
        return self.is_awake and not (self.holders or self.is_pinned or self.has_refused_sleep)

    def add(self, module: torchless.Module) -> None:
        with self._lock:
            self._modules.add(module)

    def remove(self, module: torchless.Module) -> None:
        with self._lock:
            self._modules.discard(module)

    def add_cache(self, cache: "Reservation") -> None:
        with self._lock:
            self._caches.add(cache)

    def hold(self, thread: int) -> bool:
        """Returns whether they are awake. Either way, `release` must follow."""
        with self._lock:
            self.holders.append(thread)
            return self.is_awake

    def release(self, thread: int) -> None:
        self.holders.remove(thread)
        self.last_used = time.monotonic()

    def reclaim(self) -> None:
        with self._lock:
            if self.holders:
                return
            self.is_awake = False
        with suppress(StopIteration, torchless.InvalidStateError):  # it has just been closed
            module = self._any_module()
            module.sleep()
            self.has_refused_sleep = module.memory().is_awake
            self.is_awake = self.has_refused_sleep

    def catch_up(self) -> None:
        """Notices sessions that were opened without a hold, as reading a `.ptl`'s attribute may do."""
        self.has_refused_sleep = False
        with suppress(StopIteration, torchless.InvalidStateError):
            memory = self._any_module().memory()
            self.nbytes = memory.program_bytes
            if memory.is_awake and not self.waking.locked():
                self.is_awake = True

    def _any_module(self) -> torchless.Module:
        with self._lock:
            return next(iter(self._modules))


class Use(enum.Enum):
    LASTING = "state or a cache, which no one can wait out"
    CODING = "a body that is being decoded, or an answer that is being encoded"
    WAKING = "the weights of a program whose sessions are being opened"
    ARENA = "the tensors that a call is about to allocate, which onnxruntime's arena must not be denied"


class Reservation:
    """Room under the budget, until it is released or dropped. No method waits, and all are thread-safe."""

    def __init__(self, nbytes: int, use: Use = Use.LASTING, in_arena: int = 0) -> None:
        self.nbytes = nbytes
        self.in_arena = in_arena
        """How many of the bytes are a call's outputs, which are resident already."""
        self.use = use
        self.last_used = 0.0
        self._drop: Callable[[], object] | None = None
        self._is_released = False
        self._lock = threading.Lock()

    @property
    def is_reclaimable(self) -> bool:
        return self._drop is not None

    def offer(self, drop: Callable[[], object]) -> None:
        """Lets the budget take the room back. It then calls `drop`, on any thread, which must not wait for room."""
        with self._lock:
            if not self._is_released:
                self.last_used = time.monotonic()
                self._drop = drop

    def claim(self) -> bool:
        """Ends an offer. Returns False if the room has been taken."""
        with self._lock:
            self._drop = None
            return not self._is_released

    def release(self) -> None:
        with self._lock:
            self._drop = None
            self._is_released = True
            self.nbytes = 0

    def reclaim(self) -> None:
        with self._lock:
            drop = self._drop
            if drop is None:
                return
            self._drop = None
            self._is_released = True
            self.nbytes = 0
        drop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Ledger:
    """Its owner's lock guards it."""

    def __init__(self) -> None:
        self.reservations: weakref.WeakSet[Reservation] = weakref.WeakSet()
        self._weights: weakref.WeakValueDictionary[int, Weights] = weakref.WeakValueDictionary()

    def add_module(self, module: torchless.Module) -> Weights:
        memory = module.memory()
        weights = self._weights.get(memory.program_id)
        if weights is None or not weights.is_in_use:  # the id of a program that has gone may be used again
            weights = Weights(memory)
            self._weights[memory.program_id] = weights
        weights.add(module)
        return weights

    def programs(self) -> list[Weights]:
        return [weights for weights in self._weights.values() if weights.is_in_use]

    def total(self) -> int:
        awake = sum(weights.nbytes for weights in self.programs() if weights.is_awake)
        return awake + sum(reservation.nbytes for reservation in self.reservations)

    def reserved_for(self, *uses: Use) -> int:
        return sum(entry.nbytes for entry in self.reservations if entry.use in uses and not entry.is_reclaimable)

    def outside_arena(self) -> int:
        outputs = sum(entry.in_arena for entry in self.reservations if entry.nbytes)
        return self.total() - self.reserved_for(Use.ARENA) - outputs

    def lasting(self) -> int:
        """What will still be needed when the running calls have ended."""
        pinned = sum(weights.nbytes for weights in self.programs() if weights.is_awake and weights.is_pinned)
        return pinned + self.reserved_for(Use.LASTING)

    def reclaimable(self) -> list[Weights | Reservation]:
        """Least recently used first."""
        entries: list[Weights | Reservation] = [*self.programs(), *self.reservations]
        return sorted((entry for entry in entries if entry.is_reclaimable), key=lambda entry: entry.last_used)

    def is_work_running(self, apart_from: set[int]) -> bool:
        """Whether any thread but these is using memory that it will give up by itself."""
        threads = {thread for weights in self.programs() if weights.is_awake for thread in weights.holders.copy()}
        return bool(threads - apart_from or self.reserved_for(Use.CODING, Use.WAKING, Use.ARENA))
