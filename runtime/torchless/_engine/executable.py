"""What the public `Module` needs of a program, whether it was compiled whole or is interpreted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from torchless._core.dtypes import Array
from torchless._core.manifest import Manifest
from torchless._core.signature import Bundle, Value
from torchless._engine.jobs import JobRunner, TimedKernel
from torchless._engine.residency import Memory
from torchless._engine.stepper import Stepper

Check: TypeAlias = Callable[[list[Value]], object]
"""Sees a call's outputs before state changes, and may raise to refuse them."""


@dataclass(frozen=True)
class MethodStatus:
    """What is known of a method only once its program is loaded."""

    providers: Sequence[str]
    is_stateful: bool
    is_interpreted: bool = False
    """Its outputs, its warnings and whether it is stateful may come to light only in a call."""
    is_steppable: bool = False
    warnings: Sequence[str] = ()


class Instance(Protocol):
    """One state of a program, and the calls on it. Thread-safe: the calls that touch the state take turns.

    Every `method` is one that the manifest has.
    """

    def run(self, method: str, inputs: Sequence[Value], options: Any = None, check: Check | None = None) -> list[Value]:
        """`options` are onnxruntime's RunOptions. State changes only if the call, and then `check`, succeed."""

    def attribute(self, method: str, name: str, stepper: Stepper | None = None) -> Array:
        """A copy of a named tensor, with what `stepper` has written to it so far."""

    def stepper(self, method: str, inputs: Sequence[Value], options: Any = None) -> Stepper:
        """A run of one instruction at a time, on a copy of the state as it is now. `options` can stop compiling."""

    def profile(self, method: str, inputs: Sequence[Value], options: Any = None) -> list[list[TimedKernel]]:
        """The kernels of each of several warm runs, on fresh state."""

    def commit(self, stepper: Stepper) -> None:
        """Takes over the state that a finished stepper has written."""

    def memory(self) -> Memory: ...

    def reset(self) -> None: ...

    def close(self) -> None:
        """Waits for the calls that touch the state, and frees it."""


class Executable(Protocol):
    """A loaded program, shared by all its modules. It holds no state, and is thread-safe."""

    @property
    def folder(self) -> Path:
        """Its entry in the cache."""

    @property
    def manifest(self) -> Manifest: ...

    def status(self, method: str) -> MethodStatus: ...

    def bundled_inputs(self) -> dict[str, list[Bundle]]: ...

    def sleep(self) -> None:
        """Frees its sessions. A call opens again those that it needs."""

    def wake(self) -> None: ...

    def instantiate(self, jobs: JobRunner) -> Instance:
        """Fresh state. `jobs` does whatever compiling its calls need."""
