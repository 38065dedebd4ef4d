"""Calls compiled graphs, and commits their changes to state once they have succeeded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from torchless._core.dtypes import BFLOAT16, DTYPES, Array
from torchless._core.errors import InvalidArgumentError
from torchless._core.manifest import FAILURE, Graph, Stored, boundary_dtype
from torchless._core.signature import Value
from torchless._engine import arena
from torchless._engine.in_place import Caches, cached_in_place, empty_caches
from torchless._engine.placement import session_for
from torchless._engine.target import Target


class Runner:
    """One graph with its session, to which `asleep` and `own_arena` are passed."""

    def __init__(
        self, graph: Graph, folder: Path, target: Target, *, asleep: bool = False, own_arena: bool = True
    ) -> None:
        self.graph = graph
        in_place = cached_in_place([graph])
        self.session = session_for(graph, folder, target, asleep=asleep, own_arena=own_arena) if graph.file else None
        self._updates = [update for update in graph.updates if not update.in_place]
        updates = [name for update in self._updates for name in (update.values, update.indices)]
        names = (*graph.outputs, *updates, *graph.shapes.values(), FAILURE if graph.checks else None)
        self._fetched = list(dict.fromkeys(filter(None, names)))
        self._only_outputs = self._fetched == list(graph.outputs)
        self._state = {name: index for name, index in graph.state.items() if index not in in_place}
        self._caches = Caches(graph, self.session, self._fetched) if in_place and self.session else None
        self.in_float: Runner | None = None
        """For the calls that a calibrated graph does not admit. Its session is opened by the first of them."""
        if graph.calibrated:
            float_graph = replace(graph, file=graph.calibrated.float_file, calibrated=None)
            self.in_float = Runner(float_graph, folder, target, asleep=True, own_arena=own_arena)

    def moved_to(self, folder: Path) -> None:
        """Tells the session that its graph's folder has been renamed."""
        if self.session:
            self.session.moved_to(folder / str(self.graph.file))

    def for_inputs(self, inputs: Sequence[Value]) -> "Runner":
        """Itself, or its float32 twin if the inputs are unlike those that it was calibrated on."""
        return self.in_float if self.in_float and not self.graph.admits(inputs) else self

    def run(self, inputs: Sequence[Value], state: list[Array], options: Any = None) -> Sequence[Array | None]:
        """The outputs, with None for those that are frozen. The caller holds whatever lock guards `state`."""
        if self.in_float and not self.graph.admits(inputs):
            return self.in_float.run(inputs, state, options)
        if self.session and not self.graph.updates:
            fetched = self.session.run(self._fetched, self._feed(inputs, state), options)
            return fetched if self._only_outputs else self._outputs(self._checked(fetched))
        with self.pending(inputs, state, options) as outputs:
            return outputs

    @contextmanager
    def pending(self, inputs: Sequence[Value], state: list[Array], options: Any) -> Iterator[Sequence[Array | None]]:
        """Gives what `run` returns. State changes when the body ends, and stays as it was if the body raises."""
        if self.session is None:
            yield [None] * len(self.graph.outputs)
            return
        if self.in_float:  # a calibrated graph has no state
            yield self.run(inputs, state, options)
            return
        feed = self._feed(inputs, state)
        if self._caches:
            with self._caches.bound(feed, state) as binding:
                results = self._checked(self.session.run_bound(binding, feed, options))
                yield self._outputs(results)
        else:
            results = self._checked(self.session.run(self._fetched, feed, options))
            yield self._outputs(results)
        self._commit(results, state)

    def _feed(self, inputs: Sequence[Value], state: list[Array]) -> dict[str, Array]:
        feed = {name: to_boundary(value) for name, value in zip(self.graph.inputs, inputs, strict=True) if name}
        for name, index in self._state.items():
            feed[name] = state[index]
        return feed

    def _checked(self, fetched: list[Array]) -> dict[str, Array]:
        graph = self.graph
        results = dict(zip(self._fetched, fetched, strict=True))
        first_failed = int(results[FAILURE]) if graph.checks else 0
        if first_failed < len(graph.checks):
            raise InvalidArgumentError(graph.checks[first_failed])
        try:
            for name, shape in graph.shapes.items():
                results[name] = results[name].reshape(results[shape])
        except ValueError as error:
            raise InvalidArgumentError(f"the method cannot run on these inputs: {error}") from error
        return results

    def _outputs(self, results: dict[str, Array]) -> list[Array | None]:
        return [results[name] if name else None for name in self.graph.outputs]

    def _commit(self, results: dict[str, Array], state: list[Array]) -> None:
        for update in self._updates:
            values = results[update.values]
            if update.indices is not None:
                state[update.state][(slice(None),) * update.dim + (results[update.indices],)] = values
            elif arena.is_shared() and state[update.state].shape == values.shape:
                state[update.state][...] = values  # in the arena, it would keep a whole region from being given back
            else:
                state[update.state] = values


def start_state(start: Sequence[Stored], folder: Path, graphs: Sequence[Graph]) -> list[Array]:
    """State as it starts, in the form that the graphs take it."""
    caches = empty_caches({index: start[index].shape for index in cached_in_place(graphs) if not start[index].file})
    arrays = (caches[index] if index in caches else stored.read(folder) for index, stored in enumerate(start))
    return [to_boundary(array) for array in arrays]


def from_boundary(result: Array, dtype: str | None) -> Value:
    """A graph's output as a tensor of `dtype`, or with none, as a Python scalar."""
    if dtype is None:
        if result.size != 1:
            raise InvalidArgumentError("the file calls a result a scalar, but it is a tensor", "InvalidProgram")
        scalar: Value = result.item()
        return scalar
    return as_dtype(result, dtype)


def as_dtype(array: Array, dtype: str) -> Array:
    """The inverse of `to_boundary`."""
    if dtype.startswith("complex"):
        return np.ascontiguousarray(array).view(DTYPES[dtype])[..., 0]
    return array.astype(BFLOAT16) if dtype == "bfloat16" else array


def to_boundary(value: Value) -> Array:
    """The value in the form that a graph takes it."""
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.type is not BFLOAT16.type:
        return array
    return np.array(array, boundary_dtype(array.dtype), order="C")
