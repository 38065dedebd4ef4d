"""The client of a child process that does the compiler's jobs."""

import logging
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torchless._core import forks
from torchless._core.errors import Error, InvalidArgumentError, InvalidStateError, LoadError, internal_error, log
from torchless._engine.jobs import Job, Result

if TYPE_CHECKING:
    import subprocess

READY = "ready"
"""A child's first message, which it sends once it has imported the compiler."""

_STOP_CHECK_S = 0.02


class CompilerProcess:
    """Runs one job at a time in a child whose main module is `worker`. A child that has died is replaced."""

    def __init__(self, worker: str, timeout_s: float) -> None:
        self._worker = worker
        self._timeout_s = timeout_s
        self._closed = False
        self._begin()
        forks.watch(self)

    def _begin(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self._lock = threading.Lock()
        self._waiter = ThreadPoolExecutor(1, "compiler")
        self._process: subprocess.Popen[bytes] | None = None

    def _after_fork(self) -> None:
        """Leaves the process to the parent. Our copies of its pipes would keep it alive after the parent's death."""
        process = self._process
        if process is not None:
            process.returncode = 0  # or Popen warns that it is still running
            with suppress(OSError):  # another thread was closing them
                self._connection.close()
                if process.stdin is not None:
                    process.stdin.raw.close()  # type: ignore[attr-defined]
        self._begin()

    def close(self) -> None:
        self._closed = True
        process = self._process
        if process is not None:
            process.kill()  # which ends the job in progress, and so frees the lock
        with self._lock:
            self._stop()

    def _start(self) -> None:
        import multiprocessing  # here, as a load from the cache would spend a tenth of its imports on these
        import subprocess

        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # -P keeps the working directory, which may hold users' files, off the child's import path.
            command = [sys.executable, "-P", "-m", self._worker, str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.PIPE)

    def _stop(self) -> int:
        if self._process is None:
            return 0
        self._process.kill()
        self._connection.close()
        with self._process:  # closes its standard input, whose end tells a child that its parent has died
            return self._process.wait()

    def run_unless_stopped(self, job: Job[Result], options: Any) -> Result:
        """A job that has begun goes on without its caller, and what it stores serves the next."""
        outcome = self._waiter.submit(self.run, job)
        while not options.terminate:
            with suppress(TimeoutError):
                return outcome.result(_STOP_CHECK_S)
        outcome.cancel()
        raise InvalidArgumentError("the method was stopped", "OutOfResources")

    def run(self, job: Job[Result]) -> Result:
        with self._lock:
            self._require_open()
            if self._process is None or self._process.poll() is not None:
                self._stop()
                with forks.loading():
                    self._start()
            try:
                self._connection.send(job)
                outcome: Result | Error | OSError = self._receive()
            except (EOFError, OSError) as error:
                status = self._stop()
                self._require_open()
                if status >= 0:
                    raise internal_error("compiling", error, f"the compiler exited with status {status}") from error
                code = "OutOfResources" if status == -signal.SIGKILL else "InvalidProgram"  # as when memory runs out
                raise LoadError(f"the program crashed the compiler ({signal.strsignal(-status)})", code) from error
        if isinstance(outcome, Error | OSError):
            raise outcome
        return outcome

    def _receive(self) -> Any:
        """The job's outcome. What the child logs before that is logged here."""
        deadline = time.monotonic() + self._timeout_s
        while self._connection.poll(max(deadline - time.monotonic(), 0)):
            message = self._connection.recv()
            if message == READY:
                continue
            if not isinstance(message, logging.LogRecord):
                return message
            log.handle(message)
        self._stop()
        raise LoadError(f"compiling took more than {self._timeout_s:g} s, and was stopped", "OutOfResources")

    def _require_open(self) -> None:
        if self._closed:
            raise InvalidStateError("the compiler is closed")
