"""Which threads are inside onnxruntime, for the two moments at which that matters: an exit and a fork.

Python ends a daemon thread when it next asks for the GIL, by unwinding its stack, and under onnxruntime's frames that
aborts the process. So an exit first stops the runs of other threads, and waits until they are back in Python.
"""

import atexit
import time
from threading import get_ident
from typing import Any

import onnxruntime

_POLL_S = 0.001

threads: dict[int, Any] = {}
"""Each one's RunOptions. A thread adds itself, and only then looks at `exiting`."""
default_options = onnxruntime.RunOptions()
"""For the runs that have no options of their own."""
exiting: int | None = None
"""The thread that is ending the process."""
forked_during_run = False
"""Whether this process inherited onnxruntime in the middle of another thread's work, with its locks held."""


def end_thread_if_exiting() -> None:
    """SystemExit ends a thread silently. The exiting thread goes on, since its `atexit` functions may make calls."""
    if exiting not in (None, get_ident()):
        raise SystemExit


def _others() -> list[Any]:
    return [options for thread, options in threads.copy().items() if thread != get_ident()]


def _at_exit() -> None:
    global exiting
    exiting = get_ident()
    while others := _others():
        for options in others:
            options.terminate = True
        time.sleep(_POLL_S)
    default_options.terminate = False


def after_fork() -> None:
    global forked_during_run
    if _others():
        forked_during_run = True
    threads.clear()


atexit.register(_at_exit)
