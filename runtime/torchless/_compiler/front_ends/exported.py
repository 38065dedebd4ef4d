"""Compiles the methods of a program that was read into the IR."""

import itertools
from collections.abc import Collection, Set
from pathlib import Path

import msgspec
import numpy as np

from torchless._compiler.checking import Fused
from torchless._compiler.fusions import FOR_DECODING, ON_CPU, PORTABLE, SINGLE_TOKENS
from torchless._compiler.fusions.single_tokens import specialise
from torchless._compiler.lowering.graphs import Traced, trace
from torchless._compiler.lowering.steps import cut
from torchless._compiler.weights import WeightStore
from torchless._core.errors import InvalidProgramError, Missing, UnsupportedError
from torchless._core.manifest import CompiledMethod, Graph, Manifest, Request, Stored
from torchless._engine.step_plan import StepPlan
from torchless._engine.target import CPU
from torchless._graph.functionalize import functionalize
from torchless._graph.ir import Program, Region, TensorType, Value, values_in


class ExportedProgram:
    """A program as ONNX models in memory. It can be saved, in files that start with `stem`, if nothing is missing."""

    def __init__(self, program: Program, stem: str = "method") -> None:
        self._stem = stem
        self._program = program
        self.format = program.format
        self._fusions: dict[str, frozenset[str]] = {}
        self._warnings: dict[str, tuple[str, ...]] = {}
        self._file_numbers = itertools.count()
        self.signatures = {name: method.signature for name, method in program.methods.items()}
        self.bundled = {name: method.bundled for name, method in program.methods.items() if method.bundled}
        self.missing = [item for method in program.methods.values() for item in method.missing]
        self._bodies = {name: self._functional(method.body) for name, method in program.methods.items()}
        self._state = list(dict.fromkeys(owner for _, written in self._bodies.values() for owner in written))
        self._traced = {name: self._trace(name, ON_CPU) for name in self._bodies}
        self.stateful = {name for name, traced in self._traced.items() if traced.graph.state}
        self.missing += [item for traced in self._traced.values() for item in traced.missing]
        self.missing += self._overlaps()
        if not self.missing and not all(traced.complete for traced in self._traced.values()):
            raise InvalidProgramError("the program's graph uses a value that nothing computes")

    def save(self, folder: Path, weights: WeightStore, request: Request) -> Manifest:
        """Writes each method with all the fusions that the providers can run."""
        allowed = ON_CPU if request.providers == (CPU,) else PORTABLE
        methods = {}
        for name, method in self._program.methods.items():
            traced = self._traced[name]
            if not allowed >= traced.fusions:
                traced = self._trace(name, allowed)
            graph, self._fusions[name] = self._save(name, traced, folder, weights, SINGLE_TOKENS in allowed)
            attributes = {key: self._attribute(value, weights) for key, value in method.attributes.items()}
            bundled = tuple(map(weights.bundle, method.bundled))
            warnings = (*method.signature.warnings, *self._warnings.get(name, ()))
            signature = msgspec.structs.replace(method.signature, warnings=warnings)
            methods[name] = CompiledMethod(signature, graph, attributes, bundled)
        start = tuple(weights.start_value(np.asarray(value.data)) for value in self._state)
        return Manifest(request, self.format, methods, start)

    def fused(self, name: str, graph: Graph, folder: Path, weights: WeightStore) -> Fused:
        """The method's `graph`, as `save` wrote it, with its fusions and a way to compile it without some of them."""

        def without(fusions: Set[str]) -> Graph:
            kept = self._fusions[name] - fusions
            return self._save(name, self._trace(name, kept), folder, weights, SINGLE_TOKENS in kept)[0]

        return Fused(graph, self._fusions[name], without)

    def for_one_token(self, name: str) -> Traced:
        """A language model's method, with every size of its inputs fixed at 1."""
        body, written = self._bodies[name]
        types = {
            value: TensorType(value.type.dtype, (1,) * len(value.type.shape))
            for value in body.inputs
            if isinstance(value.type, TensorType)
        }
        return trace(body, written, self._state, types, fusions=FOR_DECODING)

    def cut(self, method: str, prefix: Path, weights: WeightStore, turned_off: tuple[str, ...]) -> StepPlan:
        """Cuts the method into one graph for each instruction, so that it can be run step by step."""
        return cut(*self._bodies[method], self._state, self._traced[method].values, prefix, weights, turned_off)

    def _trace(self, name: str, fusions: Collection[str]) -> Traced:
        traced = trace(*self._bodies[name], self._state, fusions=fusions)
        if traced.complete or not fusions:
            return traced
        plain = self._trace(name, ())
        if plain.complete:
            reason = "; ".join(map(str, traced.missing))
            self._warnings[name] = (f"it runs without fusions, because one of them failed to compile: {reason}",)
        return plain

    def _save(
        self, name: str, traced: Traced, folder: Path, weights: WeightStore, may_specialise: bool
    ) -> tuple[Graph, frozenset[str]]:
        """The graph in a new file, and the fusions that it has."""
        fusions = frozenset(traced.fusions)
        if may_specialise and specialise(traced.model, traced.notes, traced.graph.updates):
            fusions |= {SINGLE_TOKENS}
        graph = traced.save(folder / f"{self._stem}-{next(self._file_numbers)}.onnx", weights)
        fed = iter(graph.inputs)
        inputs = tuple(None if spec.frozen else next(fed) for spec in self.signatures[name].inputs)
        return msgspec.structs.replace(graph, inputs=inputs), fusions

    def _functional(self, body: Region) -> tuple[Region, dict[Value, Value]]:
        try:
            return functionalize(body)
        except UnsupportedError as error:
            self.missing.append(Missing("feature", "aliasing", str(error)))
            return Region([], [], []), {}

    def _attribute(self, value: Value, weights: WeightStore) -> int | Stored:
        """The attribute's index in the state if a method writes to it, and otherwise its stored value."""
        return self._state.index(value) if value in self._state else weights.start_value(np.asarray(value.data))

    def _overlaps(self) -> list[Missing]:
        """Refuses writes to buffers that share memory, as those of a `.pt2` can. Others would not see the write."""
        used = {value for method in self._program.methods.values() for value in values_in(method.body)}
        return [
            Missing("feature", "aliasing", f"the buffer {a.name} is written to, and shares memory with {b.name}")
            for a, b in itertools.product(self._state, used)
            if a is not b and np.may_share_memory(a.data, b.data) and np.shares_memory(a.data, b.data)
        ]
