"""Where compiling happens: in this process, or in a child that may crash without taking it along."""

from typing import Any, Self

from torchless._core import forks
from torchless._engine.compiler_process import CompilerProcess
from torchless._engine.jobs import Job, JobRunner, Result, job_errors

_WORKER = "torchless._compiler.worker"


class Compiler:
    """A long-lived child process that compiles for `load(..., compiler=...)`, one program at a time.

    The child also makes each program's first session and runs it once. If it crashes, or takes longer than
    `timeout_s`, that load fails and a new child takes the next. What is compiled during a call has a second child,
    so that no call waits for a load. Each starts when it is first needed. Thread-safe; `close` it, or use `with`.
    A forked process starts children of its own.
    """

    def __init__(self, timeout_s: float = 900.0) -> None:
        self._children = _InChildren(timeout_s)

    def close(self) -> None:
        self._children.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def job_runner(compiler: Compiler | None) -> JobRunner:
    return _InThisProcess() if compiler is None else compiler._children


class _InChildren:
    is_isolated = True

    def __init__(self, timeout_s: float) -> None:
        self._for_loads = CompilerProcess(_WORKER, timeout_s)
        self._for_calls = CompilerProcess(_WORKER, timeout_s)

    def run(self, job: Job[Result], options: Any = None) -> Result:
        child = self._for_calls if job.is_for_a_call else self._for_loads
        return child.run(job) if options is None else child.run_unless_stopped(job, options)

    def close(self) -> None:
        self._for_loads.close()
        self._for_calls.close()


class _InThisProcess:
    is_isolated = False

    def run(self, job: Job[Result], options: Any = None) -> Result:
        with forks.loading(), job_errors():
            # Importing the compiler takes a second, which a load from the cache must not spend.
            from torchless._compiler.jobs import perform

            return perform(job)
