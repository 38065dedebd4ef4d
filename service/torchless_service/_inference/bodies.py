"""What the bodies of all requests share: room in memory, and one timer that finds those that have stalled."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar, cast

from torchless_service._errors import BusyError, StalledError
from torchless_service._inference.queues import Share

_Piece = TypeVar("_Piece")

_TICKS = 8
_LARGEST_BODIES_IN_MEMORY = 16
_SMALL_BODY_BYTES = 2**20


class BodyTracker:
    def __init__(self, stall_timeout_s: float, max_body_bytes: float, budget_bytes: int) -> None:
        self.unassigned = Share()
        """Counts the bodies whose program is not known yet."""
        self._bytes_in_memory = 0
        self._max_body_bytes = max_body_bytes
        self._room_bytes = min(_LARGEST_BODIES_IN_MEMORY * max_body_bytes, budget_bytes / 4)
        self._waiting: dict[asyncio.Task[Any], int] = {}
        """The tasks that are waiting for more of a body, and the tick at which each began to wait."""
        self._tick = 0
        self._tick_s = stall_timeout_s / _TICKS
        self._timer: asyncio.TimerHandle | None = None

    def count(self, share: Share, num_bytes: int) -> None:
        """A negative number gives room back."""
        share.body_bytes += num_bytes
        self._bytes_in_memory += num_bytes

    def move(self, before: Share, after: Share, body_bytes: int) -> None:
        """Counts a body as its program's, now that that is known. Raises as `require_room` does."""
        before.body_bytes -= body_bytes
        after.body_bytes += body_bytes
        self.require_room(after, body_bytes)

    def require_room(self, share: Share, body_bytes: int) -> None:
        """Raises BusyError if a body that has been counted is one too many.

        A program may hold as much as it leaves free, so some room remains for the next one. It may always hold one body
        of the largest size, and small bodies always pass.
        """
        free = self._room_bytes - self._bytes_in_memory
        if body_bytes > _SMALL_BODY_BYTES and share.body_bytes > max(free, self._max_body_bytes):
            raise BusyError("too many large bodies are waiting; try again soon")

    async def unless_stalled(self, arrival: Awaitable[_Piece], complaint: str) -> _Piece:
        """Waits for a piece of a body. Past the timeout it raises StalledError, with the complaint and the time."""
        task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._waiting[task] = self._tick
        if self._timer is None:
            self._timer = task.get_loop().call_later(self._tick_s, self._expire)
        try:
            return await arrival
        except asyncio.CancelledError:
            if task in self._waiting or task.uncancel():  # something other than the stall timer cancelled it
                raise
            raise StalledError(f"{complaint} {self._tick_s * _TICKS:g} s (--stall-timeout)") from None
        finally:
            self._waiting.pop(task, None)

    def _expire(self) -> None:
        self._tick += 1
        for task in [task for task, since in self._waiting.items() if self._tick - since > _TICKS]:
            del self._waiting[task]
            task.cancel()
        self._timer = asyncio.get_running_loop().call_later(self._tick_s, self._expire) if self._waiting else None
