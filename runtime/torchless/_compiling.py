"""Where compiling happens: in this process, or in a child that may crash without taking it along."""

import importlib
import multiprocessing
import signal
import subprocess
import sys
import threading
from typing import Any, Self

from torchless._errors import Error, InvalidStateError, LoadError


class Compiler:
    """A long-lived child process that compiles for `load(..., compiler=...)`, one program at a time.

    The child also makes each program's first session and runs it once. If it crashes, or takes longer than
    `timeout_s`, that load fails and a new child takes the next. Thread-safe; `close` it, or use it in a `with`.
    """

    def __init__(self, timeout_s: float = 900.0) -> None:
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def close(self) -> None:
        self._closed = True
        self._process.kill()  # which ends the job in progress, and so frees the lock
        with self._lock:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # -P keeps the working directory, which may hold users' files, off the child's import path.
            command = [sys.executable, "-P", "-m", "torchless._compiler.worker", str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)

    def _stop(self) -> int:
        self._process.kill()
        self._connection.close()
        return self._process.wait()

    def _run(self, job: str, arguments: tuple[Any, ...]) -> Any:
        with self._lock:
            if self._closed:
                raise InvalidStateError("the compiler is closed")
            if self._process.poll() is not None:
                self._stop()
                self._start()
            try:
                self._connection.send((job, arguments))
                if not self._connection.poll(self._timeout_s):
                    self._stop()
                    raise LoadError(
                        f"compiling took more than {self._timeout_s:g} s, and was stopped", "OutOfResources"
                    )
                outcome = self._connection.recv()
            except (EOFError, OSError) as error:
                status = self._stop()
                cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                raise LoadError(f"the program crashed the compiler ({cause})", "InvalidProgram") from error
        if isinstance(outcome, Error):
            raise outcome
        return outcome


def run_job(compiler: Compiler | None, job: str, *arguments: Any) -> Any:
    """Calls a function of `_compiler.build`, which is imported only here because that takes a second."""
    if compiler is not None:
        return compiler._run(job, arguments)
    return getattr(importlib.import_module("torchless._compiler.build"), job)(*arguments)
