"""Where compiling happens: in this process, or in a child that may crash without taking it along."""

import importlib
import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self

from torchless import _forks
from torchless._errors import Error, InvalidArgumentError, InvalidStateError, LoadError, internal_error, log

if TYPE_CHECKING:
    import subprocess

_CALL_TIME_JOBS = ("cut", "infer", "compile_stretch")
_STOP_CHECK_S = 0.02


class Compiler:
    """A long-lived child process that compiles for `load(..., compiler=...)`, one program at a time.

    The child also makes each program's first session and runs it once. If it crashes, or takes longer than
    `timeout_s`, that load fails and a new child takes the next. What is compiled during a call has a second child,
    so that no call waits for a load. Each starts when it is first needed. Thread-safe; `close` it, or use `with`.
    A forked process starts children of its own.
    """

    def __init__(self, timeout_s: float = 900.0) -> None:
        self._for_loads, self._for_calls = _Child(timeout_s), _Child(timeout_s)

    def close(self) -> None:
        self._for_loads.close()
        self._for_calls.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Child:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._closed = False
        self._begin()
        _forks.watch(self)

    def _begin(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self._lock = threading.Lock()
        self._waiter = ThreadPoolExecutor(1, "compiler")
        self._process: subprocess.Popen[bytes] | None = None

    def _after_fork(self) -> None:
        """Leaves the process to the parent. Our copies of its pipes would keep it alive after the parent's death."""
        if (process := self._process) is not None:
            process.returncode = 0  # or Popen warns that it is still running
            with suppress(OSError):  # another thread was closing them
                self._connection.close()
                if process.stdin is not None:
                    process.stdin.raw.close()  # type: ignore[attr-defined]
        self._begin()

    def close(self) -> None:
        self._closed = True
        if (process := self._process) is not None:
            process.kill()  # which ends the job in progress, and so frees the lock
        with self._lock:
            self._stop()

    def _start(self) -> None:
        import multiprocessing  # here, as a load from the cache would spend a tenth of its imports on these
        import subprocess

        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # -P keeps the working directory, which may hold users' files, off the child's import path.
            command = [sys.executable, "-P", "-m", "torchless._compiler.worker", str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.PIPE)

    def _stop(self) -> int:
        if self._process is None:
            return 0
        self._process.kill()
        self._connection.close()
        with self._process:  # closes its standard input, whose end tells a child that its parent has died
            return self._process.wait()

    def run_unless_stopped(self, job: str, arguments: tuple[Any, ...], options: Any) -> Any:
        """A job that has begun goes on without its caller, and what it stores serves the next."""
        outcome = self._waiter.submit(self.run, job, arguments)
        while not options.terminate:
            with suppress(TimeoutError):
                return outcome.result(_STOP_CHECK_S)
        outcome.cancel()
        raise InvalidArgumentError("the method was stopped", "OutOfResources")

    def run(self, job: str, arguments: tuple[Any, ...]) -> Any:
        with self._lock:
            self._require_open()
            if self._process is None or self._process.poll() is not None:
                self._stop()
                with _forks.loading():
                    self._start()
            try:
                self._connection.send((job, arguments))
                outcome = self._receive()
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
            if not isinstance(message, logging.LogRecord):
                return message
            log.handle(message)
        self._stop()
        raise LoadError(f"compiling took more than {self._timeout_s:g} s, and was stopped", "OutOfResources")

    def _require_open(self) -> None:
        if self._closed:
            raise InvalidStateError("the compiler is closed")


@contextmanager
def job_errors() -> Iterator[None]:
    """Lets a job fail only with an Error, or with the OSError of a cache that cannot be used."""
    try:
        yield
    except (Error, OSError):
        raise
    except MemoryError as error:
        raise LoadError("compiling the program needs more memory than there is", "OutOfResources") from error
    except Exception as error:
        raise internal_error("compiling the program", error) from error


def run_job(compiler: Compiler | None, job: str, *arguments: Any, options: Any = None) -> Any:
    """Calls a function of `_compiler.build`, which is imported only here because that takes a second.

    `options` are the RunOptions of the call that needs the job, if it can be stopped.
    """
    if compiler is None:
        with _forks.loading(), job_errors():
            return getattr(importlib.import_module("torchless._compiler.build"), job)(*arguments)
    child = compiler._for_calls if job in _CALL_TIME_JOBS else compiler._for_loads
    return child.run(job, arguments) if options is None else child.run_unless_stopped(job, arguments, options)
