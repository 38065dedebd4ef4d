"""Keeps the compiler's child process within its memory.

With cgroup v2, Kubernetes has the kernel kill every process of a container that runs out. So the child must fail
before the container is full, and cannot count on being the only one to be killed.
"""

import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from torchless._core import machine

# Beside the program's own bytes, compiling needs a few copies of them, and room for the graph.
_COPIES = 4
_WORKING_BYTES = 2**30
_MARGIN = 1 / 16
"""The part of a cgroup's limit that the child leaves free."""
_WATCH_S = 0.02


@contextmanager
def memory_bounded(max_bytes: int | None) -> Iterator[None]:
    """Limits the process's growth, for allocations that the readers cannot foresee, such as an operator's constant."""
    if sys.platform != "linux":
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    rooms = [] if max_bytes is None else [_COPIES * max_bytes + _WORKING_BYTES]
    margin = int(_MARGIN * machine.available_memory())
    headroom = machine.memory_headroom()
    done = threading.Event()
    if headroom is not None:
        rooms.append(max(headroom - margin, 0))
        threading.Thread(target=_watch, args=(margin // 2, done), daemon=True).start()
    if rooms:
        limit = min(psutil.Process().memory_info().data + min(rooms), sys.maxsize)
        resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))
    try:
        yield
    finally:
        done.set()
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _watch(least_bytes: int, done: threading.Event) -> None:
    """The server and its other children grow too, after the limit has been set. The job then gives way to them."""
    while not done.wait(_WATCH_S):
        with suppress(MemoryError, OSError):
            headroom = machine.memory_headroom()
            if headroom is not None and headroom < least_bytes:
                os.kill(os.getpid(), signal.SIGKILL)
