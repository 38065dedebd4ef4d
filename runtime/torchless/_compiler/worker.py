"""The child process of a `Compiler`: runs jobs until its parent closes the connection."""

import fcntl
import logging
import os
import resource
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

import psutil

from torchless._compiler.jobs import perform
from torchless._core.errors import Error, log
from torchless._engine.compiler_process import READY
from torchless._engine.jobs import Job, Result, job_errors

# Beside the program's own bytes, compiling needs a few copies of them, and room for the graph.
_COPIES = 4
_WORKING_BYTES = 2**30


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


def _outcome(job: Job[Result]) -> Result | Error | OSError:
    try:
        with job_errors(), _memory_bounded(job.max_bytes):
            return perform(job)
    except (Error, OSError) as error:
        return error


class _ToParent(QueueHandler):
    """Sends log records over the connection to the parent, which logs them as its own."""

    def enqueue(self, record: logging.LogRecord) -> None:
        cast("Connection", self.queue).send(record)


@contextmanager
def _memory_bounded(max_bytes: int | None) -> Iterator[None]:
    """Limits the process's memory, for allocations that the readers cannot foresee, such as an operator's constant."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if max_bytes is not None and soft == resource.RLIM_INFINITY and sys.platform == "linux":
        room = psutil.Process().memory_info().data + _COPIES * max_bytes + _WORKING_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (min(room, sys.maxsize), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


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
