"""Waits that end when a call is stopped. `options` are the call's RunOptions, or None if it cannot be stopped."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchless._core.errors import InvalidArgumentError

CHECK_INTERVAL_S = 0.02
"""RunOptions have a flag and no event, so a wait looks at the flag this often."""


def require_not_stopped(options: Any) -> None:
    if options is not None and options.terminate:
        raise InvalidArgumentError("the method was stopped", "OutOfResources")


@contextmanager
def holding(lock: threading.Lock, options: Any) -> Iterator[None]:
    while not lock.acquire(timeout=CHECK_INTERVAL_S):
        require_not_stopped(options)
    try:
        yield
    finally:
        lock.release()
