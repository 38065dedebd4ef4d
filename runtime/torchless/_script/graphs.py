"""Asks the compiler for the types of results and for the graphs of segments, and remembers its answers."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from torchless._core import forks
from torchless._core.dtypes import DTYPES, Array
from torchless._core.errors import InternalError, InvalidArgumentError, LoadError, OutOfMemoryError
from torchless._core.manifest import Graph, still_cached
from torchless._engine import arena
from torchless._engine.jobs import JobRunner
from torchless._engine.runner import Runner, from_boundary
from torchless._engine.stop_checks import holding
from torchless._engine.target import Target
from torchless._script.jobs import CompileSegment, InferTypes
from torchless._script.plans import Kernel, Operand, Pattern, Plan, operands_in

_MAX_ANSWERS = 2**16
_MAX_SESSIONS = 256
_MAX_COPIES_OF_WEIGHTS = 4  # a session repacks most of the weights that it uses
_MIN_SESSION_BUDGET = 2**27
_SMALL_NUMEL = 2**14  # a segment with no tensor larger than this gains nothing from threads


class Graphs:
    """The kernels and compiled segments of one program, shared by its modules. Thread-safe."""

    def __init__(self, folder: Path, target: Target, weights: Sequence[Array]) -> None:
        self._folder = folder
        self._target = target
        self.weights = weights
        self._weight_bytes = sum(weight.nbytes for weight in weights)
        self._session_budget = max(_MIN_SESSION_BUDGET, _MAX_COPIES_OF_WEIGHTS * self._weight_bytes)
        self._kernels: dict[tuple[str, Pattern], Kernel | str] = {}
        self.warnings: dict[str, None] = {}
        """The warnings from checking the compiled segments, as an ordered set."""
        self._folded: dict[object, Array] = {}
        self._runners: OrderedDict[Plan, Runner] = OrderedDict()
        self._session_bytes = 0
        self._lock = threading.Lock()
        self._compiling = threading.Lock()
        forks.watch(self)

    @property
    def nbytes(self) -> int:
        """What its sessions take. They are opened as calls need them, and will then need the weights at least once."""
        return max(self._session_bytes, self._weight_bytes)

    @property
    def is_awake(self) -> bool:
        return bool(self._runners)

    def sleep(self) -> None:
        with self._lock:
            self._runners.clear()
            self._session_bytes = 0

    def kernel(self, op: str, pattern: Pattern, jobs: JobRunner, options: Any) -> Kernel | str:
        """The kernel, or why the operator cannot take these arguments."""
        found = self._kernels.get((op, pattern))
        if found is None:
            if len(self._kernels) > _MAX_ANSWERS:
                self._kernels.clear()
            found = self._kernels.setdefault((op, pattern), jobs.run(InferTypes(op, pattern), options))
        return found

    def fold(self, kernel: Kernel, operands: Sequence[Array], jobs: JobRunner, options: Any) -> Array:
        """The result of arithmetic on sizes, which comes out the same on every call with the same shapes."""
        key = (kernel, *(operand.tobytes() for operand in operands))
        found = self._folded.get(key)
        if found is None:
            if len(self._folded) > _MAX_ANSWERS:
                self._folded.clear()
            inputs = tuple((operand, None) for operand in operands_in(kernel.pattern))
            input_numbers = tuple(range(-1, -1 - len(inputs), -1))
            plan = Plan(inputs, nodes=((kernel, input_numbers),), outputs=(0,))
            found = self.run(plan, operands, [kernel.results[0].dtype], jobs, options)[0].copy()  # out of the arena
            self._folded[key] = found
        return found

    def run(
        self, plan: Plan, feed: Sequence[Array], dtypes: Sequence[str | None], jobs: JobRunner, options: Any
    ) -> list[Array]:
        runner = self._recent(plan)
        if runner is None:
            with holding(self._compiling, options):  # calls that arrive together usually want the same graph
                runner = self._recent(plan) or self._remember(plan, self._load(plan, feed, jobs, options))
        results = zip(runner.run(feed, [], options), dtypes, strict=True)
        return [np.asarray(from_boundary(np.asarray(result), dtype)) for result, dtype in results]

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._compiling = threading.Lock()

    def _recent(self, plan: Plan) -> Runner | None:
        with self._lock:
            runner = self._runners.get(plan)
            if runner is not None:
                self._runners.move_to_end(plan)
            return runner

    def _remember(self, plan: Plan, runner: Runner) -> Runner:
        with self._lock:
            self._runners[plan] = runner
            self._session_bytes += _bytes_of(runner)
            while len(self._runners) > _MAX_SESSIONS or self._session_bytes > self._session_budget:
                _, oldest = self._runners.popitem(last=False)
                self._session_bytes -= _bytes_of(oldest)
        return runner

    def _load(self, plan: Plan, feed: Sequence[Array], jobs: JobRunner, options: Any) -> Runner:
        """Opens the plan's graph from the cache entry, compiling it first if it is not there."""
        path = self._folder / f"segment-{hashlib.sha256(repr(plan).encode()).hexdigest()[:32]}"
        types = [operand for operand, _ in plan.inputs]
        types += [result for kernel, _ in plan.nodes for result in kernel.results]
        arena.require_possible(max(map(_static_bytes, types), default=0))  # before the compiler runs it as a check
        is_small = all(None not in shape and math.prod(shape) <= _SMALL_NUMEL for _, shape in types)
        target = replace(self._target, threads=1) if is_small else self._target

        def stored() -> Graph:
            return msgspec.msgpack.decode(path.read_bytes(), type=Graph)

        def opened(graph: Graph) -> Runner:
            # Each shape has sessions of its own, and an arena for each would keep the peak of every shape.
            runner = Runner(graph, self._folder, target, own_arena=False)
            if graph.warning:
                self.warnings[graph.warning] = None
            return runner

        with suppress(OSError, msgspec.DecodeError, LoadError):
            graph = stored()
            if not graph.timed_out:  # one whose check timed out is compiled and checked again
                return opened(graph)
        with still_cached():
            try:
                jobs.run(CompileSegment(plan, path, target, feed, try_out=jobs.is_isolated), options)
                return opened(stored())
            except (InternalError, OutOfMemoryError):
                raise
            except LoadError as error:
                raise InvalidArgumentError(f"the method cannot run on these inputs: {error}", error.code) from error


def _bytes_of(runner: Runner) -> int:
    return runner.session.nbytes if runner.session else 0


def _static_bytes(operand: Operand) -> int:
    if operand.dtype is None or None in operand.shape:
        return 0
    return int(math.prod(operand.shape)) * DTYPES[operand.dtype].itemsize
