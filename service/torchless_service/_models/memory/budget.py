"""Decides what fits, and makes room by putting programs to sleep and dropping idle caches."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torchless
from torchless_service._errors import BusyError
from torchless_service._host.budget_size import budget_bytes
from torchless_service._host.logs import log
from torchless_service._host.settings import MB, Settings
from torchless_service._models.memory.ledger import Ledger, Reservation, Use, Weights
from torchless_service._models.memory.process import OwnProcess, SharedProcess

PATIENCE_S = 10.0
"""How long a request waits for running calls to leave it room."""
POLL_S = 0.05

_TEND_INTERVAL_S = 0.5


class Budget:
    """One process's part of `--memory-budget-mb`. Thread-safe, but its methods may wait, so none is for the event loop.

    The ledger decides what is refused. The process's resident memory, which also has the running calls and all that the
    ledger misses, decides how much sleeps and how long a request waits.
    """

    def __init__(self, settings: Settings) -> None:
        """It is made on the event loop."""
        self.nbytes = budget_bytes(settings)
        self._unbudgeted_bytes = max(torchless.available_memory() - self.nbytes * settings.workers, 0)
        self.capacity = self.nbytes
        """What is left for modules and calls."""
        self.loop_thread = threading.get_ident()
        self.retrying = threading.Lock()
        """Calls that have run out of memory take turns, or they would starve one another."""
        self.wakes = 0
        self._uncounted_bytes = 0
        self._ledger = Ledger()
        self._process = SharedProcess()
        self._waiting: set[int] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._tender = threading.Thread(target=self._tend_until_closed, name="memory", daemon=True)

    def close(self) -> None:
        self._closed.set()
        if self._tender.is_alive():
            self._tender.join()  # an exit while it is inside onnxruntime would abort the process

    def take_process(self) -> None:
        """Counts all of this process's memory, and bounds onnxruntime's. It must come before the first load."""
        process = OwnProcess()
        self.capacity = self.nbytes - min(process.server_bytes, self.nbytes // 4)
        # Under a small budget the server's own size refuses little, but it still sends modules to sleep.
        self._uncounted_bytes = min(process.server_bytes, self.nbytes // 2) - (self.nbytes - self.capacity)
        process.bound_arena(max(self._ceiling, 1))
        self._process = process
        self._tender.start()

    @property
    def headroom(self) -> int:
        """What is kept free for the tensors of calls, as long as there is something to reclaim."""
        return self.capacity // 8

    @property
    def negligible_bytes(self) -> int:
        """Bodies and outputs up to this size fit in the headroom, even converted and on many threads at once."""
        return self.capacity // 1024

    def add_module(self, module: torchless.Module) -> Weights:
        with self._lock:
            return self._ledger.add_module(module)

    def reserve(
        self, wanted: Reservation, stop: torchless.Stop | None, deadline: float, leaving: int = 0
    ) -> Reservation:
        """Enters `wanted` in the ledger, or raises BusyError.

        `leaving` more bytes must be free or reclaimable.
        """
        thread = threading.get_ident()
        try:
            while True:
                with self._lock:
                    self._require_lasting_room(wanted.nbytes, leaving)
                    self._waiting.add(thread)
                    is_last_chance = not self._ledger.is_work_running(apart_from=self._waiting)
                    if self._admit(wanted, is_last_chance):
                        return wanted
                if is_last_chance or time.monotonic() >= deadline:
                    raise self.no_room(wanted.nbytes)
                require_not_stopped(stop)
                time.sleep(POLL_S)
        finally:
            self._waiting.discard(thread)

    def require_lasting_room(self, nbytes: int) -> None:
        with self._lock:
            self._require_lasting_room(nbytes, leaving=0)

    def clear_way(self, nbytes: int) -> tuple[Reservation, int]:
        """Frees what it can of `nbytes` for a call's tensors. Returns their reservation, and the room that there is."""
        with self._lock:
            self._give_back()
            self._reclaim(needed=0, desired=nbytes)
            self._count_against_arena()
            room = self.capacity - self._outside_arena() - self._process.arena_bytes()
            promise = Reservation(max(min(nbytes, room), 0), Use.ARENA)
            self._ledger.reservations.add(promise)
            return promise, room

    def free_up(self, nbytes: int) -> None:
        """Frees what it can of `nbytes`, and reserves nothing."""
        with self._lock:
            self._reclaim(needed=0, desired=nbytes)
            self._count_against_arena()

    def make_room_to_load(self, files: Sequence[Path]) -> None:
        """The compiler's process may only take what the server leaves of the machine, and needs the weights twice."""
        with suppress(OSError):  # the load will say what is wrong with the files
            needed = 2 * sum(file.stat().st_size for file in files)
            self.free_up(needed - self._unbudgeted_bytes)

    def largest_sleeper(self) -> int:
        with self._lock:
            return max((weights.nbytes for weights in self._ledger.programs() if not weights.is_pinned), default=0)

    def is_any_call_running(self) -> bool:
        with self._lock:
            return self._ledger.is_work_running(apart_from=self._waiting)

    def give_back(self) -> None:
        with self._lock:
            self._give_back()

    def no_room(self, nbytes: int) -> BusyError:
        reason = f"state and running calls leave no room for {nbytes / MB:,.1f} MB (--memory-budget-mb)"
        return BusyError(f"{reason}; try again soon, or delete a clone or a module", torchless.TooLargeError.code)

    def too_large(self, what: str) -> torchless.TooLargeError:
        limit = f"the memory budget has {self.capacity / MB:,.1f} MB for modules and calls (--memory-budget-mb)"
        return torchless.TooLargeError(f"{what}, and {limit}")

    @property
    def _ceiling(self) -> int:
        """What is measured may pass the capacity by a little, so that small calls go on beside one that fills it."""
        return self.capacity + self.capacity // 16

    def _tend_until_closed(self) -> None:
        while not self._closed.wait(_TEND_INTERVAL_S):
            try:
                with self._lock:
                    self._tend()
            except Exception as error:
                log("The memory budget's upkeep failed, and will be tried again", logging.ERROR, error)

    def _tend(self) -> None:
        """Gives memory back after a peak, and catches up with what has grown or woken without asking."""
        programs = self._ledger.programs()
        for weights in programs:
            weights.catch_up()
        recently = time.monotonic() - _TEND_INTERVAL_S
        is_busy = any(weights.holders or weights.last_used > recently for weights in programs)
        if self._process.has_passed_a_peak(self._ledger.total(), is_busy):
            self._give_back()
        self._reclaim(needed=0, desired=0)
        self._count_against_arena()

    def _admit(self, wanted: Reservation, is_last_chance: bool) -> bool:
        if not wanted.nbytes:
            self._ledger.reservations.add(wanted)
            return True
        reclaimable = sum(entry.nbytes for entry in self._ledger.reclaimable())
        if self._ledger.total() - reclaimable + wanted.nbytes > self.capacity:
            return False
        # While a session opens, it has some weights twice: as they are stored, and as its kernels want them.
        spare = max(self.headroom, wanted.nbytes * 2 // 3) if wanted.use is Use.WAKING else self.headroom
        self._reclaim(wanted.nbytes, wanted.nbytes + spare + self._uncounted_bytes, wanted.in_arena)
        if self._ledger.total() + wanted.nbytes > self.capacity:
            return False
        if not self._is_measured_room(wanted):
            self._give_back()
            if not (self._is_measured_room(wanted) or is_last_chance):
                return False
        self._ledger.reservations.add(wanted)
        self._count_against_arena()
        return True

    def _is_measured_room(self, wanted: Reservation) -> bool:
        coming = self._ledger.reserved_for(Use.WAKING, Use.ARENA) + wanted.nbytes - wanted.in_arena
        return self._process.resident_bytes() + coming <= self._ceiling

    def _require_lasting_room(self, nbytes: int, leaving: int) -> None:
        """Waiting cannot help if state alone is in the way."""
        if self._ledger.lasting() + nbytes + leaving > self.capacity:
            raise self.no_room(nbytes)

    def _reclaim(self, needed: int, desired: int, taken: int = 0) -> None:
        """Reclaims until `desired` bytes are free. Small entries are spared unless `needed` bytes are not."""
        if self._excess(desired, taken) <= 0:
            return
        entries = self._ledger.reclaimable()
        if self._process.resident_bytes() - taken > self._ledger.total() and entries:
            self._give_back()  # what finished calls have left may be enough
        excess = self._excess(desired, taken)
        has_reclaimed = False
        small = self.capacity // 256
        for entry in sorted(entries, key=lambda entry: entry.nbytes <= small):
            if excess <= 0:
                break
            if entry.nbytes > small or self._ledger.total() + needed > self.capacity:
                excess -= entry.nbytes
                entry.reclaim()
                has_reclaimed = True
        if has_reclaimed:
            self._give_back()

    def _excess(self, nbytes: int, taken: int) -> int:
        return max(self._ledger.total(), self._process.resident_bytes() - taken) + nbytes - self.capacity

    def _outside_arena(self) -> int:
        """What is used apart from the tensors of calls. Bytes that the ledger misses never take the headroom."""
        measured = self._process.resident_bytes() + self._ledger.reserved_for(Use.WAKING) - self._process.arena_bytes()
        return max(self._ledger.outside_arena(), min(measured, self.capacity - self.headroom))

    def _give_back(self) -> None:
        self._process.give_back(self._ledger.total())

    def _count_against_arena(self) -> None:
        self._process.count_against_arena(self._outside_arena())


def require_not_stopped(stop: torchless.Stop | None) -> None:
    if stop is not None and stop.is_set():
        raise torchless.InvalidArgumentError("the method was stopped", "OutOfResources")
