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
from torchless._core.dtypes import Array
from torchless._core.errors import InternalError, InvalidArgumentError, LoadError, OutOfMemoryError
from torchless._core.manifest import Graph, still_cached
from torchless._engine.jobs import JobRunner
from torchless._engine.runner import Runner, from_boundary
from torchless._engine.stop_checks import holding
from torchless._engine.target import Target
from torchless._script.jobs import CompileSegment, InferTypes
from torchless._script.plans import Kernel, Pattern, Plan, operands_in

_MAX_ANSWERS = 2**16
_MAX_SESSIONS = 256
_MAX_COPIES_OF_WEIGHTS = 4  # a session repacks most of the weights that it uses
_MIN_WEIGHT_BUDGET = 2**28
_SMALL_NUMEL = 2**14  # a segment with no tensor larger than this gains nothing from threads


class Graphs:
    """The kernels and compiled segments of one program, shared by its modules. Thread-safe."""

    def __init__(self, folder: Path, target: Target, weights: Sequence[Array]) -> None:
        self._folder = folder
        self._target = target
        self.weights = weights
        self._weight_budget = max(_MIN_WEIGHT_BUDGET, _MAX_COPIES_OF_WEIGHTS * sum(weight.nbytes for weight in weights))
        self._kernels: dict[tuple[str, Pattern], Kernel | str] = {}
        self.warnings: dict[str, None] = {}
        """The warnings from checking the compiled segments, as an ordered set."""
        self._folded: dict[object, Array] = {}
        self._runners: OrderedDict[Plan, tuple[Runner, int]] = OrderedDict()
        self._lock = threading.Lock()
        self._compiling = threading.Lock()
        forks.watch(self)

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
            found = self.run(plan, operands, [kernel.results[0].dtype], jobs, options)[0]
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
            found = self._runners.get(plan)
            if found is None:
                return None
            self._runners.move_to_end(plan)
            return found[0]

    def _remember(self, plan: Plan, runner: Runner) -> Runner:
        size = sum(self.weights[weight].nbytes for _, weight in plan.inputs if weight is not None)
        with self._lock:
            self._runners[plan] = runner, size
            while len(self._runners) > _MAX_SESSIONS or self._weight_bytes_in_use() > self._weight_budget:
                self._runners.popitem(last=False)
        return runner

    def _weight_bytes_in_use(self) -> int:
        return sum(size for _, size in self._runners.values())

    def _load(self, plan: Plan, feed: Sequence[Array], jobs: JobRunner, options: Any) -> Runner:
        """Opens the plan's graph from the cache entry, compiling it first if it is not there."""
        path = self._folder / f"segment-{hashlib.sha256(repr(plan).encode()).hexdigest()[:32]}"
        types = [operand for operand, _ in plan.inputs]
        types += [result for kernel, _ in plan.nodes for result in kernel.results]
        is_small = all(None not in shape and math.prod(shape) <= _SMALL_NUMEL for _, shape in types)
        target = replace(self._target, threads=1) if is_small else self._target

        def stored() -> Graph:
            return msgspec.msgpack.decode(path.read_bytes(), type=Graph)

        def opened(graph: Graph) -> Runner:
            runner = Runner(graph, self._folder, target)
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
