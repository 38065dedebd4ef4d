"""Runs a method one instruction at a time."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchless._core.dtypes import Array
from torchless._core.signature import Value
from torchless._engine.runner import Runner, from_boundary
from torchless._engine.step_plan import Copy, Jump, Run, StepPlan
from torchless._engine.target import Target


@dataclass(frozen=True)
class Step:
    """An instruction that has just run. Weights and literals are part of it, and are not among its `inputs`."""

    index: int
    operator: str
    inputs: list[Value]
    outputs: list[Value]
    seconds: float


class Stepper:
    def __init__(
        self,
        plan: StepPlan,
        folder: Path,
        target: Target,
        inputs: Sequence[Value],
        state: Mapping[int, Array],
        state_version: int,
    ) -> None:
        self.state_version = state_version
        """Tells its owner whether the state has changed since `state` was copied from it."""
        self._plan = plan
        self._folder = folder
        self._target = target
        self._registers: dict[int, Value] = dict(zip(plan.inputs, inputs, strict=True))
        self._registers |= {register: state[index] for index, register in plan.state.items()}
        self._next = 0
        self._needed_until = _lifetimes(plan)
        self._advance_to_instruction()

    @property
    def finished(self) -> bool:
        return self._next == len(self._plan.operations)

    @property
    def outputs(self) -> list[Value]:
        return [self._registers[register] for register in self._plan.outputs]

    @property
    def updates(self) -> dict[int, Value]:
        """The state that has been written so far."""
        return {index: self._registers[at] for index, at in self._plan.updates.items() if at in self._registers}

    def step(self) -> Step | None:
        """Runs the next instruction, or gives None at the end. If it fails, it is still the next."""
        self._advance_to_instruction()
        operation = None if self.finished else self._plan.operations[self._next]
        if not isinstance(operation, Run):
            return None
        step = self._run(operation)
        self._advance_to_instruction()
        return step

    def _advance_to_instruction(self) -> None:
        """Does the jumps and copies that lie between two instructions, and drops the registers that are dead."""
        while not self.finished:
            operation = self._plan.operations[self._next]
            if isinstance(operation, Run):
                if operation.index is not None:
                    break
                self._run(operation)
                continue
            values = [self._registers[register] for register in operation.reads]
            self._next += 1
            if isinstance(operation, Copy):
                self._registers.update(zip(operation.writes, values, strict=True))
            elif not values or bool(values[0]) != operation.unless:
                self._next = operation.target
        self._registers = {
            at: value for at, value in self._registers.items() if self._needed_until.get(at, -1) >= self._next
        }

    def _run(self, run: Run) -> Step:
        # The session is not kept: a large model has thousands of them, each with threads and repacked weights.
        runner = Runner(run.graph, self._folder, self._target)
        inputs = [self._registers[at] for at in run.reads]
        start = time.perf_counter()
        results = runner.run(inputs, [])
        seconds = time.perf_counter() - start
        outputs = [None if r is None else from_boundary(r, dtype) for r, dtype in zip(results, run.dtypes, strict=True)]
        self._registers.update(zip(run.writes, outputs, strict=True))
        self._next += 1
        return Step(run.index or 0, run.operator, inputs, outputs, seconds)


def _lifetimes(plan: StepPlan) -> dict[int, int]:
    """The last position at which each register may be read."""
    last: dict[int, int] = {}
    for position, operation in enumerate(plan.operations):
        if isinstance(operation, Jump):
            # A jump backwards closes a loop, whose body will read its registers again.
            for earlier in plan.operations[operation.target : position]:
                last.update(dict.fromkeys(earlier.reads, position))
        last.update(dict.fromkeys(operation.reads, position))
    return last | dict.fromkeys([*plan.outputs, *plan.updates.values()], len(plan.operations))
