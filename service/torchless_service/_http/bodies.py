"""What the bodies of all requests share: room in memory, and one timer that finds those that have stalled."""

import asyncio
from typing import Any, cast

_TICKS = 8


class BodyTracker:
    def __init__(self, stall_timeout_s: float) -> None:
        self.bytes_in_memory = 0
        self.waiting: dict[asyncio.Task[Any], int] = {}
        """The tasks that are waiting for more of a body, and the tick at which each began to wait."""
        self._tick = 0
        self._tick_s = stall_timeout_s / _TICKS
        self._timer: asyncio.TimerHandle | None = None

    def watch(self) -> asyncio.Task[Any]:
        """Adds the current task to `waiting`. If it is still there after the timeout, it is removed and cancelled."""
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
