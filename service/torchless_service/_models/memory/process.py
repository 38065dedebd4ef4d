"""What the process really takes, which the ledger only estimates, and how that is bounded and given back."""

import math
import time
from contextlib import suppress

import psutil

import torchless
from torchless_service._host import heap

_WARMING_BYTES = 24 * 10**6  # what the server itself grows by in its first requests
# Memory that is given back must be faulted in again, so a busy server keeps more of it, and for longer.
_KEPT_WHEN_IDLE_BYTES = 2**26
_KEPT_WHEN_BUSY_BYTES = 2**28
_BUSY_TRIM_INTERVAL_S = 5.0
_FIRST_RETRIM_S = 0.5
_RETRIM_BACKOFF = 1.2


class SharedProcess:
    """For a server inside someone else's process, whose memory says nothing about the modules."""

    def resident_bytes(self) -> int:
        return 0

    def arena_bytes(self) -> int:
        return 0

    def give_back(self, listed_bytes: int) -> None:
        heap.give_back()

    def count_against_arena(self, outside_bytes: int) -> None:
        """Has onnxruntime's allocations fail where they and what lies outside its arena would pass the budget."""

    def has_passed_a_peak(self, listed_bytes: int, is_busy: bool) -> bool:
        """Whether what it takes beyond `listed_bytes` has grown by enough to be worth giving back."""
        return False


class OwnProcess(SharedProcess):
    """Its owner's lock guards it."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._rss = self._process.memory_info().rss
        self.server_bytes = self._rss + _WARMING_BYTES
        """What it takes with no module."""
        self._least_unlisted = 0
        """Since memory was last given back."""
        self._trimmed_at = 0.0
        self._retrim_after_s = math.inf
        self._set_aside = 0

    def bound_arena(self, max_bytes: int) -> None:
        heap.keep_at_most(max_bytes // 64)
        self._arena = torchless.Arena(max_bytes)
        self._step_bytes = max_bytes // 32
        self._kept_when_idle = min(_KEPT_WHEN_IDLE_BYTES, max_bytes // 16)

    def resident_bytes(self) -> int:
        """Beyond `server_bytes`."""
        with suppress(OSError):  # with no descriptor to spare, the last reading serves
            self._rss = self._process.memory_info().rss
        return self._rss - self.server_bytes

    def arena_bytes(self) -> int:
        return self._arena.taken_bytes()

    def give_back(self, listed_bytes: int) -> None:
        self._arena.trim(self._set_aside)
        heap.give_back()
        self._least_unlisted = self.resident_bytes() - listed_bytes
        self._trimmed_at = time.monotonic()

    def count_against_arena(self, outside_bytes: int) -> None:
        if abs(outside_bytes - self._set_aside) > self._step_bytes:
            self._set_aside = outside_bytes
            self._arena.trim(self._set_aside)

    def has_passed_a_peak(self, listed_bytes: int, is_busy: bool) -> bool:
        unlisted = self.resident_bytes() - listed_bytes
        growth = unlisted - self._least_unlisted
        self._least_unlisted = min(self._least_unlisted, unlisted)
        since_trim_s = time.monotonic() - self._trimmed_at
        if is_busy:
            has_peaked = growth > _KEPT_WHEN_BUSY_BYTES and since_trim_s > _BUSY_TRIM_INTERVAL_S
        else:
            has_peaked = growth > self._kept_when_idle
        if has_peaked:
            self._retrim_after_s = _FIRST_RETRIM_S
            return True
        # What is freed after a trim, such as an answer that was waiting for its client, shows as no growth.
        if not is_busy and unlisted > self._kept_when_idle and since_trim_s > self._retrim_after_s:
            self._retrim_after_s *= _RETRIM_BACKOFF
            return True
        return False
