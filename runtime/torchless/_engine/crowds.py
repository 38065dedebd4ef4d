"""Shares the CPUs among calls that run at the same time: a lone call has them all, and in a crowd each has one.

A session's pool has a fixed size, and its workers help every call. When there are more busy threads than CPUs, calls
spin while they wait for workers that are not running, which costs a third of the throughput. So a thread of ours
watches how many calls are running, and parks the workers for which no CPU is left. The calls then do that work
themselves. A second session with no pool would do the same, but would hold the weights twice.
"""

import atexit
import math
import os
import threading
import time
import weakref
from typing import Any

from torchless._core.machine import available_cpus

_SAMPLE_S = 0.005
_SMOOTHING = 0.25
"""The weight of the latest sample in the average number of calls."""
_GRACE_S = 0.05
"""How long a session still counts as in use after it was last seen running."""

running: dict[int, Any] = {}
"""The onnxruntime session that each thread is in."""
_balancer: "_Balancer | None" = None


def share_cpus() -> None:
    """From now on, calls that run at the same time in this process share its CPUs, whichever modules they are of.

    A lone call uses all of its module's threads, and in a crowd each call uses one. A forked child must ask again.
    """
    global _balancer
    if _balancer is None:
        _balancer = _Balancer(available_cpus())
        atexit.register(_stop)


def enter(thread: int, session: Any) -> None:
    """The thread removes itself from `running` when its run has ended."""
    running[thread] = session
    if _balancer and len(running) > 1 and not _balancer.has_company.is_set():
        _balancer.has_company.set()


class _Parking:
    """What the callback of a parked worker waits on. onnxruntime holds it until the worker has left Python."""

    def __init__(self, released: threading.Event) -> None:
        self.released = released
        self.parker = threading.get_ident()


def _wait(_outputs: object, parking: _Parking, _error: str) -> None:
    if threading.get_ident() != parking.parker:  # a pool whose queue is full runs the callback on the caller's thread
        parking.released.wait()


class _Pool:
    """The workers of one session."""

    def __init__(self, session: Any) -> None:
        self.last_seen = time.monotonic()
        self._session = session
        self._workers: int = max(session.get_session_options().intra_op_num_threads - 1, 0)
        self._releases: list[threading.Event] = []
        # Not a WeakSet, whose callback is Python code in which the worker could give up the GIL once more.
        self._parkings: list[weakref.ref[_Parking]] = []

    @property
    def is_in_python(self) -> bool:
        """Whether a worker may still need the GIL. Freeing the session would then wait for it for ever."""
        return any(parking() for parking in self._parkings)

    def leave_working(self, workers: int) -> None:
        parked = max(self._workers - workers, 0)
        while len(self._releases) > parked:
            self._releases.pop().set()
        while len(self._releases) < parked:
            self._park_one()

    def release(self) -> None:
        self.leave_working(self._workers)

    def _park_one(self) -> None:
        """An asynchronous run that asks for no output fails at once, and calls back on one of the pool's workers."""
        parking = _Parking(threading.Event())
        self._parkings = [*(earlier for earlier in self._parkings if earlier()), weakref.ref(parking)]
        self._releases.append(parking.released)
        self._session._sess.run_async([], {}, _wait, parking, None)


class _Balancer:
    def __init__(self, cpus: int) -> None:
        self.has_company = threading.Event()
        self._cpus = cpus
        self._pools: dict[Any, _Pool] = {}
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="share-cpus", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self.has_company.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping:
            self.has_company.wait()
            try:
                self._follow_crowd()
            finally:
                self._release_all()
            self.has_company.clear()
            if len(running) > 1 or self._stopping:
                self.has_company.set()

    def _follow_crowd(self) -> None:
        """Returns once no two calls have been seen together for a while."""
        calls = 1.0
        last_crowded = time.monotonic()
        while not self._stopping and time.monotonic() - last_crowded < _GRACE_S:
            time.sleep(_SAMPLE_S)
            sessions = list(running.copy().values())
            if len(sessions) > 1:
                last_crowded = time.monotonic()
            calls += _SMOOTHING * (len(sessions) - calls)
            self._note(sessions)
            self._divide(spare_cpus=max(self._cpus - round(calls), 0))

    def _note(self, sessions: list[Any]) -> None:
        for session in filter(None, sessions):
            if session not in self._pools:
                self._pools[session] = _Pool(session)
            self._pools[session].last_seen = time.monotonic()

    def _divide(self, spare_cpus: int) -> None:
        now = time.monotonic()
        in_use = [pool for pool in self._pools.values() if now - pool.last_seen < _GRACE_S]
        for session, pool in list(self._pools.items()):
            if pool in in_use:
                pool.leave_working(math.ceil(spare_cpus / len(in_use)))
                continue
            pool.release()
            if not pool.is_in_python:
                del self._pools[session]

    def _release_all(self) -> None:
        for pool in self._pools.values():
            pool.release()
        while any(pool.is_in_python for pool in self._pools.values()):
            time.sleep(_SAMPLE_S)
        self._pools.clear()


def _stop() -> None:
    if _balancer:
        _balancer.stop()


def _after_fork() -> None:
    global _balancer
    _balancer = None
    running.clear()


os.register_at_fork(after_in_child=_after_fork)
