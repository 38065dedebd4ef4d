"""What a forked child must do about what it inherits.

Only the thread that forked exists in the child. Locks that the others held stay locked, pools have no threads, and
pipes are shared with the parent.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from torchless._core import running
from torchless._core.errors import InvalidStateError

ADVICE = "fork before other threads use torchless, or start processes with the spawn method"


class Inheritable(Protocol):
    def _after_fork(self) -> None:
        """Runs in the child, before the fork returns."""


# Not a WeakSet, which cannot be listed while another thread adds to it.
_watched: set[weakref.ref[Inheritable]] = set()
_forking = threading.local()
_loading_threads: list[int] = []
_forked_during_load = False


def watch(owner: Inheritable) -> None:
    """Has `owner._after_fork` called in every child that inherits it."""
    _watched.add(weakref.ref(owner, _watched.discard))


def leak(inherited: object) -> None:
    """Keeps an object from ever being freed. Freeing one of onnxruntime's waits for threads that the child lacks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


@contextmanager
def loading() -> Iterator[None]:
    """Marks work that holds locks which no child can replace: those of Python's imports, onnx and onnxruntime."""
    if _forked_during_load:
        raise InvalidStateError(f"this process was forked while another thread was loading a program; {ADVICE}")
    thread = threading.get_ident()
    _loading_threads.append(thread)
    try:
        yield
    finally:
        _loading_threads.remove(thread)


def _before() -> None:
    # The child frees the other threads' thread-local variables before `_in_child` runs.
    _forking.owners = [reference() for reference in list(_watched)]


def _in_parent() -> None:
    _forking.owners = None


def _in_child() -> None:
    global _forked_during_load
    if any(thread != threading.get_ident() for thread in _loading_threads):
        _forked_during_load = True
    running.after_fork()
    for reference in list(_watched):
        owner = reference()
        if owner is not None:
            owner._after_fork()
    _forking.owners = None


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
