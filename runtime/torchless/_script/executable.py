"""A program whose methods are mobile bytecode, which is interpreted, and compiled in segments as calls reach them."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from torchless._core import forks
from torchless._core.dtypes import Array
from torchless._core.errors import InvalidArgumentError, InvalidStateError, NotFoundError
from torchless._core.manifest import MANIFEST, Manifest
from torchless._core.signature import Bundle, Value
from torchless._engine import cache
from torchless._engine.executable import Check, MethodStatus
from torchless._engine.inputs import check_inputs
from torchless._engine.jobs import JobRunner, TimedKernel
from torchless._engine.residency import Memory
from torchless._engine.runner import Runner
from torchless._engine.stepper import Stepper
from torchless._engine.target import Target
from torchless._script.call import SharedStateError
from torchless._script.program import Program
from torchless._script.state import State
from torchless._script.wholes import Wholes


class InterpretedProgram:
    """An `Executable`. `jobs` does the compiling that the module's `__setstate__` needs."""

    def __init__(
        self, folder: Path, manifest: Manifest, target: Target, jobs: JobRunner, checked: Mapping[str, Runner]
    ) -> None:
        self.folder = folder
        self.manifest = manifest
        self._providers = target.names
        self._pin = cache.Pin(folder)
        writable = cache.writable(folder)
        self.program = Program(writable, target, manifest.lowered, jobs)
        self.wholes = Wholes(writable, manifest, target, checked)
        self.stateful = set(manifest.stateful)
        """The methods that set an attribute, and those that a call has shown to write to one."""

    def status(self, method: str) -> MethodStatus:
        is_stateful = method in self.stateful
        return MethodStatus(self._providers, is_stateful, is_interpreted=True, warnings=self.program.warnings)

    def bundled_inputs(self) -> dict[str, list[Bundle]]:
        return self.manifest.bundled_inputs(self.folder)

    def sleep(self) -> None:
        if (self.folder / MANIFEST).exists():  # or else someone has deleted the entry, and it could not wake
            self.program.graphs.sleep()
            for whole in self.wholes.programs:
                whole.sleep()

    def wake(self) -> None:
        """Only a call shows which segments it needs."""
        for whole in self.wholes.programs:
            whole.wake()

    def instantiate(self, jobs: JobRunner) -> "InterpretedInstance":
        return InterpretedInstance(self, jobs)


class InterpretedInstance:
    """An `Instance`. Its state is never written in place: a call works on a copy, which then replaces it."""

    def __init__(self, executable: InterpretedProgram, jobs: JobRunner) -> None:
        self._executable = executable
        self._program = executable.program
        self._jobs = jobs
        self._state: State | None = executable.program.start
        self._lock = threading.Lock()
        forks.watch(self)

    def run(self, method: str, inputs: Sequence[Value], options: Any = None, check: Check | None = None) -> list[Value]:
        check_inputs(self._executable.manifest.methods[method].signature, inputs)
        if method not in self._executable.stateful:
            # A whole graph has the attributes as they start among its constants.
            is_fresh = self._open_state() is self._program.start
            outputs = self._executable.wholes.run(method, inputs, self._jobs, options) if is_fresh else None
            if outputs is not None:
                if check is not None:
                    check(outputs)
                return outputs
            with suppress(SharedStateError):
                return self._run_on_shared_state(method, inputs, options, check)
            self._executable.stateful.add(method)
        with self._lock:
            return self._run_on_a_copy(method, inputs, options, check)

    def attribute(self, method: str, name: str, stepper: Stepper | None = None) -> Array:
        state = self._open_state()
        tensor = state.attribute(name)
        if tensor is None:
            raise NotFoundError(f"the module has no tensor {name!r}")
        return self._program.call(state, self._jobs).finish([tensor])[0]

    def stepper(self, method: str, inputs: Sequence[Value], options: Any = None) -> Stepper:
        _refuse_stepping()

    def profile(self, method: str, inputs: Sequence[Value], options: Any = None) -> list[list[TimedKernel]]:
        compiled = self._executable.manifest.methods[method]
        check_inputs(compiled.signature, inputs)
        whole = self._executable.wholes.program_for(method, inputs, self._jobs, options)
        if whole is None:
            reason = compiled.why_interpreted or "no one graph takes these inputs"
            raise InvalidArgumentError(f"{method} is interpreted, and has no profile: {reason}", "NotSupported")
        return whole.profile(method, inputs, self._jobs, options)

    def commit(self, stepper: Stepper) -> None:
        _refuse_stepping()

    def memory(self) -> Memory:
        """What `__setstate__` made is shared by all modules, until a call replaces it in one."""
        state = self._open_state()
        start = self._program.start
        graphs = self._program.graphs
        state_bytes = state.nbytes if self._executable.stateful else 0
        wholes = self._executable.wholes.programs
        nbytes = sum(whole.sessions.nbytes for whole in wholes) + (
            graphs.nbytes if graphs.is_awake or not wholes else 0
        )
        is_awake = graphs.is_awake or any(whole.sessions.is_any_open for whole in wholes)
        return Memory(nbytes + start.nbytes, state_bytes, 0, is_awake, id(self._executable))

    def reset(self) -> None:
        with self._lock:
            self._open_state()
            self._state = self._program.start

    def close(self) -> None:
        with self._lock:
            self._state = None

    def _run_on_shared_state(
        self, method: str, inputs: Sequence[Value], options: Any, check: Check | None
    ) -> list[Value]:
        """Raises SharedStateError as soon as the method would write to the state."""
        state = self._open_state()
        outputs = self._program.run(self._program.call(state, self._jobs, options), state, method, inputs)
        if check is not None:
            check(outputs)
        return outputs

    def _run_on_a_copy(self, method: str, inputs: Sequence[Value], options: Any, check: Check | None) -> list[Value]:
        call = self._program.call(None, self._jobs, options)
        state = self._open_state().copy(call)
        # The method may keep an input in its state.
        copies = [value.copy() if isinstance(value, np.ndarray) else value for value in inputs]
        outputs = self._program.run(call, state, method, copies)
        new_state = state.copy(call)
        if check is not None:
            check(outputs)
        self._state = new_state
        return outputs

    def _open_state(self) -> State:
        state = self._state
        if state is None:
            raise InvalidStateError("the module is closed")
        return state

    def _after_fork(self) -> None:
        self._lock = threading.Lock()


def _refuse_stepping() -> NoReturn:
    raise InvalidArgumentError("a .ptl or TorchScript method cannot be stepped", "NotSupported")
