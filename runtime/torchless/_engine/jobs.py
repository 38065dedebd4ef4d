"""What the compiler can be asked to do. A job is plain data, so that it can be sent to another process."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torchless._core.errors import Error, LoadError, Missing, internal_error
from torchless._core.manifest import Graph, Request, Stored
from torchless._core.plugins import Reference
from torchless._core.signature import Signature, Value
from torchless._engine.digests import File
from torchless._engine.runner import Runner
from torchless._engine.samples import Samples
from torchless._engine.target import Target

Result = TypeVar("Result")


class Job(Generic[Result]):
    """`Result` is what running the job returns."""

    max_bytes: int | None = None
    """The memory that the program may declare, by which a child process bounds its own."""
    is_for_a_call = False
    """A call is waiting for it, so it must not queue behind a load."""

    def remove_partial_files(self) -> None:
        """Runs after the job has failed, or its process has been killed."""


class JobRunner(Protocol):
    @property
    def is_isolated(self) -> bool:
        """Whether jobs run in a process that may crash without taking this one along."""

    def run(self, job: Job[Result], options: Any = None) -> Result:
        """`options` are the RunOptions of the call that needs the job, if that can be stopped."""


@dataclass(frozen=True)
class Inspection:
    format: str
    missing: Sequence[Missing]
    signatures: dict[str, Signature]
    stateful: frozenset[str]
    bundled_inputs: dict[str, list[dict[str, list[str]]]]
    """For each method's sets, the dtypes and shapes of their `inputs` and of what is `expected`, as text."""


@dataclass(frozen=True)
class Inspect(Job[Inspection]):
    """Reads a program and says what it lacks. Nothing is written."""

    program: Path
    data: Sequence[Path]
    model_name: str | None
    methods: Sequence[str] | None


@dataclass(frozen=True)
class Build(Job[dict[str, Runner]]):
    """Compiles a program into `folder`, which then becomes a cache entry. Returns the sessions that it checked."""

    folder: Path
    files: Sequence[tuple[Path, File]]
    """The program, then its data files, each with its digest."""
    request: Request
    target: Target
    samples: Samples
    try_out: bool
    """Goes on as `TryOut` does, and returns no session. That is for a process whose sessions cannot serve."""
    max_bytes: int | None = None


@dataclass(frozen=True)
class TryOut(Job[None]):
    """Makes each method's session and warms it up, so that what would crash onnxruntime does it in a child."""

    folder: Path
    target: Target


@dataclass(frozen=True)
class CutIntoSteps(Job[None]):
    """Adds a method's instructions to a finished entry, each as a graph of its own, and then writes `plan`."""

    is_for_a_call = True

    folder: Path
    method: str
    plan: Path
    token: str = field(default_factory=lambda: os.urandom(8).hex())

    @property
    def prefix(self) -> Path:
        """Begins the name of each file that the job writes. It is random, as another process may be doing the same."""
        return self.folder / f"steps-{self.token}"

    def remove_partial_files(self) -> None:
        if not Path(f"{self.prefix}.seal").exists():
            for file in self.folder.glob(f"{self.prefix.name}*"):
                file.unlink()


@dataclass(frozen=True)
class TimeMethods(Job[float | None]):
    """Returns the seconds that one call of each method of a finished entry takes, or None if none can be timed."""

    folder: Path
    target: Target
    samples: Samples


class TimedKernel(NamedTuple):
    layer: str
    operator: str
    start_us: int
    """From the start of its run."""
    duration_us: int


@dataclass(frozen=True)
class Profile(Job[list[list[TimedKernel]]]):
    """Runs a finished graph several times under onnxruntime's profiler. Returns the kernels of each warm run."""

    is_for_a_call = True

    folder: Path
    graph: Graph
    state: Sequence[Stored]
    target: Target
    inputs: Sequence[Value]


class WithPlugins(Job[Result]):
    """Another job, which may use the custom operators of these plug-ins."""

    def __init__(self, job: Job[Result], plugins: Sequence[Reference]) -> None:
        self.job = job
        self.plugins = plugins
        self.max_bytes = job.max_bytes
        self.is_for_a_call = job.is_for_a_call

    def remove_partial_files(self) -> None:
        self.job.remove_partial_files()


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
