"""The child process of a `Compiler`: runs jobs until its parent closes the connection."""

import fcntl
import inspect
import os
import resource
import select
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from torchless._compiler import build
from torchless._errors import Error, InvalidProgramError, LoadError

# Beside the program's own bytes, compiling needs a few copies of them, and room for the graph.
_COPIES, _WORKING_BYTES = 4, 2**30


def serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent ends us
    if sys.platform == "linux":
        _die_with_parent()
        with suppress(OSError):  # a sandbox may not have this file
            Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, a load fails and the server lives
    with suppress(EOFError, ConnectionError):
        while True:
            job, arguments = connection.recv()
            connection.send(_outcome(getattr(build, job), arguments))


def _outcome(job: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        with _memory_bounded(inspect.signature(job).bind(*arguments).arguments.get("max_bytes")):
            return job(*arguments)
    except (Error, OSError) as error:
        return error
    except MemoryError:
        return LoadError("compiling the program needs more memory than there is", "OutOfResources")
    except Exception as error:
        traceback.print_exc()
        return InvalidProgramError(f"the program made the compiler fail ({type(error).__name__}: {str(error)[:200]})")


@contextmanager
def _memory_bounded(max_bytes: int | None) -> Iterator[None]:
    """The readers refuse what a file declares. This stops what they cannot foresee, such as an operator's constant."""
    before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if max_bytes is not None and soft == resource.RLIM_INFINITY and sys.platform == "linux":
        room = psutil.Process().memory_info().data + _COPIES * max_bytes + _WORKING_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (min(room, sys.maxsize), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _die_with_parent() -> None:
    """Our standard input is a pipe that the parent never writes to. When it closes, the kernel's SIGIO kills us.

    A watching thread could not act while a job holds the GIL, and PR_SET_PDEATHSIG fires when a parent's thread ends.
    """
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)
    (watch := select.poll()).register(sys.stdin, select.POLLHUP)
    if watch.poll(0):  # it died while we were starting
        sys.exit()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
