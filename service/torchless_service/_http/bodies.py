"""What the bodies of all requests share: room in memory, and one timer that finds those that have stalled."""

import asyncio
from typing import Any, cast

_TICKS = 8


class Bodies:
    def __init__(self, stall_timeout_s: float) -> None:
        self.size = 0
        """Bytes in memory."""
        self.waiting: dict[asyncio.Task[Any], int] = {}
        """The tasks that are waiting for more of a body, and the tick at which each began to."""
        self._tick, self._tick_s = 0, stall_timeout_s / _TICKS
        self._timer: asyncio.TimerHandle | None = None

    def watch(self) -> asyncio.Task[Any]:
        """If the current task is still in `waiting` after the timeout, it is taken out and cancelled."""
        task = cast("asyncio.Task[Any]", asyncio.current_task())
        self.waiting[task] = self._tick
        if self._timer is None:
            self._timer = task.get_loop().call_later(self._tick_s, self._expire)
        return task

    def _expire(self) -> None:
        self._tick += 1
        for task in [task for task, since in self.waiting.items() if self._tick - since > _TICKS]:
            del self.waiting[task]
            task.cancel()
        self._timer = asyncio.get_running_loop().call_later(self._tick_s, self._expire) if self.waiting else None
