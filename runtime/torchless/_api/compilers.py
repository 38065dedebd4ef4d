"""Where compiling happens: in this process, or in a child that may crash without taking it along."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

from torchless._core import forks
from torchless._core.plugins import Reference
from torchless._engine.compiler_pool import CompilerPool
from torchless._engine.compiler_process import CompilerProcess
from torchless._engine.jobs import Job, JobRunner, Result, WithPlugins, job_errors

_WORKER = "torchless._compiler.worker"


class Compiler:
    """A long-lived child process that compiles for `load(..., compiler=...)`, one program at a time.

    The child also makes each program's first session and runs it once. If it crashes, or takes longer than
    `timeout_s`, that load fails and a new child takes the next. What is compiled during a call has other
    children, one for each program and four at most, and ends when that call is stopped. Each child starts when it is
    first needed. Thread-safe; `close` it, or use `with`. A forked process starts children of its own.
    """

    def __init__(self, timeout_s: float = 900.0) -> None:
        self._children = _Children(timeout_s)

    def close(self) -> None:
        self._children.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def job_runner(compiler: Compiler | None, program: Hashable = None, plugins: Sequence[Reference] = ()) -> JobRunner:
    """What the calls of one `program` need is compiled by one child at a time."""
    runner: JobRunner = _InThisProcess() if compiler is None else _InChildren(compiler._children, program)
    return _UsingPlugins(runner, plugins) if plugins else runner


class _UsingPlugins:
    def __init__(self, runner: JobRunner, plugins: Sequence[Reference]) -> None:
        self.is_isolated = runner.is_isolated
        self._runner = runner
        self._plugins = plugins

    def run(self, job: Job[Result], options: Any = None) -> Result:
        return self._runner.run(WithPlugins(job, self._plugins), options)


class _Children:
    def __init__(self, timeout_s: float) -> None:
        self._for_loads = CompilerProcess(_WORKER, timeout_s)
        self._for_calls = CompilerPool(lambda: CompilerProcess(_WORKER, timeout_s))

    def run(self, job: Job[Result], program: Hashable, options: Any) -> Result:
        return self._for_calls.run(job, program, options) if job.is_for_a_call else self._for_loads.run(job, options)

    def close(self) -> None:
        self._for_loads.close()
        self._for_calls.close()


class _InChildren:
    is_isolated = True

    def __init__(self, children: _Children, program: Hashable) -> None:
        self._children = children
        self._program = object() if program is None else program

    def run(self, job: Job[Result], options: Any = None) -> Result:
        return self._children.run(job, self._program, options)


class _InThisProcess:
    is_isolated = False

    def run(self, job: Job[Result], options: Any = None) -> Result:
        with forks.loading(), job_errors():
            # Importing the compiler takes a second, which a load from the cache must not spend.
            from torchless._compiler.jobs import perform

            return perform(job)
