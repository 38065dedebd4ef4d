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
from torchless._engine.stop_checks import CHECK_INTERVAL_S, require_not_stopped

if TYPE_CHECKING:
    import subprocess

READY = "ready"
"""A child's first message, which it sends once it has imported the compiler."""

_GRACE_S = 0.1  # how long a stopped job may go on, since most are brief and a new child takes a second to start


class CompilerProcess:
    """Runs one job at a time in a child whose main module is `worker`. A child that has died is replaced."""

    def __init__(self, worker: str, timeout_s: float) -> None:
        self._worker = worker
        self._timeout_s = timeout_s
        self._closed = False
        self._begin()
        forks.watch(self)

    def _begin(self) -> None:
        self._lock = threading.Lock()
        self.is_ready = False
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
        self.is_ready = False
        if self._process is None:
            return 0
        self._process.kill()
        self._connection.close()
        with self._process:  # closes its standard input, whose end tells a child that its parent has died
            return self._process.wait()

    def run(self, job: Job[Result], options: Any = None) -> Result:
        """`options` are the RunOptions of the call that needs the job. Stopping that call ends the job."""
        with self._lock:
            self._require_open()
            if self._process is None or self._process.poll() is not None:
                self._stop()
                with forks.loading():
                    self._start()
            try:
                return self._perform(job, options)
            except BaseException:
                with suppress(OSError):
                    job.remove_partial_files()
                raise

    def _perform(self, job: Job[Result], options: Any) -> Result:
        try:
            outcome: Result | Error | OSError = self._exchange(job, options)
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

    def _exchange(self, job: Job[Result], options: Any) -> Any:
        deadline = time.monotonic() + self._timeout_s
        # A child that is still starting outlives a stop, or calls with short deadlines would never find it ready.
        if not self.is_ready:
            self._receive(deadline, options)
            self.is_ready = True
        require_not_stopped(options)
        try:
            self._connection.send(job)
            return self._receive(deadline, options)
        except InvalidArgumentError:
            with suppress(LoadError):  # which says that the job did not end in time, and the child was killed
                self._receive(time.monotonic() + _GRACE_S, None)
            raise
        except KeyboardInterrupt:
            self._stop()  # or the next job would be given this one's outcome
            raise

    def _receive(self, deadline: float, options: Any) -> Any:
        """The child's next message that is no log record. Those are logged here."""
        while time.monotonic() < deadline:
            require_not_stopped(options)
            if self._connection.poll(CHECK_INTERVAL_S):
                message = self._connection.recv()
                if not isinstance(message, logging.LogRecord):
                    return message
                log.handle(message)
        self._stop()
        raise LoadError(f"compiling took more than {self._timeout_s:g} s, and was stopped", "OutOfResources")

    def _require_open(self) -> None:
        if self._closed:
            raise InvalidStateError("the compiler is closed")
