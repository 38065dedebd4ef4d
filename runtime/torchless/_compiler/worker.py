"""The child process of a `Compiler`: runs jobs until its parent closes the connection."""

import ctypes
import fcntl
import gc
import logging
import os
import select
import signal
import sys
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

from torchless._compiler.jobs import perform
from torchless._compiler.memory_limit import memory_bounded
from torchless._core.errors import Error, log
from torchless._engine.compiler_process import READY
from torchless._engine.jobs import Job, Result, job_errors

_IDLE_S = 0.5


def serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent ends us
    if sys.platform == "linux":
        _die_with_parent()
        with suppress(OSError):  # a sandbox may not have this file
            Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, a load fails and the server lives
    log.addHandler(_ToParent(cast("Any", connection)))
    with suppress(EOFError, ConnectionError):
        connection.send(READY)
        while True:
            connection.send(_outcome(connection.recv()))
            if not connection.poll(_IDLE_S):
                _give_back_memory()


def _outcome(job: Job[Result]) -> Result | Error | OSError:
    try:
        with job_errors(), memory_bounded(job.max_bytes):
            return perform(job)
    except (Error, OSError) as error:
        return error


class _ToParent(QueueHandler):
    """Sends log records over the connection to the parent, which logs them as its own."""

    def enqueue(self, record: logging.LogRecord) -> None:
        cast("Connection", self.queue).send(record)


def _give_back_memory() -> None:
    """An idle child would keep what its largest job took, out of the server's reach."""
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _die_with_parent() -> None:
    """Our standard input is a pipe that the parent never writes to. When it closes, the kernel's SIGIO kills us.

    A watching thread could not act while a job holds the GIL, and PR_SET_PDEATHSIG fires when a parent's thread ends.
    """
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)
    watch = select.poll()
    watch.register(sys.stdin, select.POLLHUP)
    if watch.poll(0):  # it died while we were starting
        sys.exit()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
