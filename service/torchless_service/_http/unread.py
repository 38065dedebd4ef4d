"""The answers that are waiting for their clients to read them, and when such a client is cut off."""

import asyncio
import fcntl
import logging
import termios
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torchless_service._host.logs import log

# Waits are counted in ticks, so that no client is blamed for the time in which the event loop was held up.
_TICK_S = 0.1
_SLOW_TICKS = 5
_PAUSED_TICKS = 10


@dataclass(eq=False)
class _Wait:
    """A connection that has been given a piece of an answer, and has no room for the next."""

    transport: asyncio.Transport
    answer_bytes: int
    ticks: int = 0
    ticks_since_moved: int = 0
    kernel_queue: bytes = b""


class UnreadAnswers:
    """A client is cut off if it takes nothing for `stall_timeout_s`.

    While the waiting answers add up to more than `max_paused_bytes`, so is one that takes nothing for a second. Past
    `max_bytes`, so are the slow ones, starting with the slowest. One answer may always wait, however large it is.
    """

    def __init__(self, stall_timeout_s: float, max_paused_bytes: int, max_bytes: int) -> None:
        self._stall_timeout_s = stall_timeout_s
        self._max_paused_bytes = max_paused_bytes
        self._max_bytes = max_bytes
        self._waits: dict[_Wait, None] = {}
        """In the order in which they began."""
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def waiting(self, transport: asyncio.Transport, answer_bytes: int) -> Iterator[None]:
        wait = _Wait(transport, answer_bytes)
        self._waits[wait] = None
        self._check_soon()
        try:
            yield
        finally:
            self._waits.pop(wait, None)

    def _check_soon(self) -> None:
        if self._timer is None and self._waits:
            self._timer = asyncio.get_running_loop().call_later(_TICK_S, self._check)

    def _check(self) -> None:
        self._timer = None
        self._check_soon()
        held_bytes = sum(wait.answer_bytes for wait in self._waits)
        for wait in list(self._waits):
            wait.ticks += 1
            wait.ticks_since_moved += 1
            kernel_queue = _kernel_queue(wait.transport)
            if kernel_queue != wait.kernel_queue:
                wait.kernel_queue = kernel_queue
                wait.ticks_since_moved = 0
            if wait.ticks_since_moved * _TICK_S > self._stall_timeout_s:
                self._cut_off(wait, f"it took nothing for {self._stall_timeout_s:g} s (--stall-timeout)")
            elif wait.ticks_since_moved >= _PAUSED_TICKS and _is_crowding(wait, held_bytes, self._max_paused_bytes):
                self._cut_off(wait, "it has paused, and too many answers are waiting to be read")
            elif wait.ticks > _SLOW_TICKS and _is_crowding(wait, held_bytes, self._max_bytes):
                self._cut_off(wait, "it is slow, and too many answers are waiting to be read")
            if wait not in self._waits:
                held_bytes -= wait.answer_bytes

    def _cut_off(self, wait: _Wait, reason: str) -> None:
        address = wait.transport.get_extra_info("peername") or [None]
        log("A client did not read its answer", logging.WARNING, client=address[0], reason=reason)
        del self._waits[wait]
        wait.transport.abort()


def _is_crowding(wait: _Wait, held_bytes: int, max_bytes: int) -> bool:
    return held_bytes > max_bytes and held_bytes > wait.answer_bytes > max_bytes / 1024


def _kernel_queue(transport: asyncio.Transport) -> bytes:
    """How much the kernel has yet to deliver, as a C int, or nothing where the system does not say.

    A slow reader changes it long before the kernel asks for more, which can take megabytes.
    """
    connection = transport.get_extra_info("socket")
    try:
        return fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, bytes(4)) if connection else b""
    except (OSError, ValueError):  # the latter if it has just been closed
        return b""
