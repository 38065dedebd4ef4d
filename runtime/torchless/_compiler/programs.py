"""Compiles the methods of a program that was read into the IR."""

import itertools
from collections.abc import Collection, Set
from pathlib import Path

import msgspec
import numpy as np

from torchless._compiler.fusions import ON_CPU, PORTABLE
from torchless._compiler.graphs import Traced, trace
from torchless._compiler.proof import Proof, trials
from torchless._compiler.single_tokens import specialise
from torchless._compiler.steps import cut
from torchless._compiler.weights import WeightStore
from torchless._engine.manifest import CompiledMethod, Manifest, Request, Stored
from torchless._engine.script import Script
from torchless._engine.target import CPU
from torchless._errors import InvalidProgramError, Missing, UnsupportedError
from torchless._formats.read import read_program
from torchless._formats.source import Source, malformed_as
from torchless._graph.functionalize import functionalize
from torchless._graph.ir import Region, Value, values_in


class Translation:
    """A `.pt2` or `.pte` as ONNX models in memory. It can be saved if nothing is missing."""

    def __init__(self, source: Source) -> None:
        self._program = program = read_program(source)
        self.format, self._max_bytes = program.format, source.max_bytes
        self.signatures = {name: method.signature for name, method in program.methods.items()}
        self.bundled = {name: method.bundled for name, method in program.methods.items() if method.bundled}
        self.missing = [item for method in program.methods.values() for item in method.missing]
        with malformed_as("the program's graph"):
            self._bodies = functional = {
                name: self._functional(method.body) for name, method in program.methods.items()
            }
            self._state = list(dict.fromkeys(owner for _, written in functional.values() for owner in written))
            self._traced = {name: self._trace(name, ON_CPU) for name in functional}
        self.stateful = {name for name, traced in self._traced.items() if traced.graph.state}
        self.missing += [item for traced in self._traced.values() for item in traced.missing]
        self.missing += self._overlaps()
        if not self.missing and not all(traced.complete for traced in self._traced.values()):
            raise InvalidProgramError("the program's graph uses a value that nothing computes")

    def save(self, folder: Path, weights: WeightStore, request: Request) -> Manifest:
        methods, start = {}, tuple(weights.start_value(np.asarray(value.data)) for value in self._state)
        fusions = ON_CPU if request.providers == (CPU,) else PORTABLE
        for index, (name, method) in enumerate(self._program.methods.items()):
            traced = self._proven(name, fusions, Proof(folder, weights, start, self._max_bytes))
            specialise(traced)
            graph = traced.save(folder / f"method-{index}.onnx", weights)
            fed = iter(graph.inputs)
            inputs = tuple(None if spec.frozen else next(fed) for spec in method.signature.inputs)
            attributes = {key: self._attribute(value, weights) for key, value in method.attributes.items()}
            graph, bundled = msgspec.structs.replace(graph, inputs=inputs), map(weights.bundle, method.bundled)
            methods[name] = CompiledMethod(method.signature, graph, attributes, tuple(bundled))
        return Manifest(request, self.format, methods, start)

    def cut(self, method: str, prefix: Path, weights: WeightStore) -> Script:
        """The method for stepping."""
        return cut(*self._bodies[method], self._state, self._traced[method].values, prefix, weights)

    def _trace(self, name: str, fusions: Collection[str]) -> Traced:
        traced = trace(*self._bodies[name], self._state, fusions=fusions)
        return self._trace(name, ()) if fusions and not traced.complete else traced

    def _proven(self, name: str, fusions: Set[str], proof: Proof) -> Traced:
        """The method with those of the fusions that it has, if it then gives the same answers, or else with none."""
        fused = self._traced[name]
        if not fusions >= fused.fusions:
            fused = self._trace(name, fusions)
        if not fused.fusions:
            return fused
        plain, method = self._trace(name, ()), self._program.methods[name]
        return fused if proof.holds(plain, fused, trials(method.signature, method.bundled)) else plain

    def _functional(self, body: Region) -> tuple[Region, dict[Value, Value]]:
        try:
            return functionalize(body)
        except UnsupportedError as error:
            self.missing.append(Missing("feature", "aliasing", str(error)))
            return Region([], [], []), {}

    def _attribute(self, value: Value, weights: WeightStore) -> int | Stored:
        return self._state.index(value) if value in self._state else weights.start_value(np.asarray(value.data))

    def _overlaps(self) -> list[Missing]:
        """A `.pt2` keeps buffers that are views of one another so, and a write to one should show in the other."""
        used = {value for method in self._program.methods.values() for value in values_in(method.body)}
        return [
            Missing("feature", "aliasing", f"the buffer {a.name} is written to, and shares memory with {b.name}")
            for a, b in itertools.product(self._state, used)
            if a is not b and np.may_share_memory(a.data, b.data) and np.shares_memory(a.data, b.data)
        ]
