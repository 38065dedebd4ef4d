"""The children that compile what calls need, so that one program's compiling holds up no other's."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from torchless._core import forks, machine
from torchless._core.errors import InvalidStateError
from torchless._engine.compiler_process import CompilerProcess
from torchless._engine.jobs import Job, Result
from torchless._engine.stop_checks import CHECK_INTERVAL_S, require_not_stopped

MAX_CHILDREN = 4
_PATIENCE_S = 0.2  # most jobs are over by then, and a new child takes a second to start
_IDLE_S = 30.0
_ROOM_FOR_A_CHILD_BYTES = 2**29  # no limit acts on a child until it has imported the compiler


class CompilerPool:
    """Each program has at most one child at a time. All but one of the children exit once the pool is idle."""

    def __init__(self, new_child: Callable[[], CompilerProcess]) -> None:
        self._new_child = new_child
        self._closed = False
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self._changed = threading.Condition()
        self._idle: list[CompilerProcess] = []
        self._busy: dict[Hashable, CompilerProcess] = {}
        self._shrinker: threading.Timer | None = None

    def run(self, job: Job[Result], program: Hashable, options: Any) -> Result:
        child = self._take(program, options)
        try:
            return child.run(job, options)
        finally:
            self._give_back(program)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            children = [*self._idle, *self._busy.values()]
            if self._shrinker:
                self._shrinker.cancel()
        for child in children:
            child.close()

    def _take(self, program: Hashable, options: Any) -> CompilerProcess:
        grow_at = time.monotonic() + _PATIENCE_S
        with self._changed:
            while True:
                if self._closed:
                    raise InvalidStateError("the compiler is closed")
                require_not_stopped(options)
                may_grow = not self._busy or (time.monotonic() > grow_at and self._has_room_for_a_child())
                if program not in self._busy and (self._idle or may_grow):
                    self._busy[program] = self._idle.pop() if self._idle else self._new_child()
                    return self._busy[program]
                self._changed.wait(CHECK_INTERVAL_S)

    def _has_room_for_a_child(self) -> bool:
        headroom = machine.memory_headroom()
        return len(self._busy) < MAX_CHILDREN and (headroom is None or headroom > _ROOM_FOR_A_CHILD_BYTES)

    def _give_back(self, program: Hashable) -> None:
        with self._changed:
            self._idle.append(self._busy.pop(program))
            self._idle.sort(key=lambda child: child.is_ready)  # the last is the next to be taken
            self._changed.notify_all()
            if len(self._idle) > 1 and self._shrinker is None and not self._closed:
                self._shrinker = threading.Timer(_IDLE_S, self._shrink)
                self._shrinker.daemon = True
                self._shrinker.start()

    def _shrink(self) -> None:
        with self._changed:
            spare = self._idle[:-1]
            del self._idle[:-1]
            self._shrinker = None
        for child in spare:
            child.close()
