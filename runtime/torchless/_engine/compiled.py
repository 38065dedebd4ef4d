"""A program whose methods were each compiled to one graph: a `.pt2`, a `.pte` or an `.onnx`."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from torchless._core import forks
from torchless._core.dtypes import Array
from torchless._core.errors import Error, InvalidArgumentError, InvalidStateError, NotFoundError, unforeseen
from torchless._core.manifest import MANIFEST, Manifest, Stored, still_cached
from torchless._core.signature import Bundle, Spec, Value
from torchless._engine import arena, cache
from torchless._engine.executable import Check, MethodStatus
from torchless._engine.inputs import InputCheck
from torchless._engine.jobs import CutIntoSteps, JobRunner, Profile, TimedKernel
from torchless._engine.residency import Memory, Sessions
from torchless._engine.runner import Runner, as_dtype, from_boundary, start_state, to_boundary
from torchless._engine.step_plan import StepPlan
from torchless._engine.stepper import Stepper
from torchless._engine.target import Target


class CompiledProgram:
    """An `Executable`. `checked` has the sessions that the compiler has just checked, if it ran in this process."""

    def __init__(self, folder: Path, manifest: Manifest, target: Target, checked: Mapping[str, Runner]) -> None:
        self.folder = folder
        self.manifest = manifest
        self.target = target
        self._pin = cache.Pin(folder)  # state's start values, and the graphs for stepping, are read from it later
        self.runners: dict[str, Runner] = {}
        for name, method in manifest.methods.items():
            if name in checked and checked[name].graph == method.graph:
                self.runners[name] = checked[name]
                checked[name].moved_to(folder)
            else:
                self.runners[name] = Runner(method.graph, folder, target, asleep=arena.is_shared())
        self.sessions = Sessions(folder)
        for runner in self.runners.values():
            if runner.session:
                self.sessions.add(runner.session)
            if runner.in_float and runner.in_float.session:
                self.sessions.add(runner.in_float.session)
                self.sessions.set_aside(runner.in_float.session)
        self.call_bytes = max((method.traits.largest_tensor_bytes for method in manifest.methods.values()), default=0)
        signatures = {name: method.signature for name, method in manifest.methods.items()}
        self._input_checks = {name: InputCheck(signature) for name, signature in signatures.items()}
        self._converted_outputs = {
            name: signature.outputs
            for name, signature in signatures.items()
            if any(map(_needs_converting, signature.outputs))
        }

    @property
    def is_steppable(self) -> bool:
        return self.manifest.format != "onnx"

    def status(self, method: str) -> MethodStatus:
        runner = self.runners[method]
        declined = runner.graph.declined
        return MethodStatus(
            providers=runner.session.providers if runner.session else [],
            is_stateful=bool(runner.graph.state),
            is_steppable=self.is_steppable,
            warnings=[f"it runs on the CPU provider: {declined}"] if declined else [],
        )

    def bundled_inputs(self) -> dict[str, list[Bundle]]:
        return self.manifest.bundled_inputs(self.folder)

    def sleep(self) -> None:
        self.sessions.sleep()

    def wake(self) -> None:
        self.sessions.wake()

    def instantiate(self, jobs: JobRunner) -> "CompiledInstance":
        return CompiledInstance(self, jobs)

    def fresh_state(self) -> list[Array]:
        return start_state(self.manifest.state, self.folder, [runner.graph for runner in self.runners.values()])

    def accepts(self, method: str, inputs: Sequence[Value]) -> bool:
        """Whether the program has the method, and the inputs fit its signature."""
        try:
            self._input_checks[method].check(inputs)
        except (KeyError, InvalidArgumentError):
            return False
        return True

    def run(self, method: str, inputs: Sequence[Value], state: list[Array], options: Any) -> list[Value]:
        try:
            self._input_checks[method].check(inputs)
            results = self.runners[method].run(inputs, state, options)
            return self._converted(method, results)
        except Error:
            raise
        except Exception as error:
            raise unforeseen("running the method", error) from error

    def run_checked(
        self, method: str, inputs: Sequence[Value], state: list[Array], options: Any, check: Check
    ) -> list[Value]:
        """Shows `check` the outputs before state changes. What it raises is passed on as it is."""
        with ExitStack() as commit:
            try:
                self._input_checks[method].check(inputs)
                results = commit.enter_context(self.runners[method].pending(inputs, state, options))
                outputs = self._converted(method, results)
            except Error:
                raise
            except Exception as error:
                raise unforeseen("running the method", error) from error
            check(outputs)
        return outputs

    def profile(self, method: str, inputs: Sequence[Value], jobs: JobRunner, options: Any) -> list[list[TimedKernel]]:
        self._input_checks[method].check(inputs)
        with still_cached():
            (self.folder / MANIFEST).stat()
            job = Profile(self.folder, self.runners[method].graph, self.manifest.state, self.target, list(inputs))
            return jobs.run(job, options)

    def _converted(self, method: str, results: Sequence[Array | None]) -> list[Value]:
        if method not in self._converted_outputs:
            return [*results]
        pairs = zip(self._converted_outputs[method], results, strict=True)
        return [spec.value if result is None else from_boundary(result, spec.dtype) for spec, result in pairs]


class CompiledInstance:
    """An `Instance`, whose state is a list of arrays that calls write in place."""

    def __init__(self, program: CompiledProgram, jobs: JobRunner) -> None:
        self._program = program
        self._jobs = jobs
        self._state: list[Array] | None = program.fresh_state()
        self._state_bytes = sum(array.nbytes for array in self._state)
        self._num_writes = 0
        self._is_torn = False
        self._lock = threading.Lock()
        forks.watch(self)

    def run(self, method: str, inputs: Sequence[Value], options: Any = None, check: Check | None = None) -> list[Value]:
        graph = self._program.runners[method].graph
        if not graph.state:
            outputs = self._program.run(method, inputs, [], options)
            if check is not None:
                check(outputs)
            return outputs
        with self._lock:
            state = self._whole_state()
            if check is None:
                outputs = self._program.run(method, inputs, state, options)
            else:
                outputs = self._program.run_checked(method, inputs, state, options, check)
            self._num_writes += bool(graph.updates)
            return outputs

    def attribute(self, method: str, name: str, stepper: Stepper | None = None) -> Array:
        attributes = self._program.manifest.methods[method].attributes
        if name not in attributes:
            raise NotFoundError(f"{method} has no attribute {name!r}; it has {list(attributes)[:20]}")
        place = attributes[name]
        if isinstance(place, Stored):
            return place.read(self._program.folder)
        pending = stepper.updates if stepper else {}
        with self._lock:
            return np.array(pending[place] if place in pending else self._read(place), order="C")

    def stepper(self, method: str, inputs: Sequence[Value], options: Any = None) -> Stepper:
        program = self._program
        if not program.is_steppable:
            raise InvalidArgumentError("an .onnx program has no instructions to step through", "NotSupported")
        with still_cached():
            folder = cache.writable(program.folder)
            plan = self._plan(folder, method, options)
        with self._lock:
            self._whole_state()
            copies = {index: self._read(index).copy() for index in plan.state}
            num_writes = self._num_writes
        return Stepper(plan, folder, program.target.on_cpu(), inputs, copies, num_writes)

    def profile(self, method: str, inputs: Sequence[Value], options: Any = None) -> list[list[TimedKernel]]:
        return self._program.profile(method, inputs, self._jobs, options)

    def commit(self, stepper: Stepper) -> None:
        updates = stepper.updates
        with self._lock:
            state = self._whole_state()
            if updates and stepper.state_version != self._num_writes:
                raise InvalidStateError("another call changed the module's state during this run, which is discarded")
            for index, value in updates.items():
                state[index] = to_boundary(value).copy()
            self._num_writes += bool(updates)

    def memory(self) -> Memory:
        program = self._program
        sessions = program.sessions
        return Memory(sessions.nbytes, self._state_bytes, program.call_bytes, sessions.is_any_open, id(program))

    def reset(self) -> None:
        with self._lock:
            self._is_torn = False
            self._whole_state()
            self._state = self._program.fresh_state()
            self._num_writes += 1

    def close(self) -> None:
        with self._lock:
            self._state = None

    def _plan(self, folder: Path, method: str, options: Any) -> StepPlan:
        """The method for stepping, which is compiled when it is first needed."""
        path = folder / f"plan-{list(self._program.manifest.methods).index(method)}"
        try:
            return msgspec.msgpack.decode(path.read_bytes(), type=StepPlan)
        except (FileNotFoundError, msgspec.DecodeError):
            self._jobs.run(CutIntoSteps(folder, method, path), options)
            return msgspec.msgpack.decode(path.read_bytes(), type=StepPlan)

    def _read(self, index: int) -> Array:
        """A tensor of state in its own dtype. The caller holds the lock."""
        return as_dtype(self._whole_state()[index], self._program.manifest.state[index].dtype)

    def _whole_state(self) -> list[Array]:
        """The caller holds the lock."""
        if self._state is None:
            raise InvalidStateError("the module is closed")
        if self._is_torn:
            raise InvalidStateError(
                "this process was forked while another thread was using the module's state; reset() or clone() it"
            )
        return self._state

    def _after_fork(self) -> None:
        """A call that held the lock may have been half-way through writing the state."""
        self._is_torn |= self._lock.locked()
        self._lock = threading.Lock()


def _needs_converting(output: Spec) -> bool:
    return output.frozen or output.dtype in (None, "bfloat16", "complex64", "complex128")
