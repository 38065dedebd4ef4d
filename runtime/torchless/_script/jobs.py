"""What the interpreter asks of the compiler during a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchless._core.dtypes import Array
from torchless._engine.jobs import Job
from torchless._engine.target import Target
from torchless._script.plans import Kernel, Pattern, Plan


@dataclass(frozen=True)
class InferTypes(Job[Kernel | str]):
    """Finds the types of one operator's results. Returns why, if the operator cannot take these arguments."""

    is_for_a_call = True

    op: str
    pattern: Pattern


@dataclass(frozen=True)
class CompileSegment(Job[None]):
    """Adds a segment's graph to a finished entry, and describes it in the file at `path`."""

    is_for_a_call = True

    plan: Plan
    path: Path
    target: Target
    feed: Sequence[Array]
    """The inputs of the call that needs the graph, on which it is checked."""
    try_out: bool
    """Whether to make the provider's session too, so that a crash of onnxruntime happens in a child process."""


@dataclass(frozen=True)
class CompileWhole(Job[None]):
    """Adds a method's graph for inputs like `feed` to a finished entry, and writes its manifest at `path`.

    That has no methods if there can be no such graph. Nothing is written if that may be the fault of `feed`.
    """

    is_for_a_call = True

    method: str
    path: Path
    target: Target
    feed: Sequence[Array]
    try_out: bool
