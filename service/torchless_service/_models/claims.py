"""Replicas see the same handle, but only the first to use its state may go on using it."""

import fcntl
import os
import threading
import weakref
from pathlib import Path

import torchless
from torchless_service._errors import BusyError


class Claim:
    """Calling it locks the file for as long as the claim lives, or raises if another process has the lock."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._held = False
        self._lock = threading.Lock()

    def __call__(self) -> None:
        """Thread-safe, since a call of an interpreted method claims from its own thread."""
        if self._held:
            return
        with self._lock:
            if not self._held:
                self._take()

    def _take(self) -> None:
        try:
            descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError as error:
            raise BusyError("the module has just been replaced; try again", "InvalidState") from error
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            advice = "send its calls there, or POST .../clone here and keep the clone's calls on this replica"
            raise torchless.InvalidStateError(f"this handle's state is in another replica; {advice}") from None
        self._held = True
        weakref.finalize(self, os.close, descriptor)
