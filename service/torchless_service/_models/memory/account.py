"""One module's dealings with the budget."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Lock, get_ident
from typing import TypeVar

import torchless
from torchless_service._errors import BusyError, drop_frames
from torchless_service._host.settings import MB
from torchless_service._models.memory.budget import PATIENCE_S, POLL_S, Budget, require_not_stopped
from torchless_service._models.memory.ledger import Reservation, Use

_Result = TypeVar("_Result")

_NEARLY_ALL = 0.8
_NOTABLY_MORE = 1.25
_TENSORS_AT_ONCE = 3  # an operator's result, and two operands


class WouldWaitError(BusyError):
    """Work on the event loop would have had to wake its module or make room. Nothing has changed."""


class Account:
    """Thread-safe. What needs room raises BusyError if there is none now, and TooLargeError if there never can be."""

    def __init__(self, budget: Budget, module: torchless.Module, state: Reservation | None = None) -> None:
        """Reserves the module's state, unless that is given. It may wait."""
        self.budget = budget
        self._module = module
        memory = module.memory()
        self._has_grown = False
        self._is_state_growing = False
        self._reservations: list[weakref.ref[Reservation]] = []
        self._listing = Lock()
        self._state = state or Reservation(0)
        self.weights = budget.add_module(module)
        self.weights.has_state |= memory.state_bytes > 0
        if state is None:
            try:
                self._require_possible(memory.state_bytes + memory.call_bytes, "its state and largest tensor")
                self._state = self._reserve(Reservation(memory.state_bytes))
            except torchless.Error:
                self.close()
                raise

    @property
    def state_bytes(self) -> int:
        return self._state.nbytes

    @property
    def reserved_bytes(self) -> int:
        reservations = [reference() for reference in self._reservations]
        return sum(reservation.nbytes for reservation in reservations if reservation)

    def describe(self) -> dict[str, int | bool]:
        weights = self.weights
        reserved = self.reserved_bytes
        return {
            "bytes": weights.nbytes * weights.is_awake + self._state.nbytes + reserved,
            "program_bytes": weights.nbytes,
            "state_bytes": self._state.nbytes,
            "reserved_bytes": reserved,
            "awake": weights.is_awake,
        }

    def run(self, work: Callable[[], _Result], stop: torchless.Stop | None = None) -> _Result:
        """Does `work` with the module awake, and again with more room whenever onnxruntime runs out of it.

        On the event loop, it raises WouldWaitError in place of waking or making room.
        """
        weights = self.weights
        if get_ident() == self.budget.loop_thread:
            return self._run_at_once(work)
        if self.budget.retrying.locked() and time.monotonic() - weights.ran_out_at < PATIENCE_S:
            with _turn(self.budget, stop):
                pass  # this call is likely to be large too, and would take the room that was made for another
        with self.awake(stop):
            try:
                return work()
            except torchless.Error as error:
                needed = self._needed_by(error)
        return self._run_with_more_room(work, stop, needed)

    @contextmanager
    def awake(self, stop: torchless.Stop | None = None) -> Iterator[None]:
        """Wakes the module if need be, and keeps it from being put to sleep."""
        if self._has_grown:
            self._has_grown = False
            self.budget.free_up(0)  # before the hold, since its own sessions may be what has to go
        if self._is_state_growing:
            self._refresh()  # it may have been reset
            self.budget.require_lasting_room(self.budget.headroom)
        thread = get_ident()
        is_awake = self.weights.hold(thread)
        try:
            if not is_awake:
                self._wake(stop)
            yield
        finally:
            self._refresh()
            self.weights.release(thread)

    def reserve(self, nbytes: int, stop: torchless.Stop | None = None, *, wait: bool = True) -> Reservation:
        """Room for what the caller is about to allocate for this module."""
        for_calls = self.budget.headroom // 4 if nbytes else 0
        self._require_possible(nbytes + for_calls, "the request")
        reservation = self._reserve(Reservation(nbytes), stop, wait=wait, leaving=self._unpinned_bytes + for_calls)
        self.weights.add_cache(reservation)
        with self._listing:
            alive = [reference for reference in self._reservations if reference()]
            self._reservations = [*alive, weakref.ref(reservation)]
        return reservation

    def reserve_answer(self, output_bytes: int, encoded_bytes: int, stop: torchless.Stop | None) -> Reservation:
        """Room for outputs that exist, and for their encoding, which does not yet."""
        nbytes = output_bytes + encoded_bytes
        self._require_possible(nbytes, "the answer")
        return self._reserve(Reservation(nbytes, Use.CODING, in_arena=output_bytes), stop)

    def reserve_decoding(self, nbytes: int, stop: torchless.Stop | None) -> Reservation:
        self._require_possible(nbytes, "parsing the body, which binary tensors would not need,")
        return self._reserve(Reservation(nbytes, Use.CODING), stop)

    def clone(self) -> tuple[torchless.Module, "Account"]:
        """Clones are cheap to ask for and never sleep, so they must leave room for their own calls and for others'."""
        budget = self.budget
        memory = self._module.memory()
        nbytes = memory.state_bytes
        leaving = 0
        if nbytes:
            for_calls = max(_TENSORS_AT_ONCE * memory.call_bytes, budget.headroom // 2)
            self._require_possible(nbytes + for_calls, "a clone's state and its calls")
            for_others = min(budget.largest_sleeper() + budget.headroom // 2, 2 * budget.headroom)
            leaving = max(for_others, self._unpinned_bytes + for_calls)
        state = self._reserve(Reservation(nbytes), leaving=leaving)
        module = self._module.clone()
        return module, Account(budget, module, state)

    def close(self) -> None:
        self._state.release()
        self.weights.remove(self._module)

    def _run_at_once(self, work: Callable[[], _Result]) -> _Result:
        weights = self.weights
        thread = self.budget.loop_thread
        try:
            if weights.hold(thread):
                return work()
        except torchless.Error as error:
            self._needed_by(error)
        finally:
            weights.release(thread)
        raise WouldWaitError("the module is asleep, or short of memory; try again soon")

    def _run_with_more_room(self, work: Callable[[], _Result], stop: torchless.Stop | None, needed: int) -> _Result:
        """The room doubles with each attempt. `needed` is the size of the allocation that failed last."""
        budget = self.budget
        most = budget.capacity - self._own_bytes
        wanted = max(2 * needed, budget.headroom)
        had = 0
        with _turn(budget, stop):
            deadline = time.monotonic() + PATIENCE_S
            while True:
                with self.awake(stop):
                    promise, room = budget.clear_way(wanted)
                    is_final = wanted >= most and room >= _NEARLY_ALL * most
                    is_worth_trying = is_final or room > max(needed, _NOTABLY_MORE * had)
                    with promise:
                        if is_worth_trying:
                            try:
                                return work()
                            except torchless.Error as error:
                                needed = self._needed_by(error)
                if is_final:
                    raise budget.too_large("the call's tensors need more than all the room there is")
                if is_worth_trying:
                    had = room
                elif wanted >= most:
                    if time.monotonic() >= deadline or not budget.is_any_call_running():
                        raise budget.no_room(max(needed, had))
                    require_not_stopped(stop)
                    time.sleep(POLL_S)
                wanted = min(2 * max(wanted, had, needed), most)

    def _needed_by(self, error: torchless.Error) -> int:
        """The size of the allocation that onnxruntime was refused. Any other error is raised again."""
        needed = torchless.Arena.requested_bytes(error)
        if needed is None:
            raise error
        drop_frames(error)
        self.weights.ran_out_at = time.monotonic()
        self._require_possible(needed, "one of the call's tensors")
        return needed

    def _wake(self, stop: torchless.Stop | None) -> None:
        weights = self.weights
        deadline = time.monotonic() + PATIENCE_S
        with weights.waking:
            if weights.is_awake:
                return
            with self.budget.reserve(Reservation(weights.nbytes, Use.WAKING), stop, deadline):
                try:
                    self._module.wake()
                except torchless.InvalidStateError as error:
                    raise BusyError(str(error)) from error
                weights.is_awake = True
        self.budget.wakes += 1
        self.budget.free_up(0)  # the sessions may have taken more than was foreseen

    def _reserve(
        self, wanted: Reservation, stop: torchless.Stop | None = None, *, wait: bool = True, leaving: int = 0
    ) -> Reservation:
        thread = get_ident()
        self.weights.hold(thread)
        try:
            return self.budget.reserve(wanted, stop, time.monotonic() + PATIENCE_S * wait, leaving)
        finally:
            self.weights.release(thread)

    @property
    def _own_bytes(self) -> int:
        return self.weights.nbytes + self._state.nbytes

    @property
    def _unpinned_bytes(self) -> int:
        """What state must leave free, if the module is always to be able to wake."""
        weights = self.weights
        return 0 if weights.is_awake and weights.is_pinned else weights.nbytes

    def _require_possible(self, nbytes: int, what: str) -> None:
        if self._own_bytes + nbytes > self.budget.capacity:
            sizes = f"the module takes {self._own_bytes / MB:,.1f} MB, {what} {nbytes / MB:,.1f} MB more"
            raise self.budget.too_large(sizes)

    def _refresh(self) -> None:
        """An interpreted program's sessions and state grow with its calls."""
        with suppress(torchless.InvalidStateError):  # it has been closed
            memory = self._module.memory()
            self._has_grown |= memory.program_bytes + memory.state_bytes > self._own_bytes
            if memory.state_bytes != self._state.nbytes:
                self._is_state_growing = memory.state_bytes > self._state.nbytes
            self.weights.nbytes = memory.program_bytes
            self.weights.has_state |= memory.state_bytes > 0
            self._state.nbytes = memory.state_bytes


@contextmanager
def _turn(budget: Budget, stop: torchless.Stop | None) -> Iterator[None]:
    """The wait is as long as the calls ahead, and so is bounded only by the call's own deadline."""
    while not budget.retrying.acquire(timeout=POLL_S):
        require_not_stopped(stop)
    try:
        yield
    finally:
        budget.retrying.release()
