"""Calls compiled graphs, and commits their changes to state once they have succeeded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchless._dtypes import BFLOAT16, Array
from torchless._engine.cache import Pin
from torchless._engine.inputs import check_inputs
from torchless._engine.manifest import FAILURE, CompiledMethod, Graph, Manifest, boundary_dtype
from torchless._engine.session import Session
from torchless._engine.target import Target
from torchless._errors import InvalidArgumentError
from torchless._signature import Value


class Runner:
    """One graph with its session."""

    def __init__(self, graph: Graph, folder: Path, target: Target) -> None:
        self.graph = graph
        self.session = Session(folder / graph.file, target) if graph.file else None
        updates = [name for update in graph.updates for name in (update.values, update.indices)]
        names = (*graph.outputs, *updates, *graph.shapes.values(), FAILURE if graph.checks else None)
        self._fetched = list(dict.fromkeys(filter(None, names)))

    def run(self, inputs: Sequence[Value], state: list[Array], options: Any = None) -> list[Array | None]:
        """The outputs, with None for those that are frozen. The caller holds whatever lock guards `state`."""
        graph = self.graph
        if self.session is None:
            return [None] * len(graph.outputs)
        feed = {name: _feedable(value) for name, value in zip(graph.inputs, inputs, strict=True) if name}
        feed.update({name: state[index] for name, index in graph.state.items()})
        results = dict(zip(self._fetched, self.session.run(self._fetched, feed, options), strict=True))
        if graph.checks and (failure := int(results[FAILURE])) < len(graph.checks):
            raise InvalidArgumentError(graph.checks[failure])
        results.update({name: results[name].reshape(results[shape]) for name, shape in graph.shapes.items()})
        for update in graph.updates:
            if update.indices is None:
                state[update.state] = results[update.values]
            else:
                state[update.state][(slice(None),) * update.dim + (results[update.indices],)] = results[update.values]
        return [results[name] if name else None for name in graph.outputs]


class Executable:
    """A compiled program, shared by all its modules. It holds no state, and is thread-safe."""

    def __init__(self, folder: Path, target: Target) -> None:
        self.folder, self.target = folder, target
        self._pin = Pin(folder)  # state's start values, and the graphs for stepping, are read from it later
        self.manifest = Manifest.read(folder)
        self.runners = {name: Runner(method.graph, folder, target) for name, method in self.manifest.methods.items()}

    def fresh_state(self) -> list[Array]:
        start = (stored.read(self.folder) for stored in self.manifest.state)
        return [array.astype(boundary_dtype(array.dtype), copy=False) for array in start]

    def run(
        self, method: CompiledMethod, inputs: Sequence[Value], state: list[Array], options: Any = None
    ) -> list[Value]:
        signature = method.signature
        check_inputs(signature, inputs)
        results = self.runners[signature.name].run(inputs, state, options)
        return [
            spec.value if result is None else from_boundary(result, spec.dtype)
            for spec, result in zip(signature.outputs, results, strict=True)
        ]


def from_boundary(result: Array, dtype: str | None) -> Value:
    """A graph's output as a tensor of `dtype`, or with none, as a Python scalar."""
    if dtype is None:
        scalar: Value = result.item()
        return scalar
    return result.astype(BFLOAT16) if dtype == "bfloat16" else result


def _feedable(value: Value) -> Array:
    array = np.asarray(value)
    if array.flags.c_contiguous and array.flags.aligned and array.dtype != BFLOAT16:
        return array
    return np.array(array, boundary_dtype(array.dtype), order="C")
