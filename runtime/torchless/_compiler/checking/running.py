"""Makes a series of calls on one graph, from fresh state, and keeps what they give."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchless._compiler.checking.samples import Inputs
from torchless._core.dtypes import Array
from torchless._core.errors import Error, OutOfMemoryError
from torchless._core.manifest import Graph, Stored
from torchless._core.signature import Signature, Value
from torchless._engine.inputs import check_inputs
from torchless._engine.runner import Runner, start_state
from torchless._engine.target import Target
from torchless._engine.verification import deadline


class NoVerdictError(Exception):
    """Time or memory ran out, which says nothing about the answer."""


@dataclass(frozen=True)
class Subject:
    """A method, with all that running one of its graphs takes."""

    signature: Signature
    folder: Path
    start: Sequence[Stored]
    """The program's state as it starts."""
    target: Target

    def runner(self, graph: Graph) -> Runner:
        try:
            return Runner(graph, self.folder, self.target)
        except OutOfMemoryError as error:
            raise NoVerdictError("a session ran out of memory") from error


class Series:
    """Calls in order on one fresh state. `watched` has the tensors of state that count as results too."""

    def __init__(self, subject: Subject, runner: Runner, watched: Sequence[int], timeout_s: float) -> None:
        self._signature = subject.signature
        self._runner = runner
        self._watched = watched
        self._timeout_s = timeout_s
        self._state = start_state(subject.start, subject.folder, [runner.graph]) if runner.graph.state else []

    def call(self, inputs: Inputs, *extra: Value) -> list[Array]:
        """The call's results. `extra` follows its own inputs. A call that raises leaves the state as it was."""
        check_inputs(self._signature, inputs)
        with deadline(self._timeout_s) as stop:
            # A session may go on to serve, and would otherwise keep the memory of its largest call.
            stop._options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
            try:
                outputs = self._runner.run([*inputs, *extra], self._state, stop._options)
            except OutOfMemoryError as error:
                raise NoVerdictError("a call ran out of memory") from error
            except Error as error:
                if stop.is_set():
                    raise NoVerdictError(f"a call took more than {self._timeout_s:g} s") from error
                raise
        results = [output for output in outputs if output is not None]
        return [np.array(result) for result in (*results, *(self._state[index] for index in self._watched))]


def watched_state(graph: Graph, start: Sequence[Stored], largest_cache: int = 2**18) -> list[int]:
    """The state that a graph writes, which counts because another method may read it.

    A cache of over `largest_cache` elements is left out, unless the method returns nothing. Its new rows show in the
    next call.
    """
    is_silent = not any(graph.outputs)
    watched = set()
    for update in graph.updates:
        is_cache = update.indices is not None or update.in_place is not None
        if is_silent or not is_cache or np.prod(start[update.state].shape) <= largest_cache:
            watched.add(update.state)
    return sorted(watched)


def shows_anything(results: Sequence[Array]) -> bool:
    """False if a result is all NaN, as it would be from a wrong graph too."""
    return not any(result.size and np.isnan(result).all() for result in results)
