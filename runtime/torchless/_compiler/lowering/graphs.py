"""Turns a region of the IR into an ONNX model that the engine can call."""

import functools
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import onnx_ir as ir

from torchless._compiler.editing import name_nodes_apart
from torchless._compiler.fusions import CACHES
from torchless._compiler.fusions.caches import InPlace, take_over_inputs
from torchless._compiler.lowering.lowerer import Lowerer, to_tensor, unknown_operators
from torchless._compiler.weights import WeightStore
from torchless._core.errors import Missing
from torchless._core.manifest import FAILURE, Graph, Update, boundary_dtype
from torchless._graph.ir import Region, Value, values_in
from torchless._trace import Builder, Complex, Rows, Tensor, bounds, size_vector
from torchless._trace.tensor import SMALL


@dataclass(frozen=True)
class Traced:
    model: ir.Model
    graph: Graph
    """It has no file yet, and an input name for each input of the region."""
    values: Mapping[Value, Any]
    missing: Sequence[Missing] = ()
    complete: bool = True
    fusions: Set[str] = frozenset()
    """The fusions that were applied to the model."""
    notes: Mapping[ir.Value, object] = field(default_factory=dict)

    def save(self, path: Path, weights: WeightStore) -> Graph:
        if not self.model.graph.outputs:
            return self.graph
        for value in self.model.graph.initializers.values():
            if isinstance(value.const_value, ir.Tensor):
                value.const_value = weights.external(value.name, value.const_value.numpy())
        name_nodes_apart(self.model)
        path.write_bytes(ir.to_proto(self.model).SerializeToString())
        return msgspec.structs.replace(self.graph, file=path.name)


def trace(
    region: Region,
    written: Mapping[Value, Value],
    state: Sequence[Value],
    types: Mapping[Value, Any] | None = None,
    fixed: Mapping[Value, Any] | None = None,
    fusions: Collection[str] = (),
) -> Traced:
    """`region` is free of mutation. `state` is the whole program's, and `written` has this region's final values.

    For a region that is part of a method, `types` has its inputs' types and `fixed` the constants that it takes.
    """
    with Builder() as builder:
        lowerer = Lowerer(builder, fusions)
        inputs = tuple(f"input_{index}" for index in range(len(region.inputs)))
        for name, value in zip(inputs, region.inputs, strict=True):
            lowerer.add_input(value, name, (types or {}).get(value))
        for value, constant in (fixed or {}).items():
            lowerer.fix(value, constant)
        used = {*values_in(region), *written, *written.values()}
        fed = {f"state_{index}": index for index, value in enumerate(state) if value in used}
        before = {state[index]: lowerer.add_input(state[index], name) for name, index in fed.items()}
        lowerer.run(region)
        if lowerer.incomplete:
            missing = unknown_operators(region) + lowerer.missing
            return Traced(builder.finish(), Graph(None, (), (), fed), {}, missing, False)
        outputs = _Outputs(builder)
        results = tuple(outputs.result(lowerer.read(v)) if isinstance(v, Value) else None for v in region.outputs)
        indices = {value: index for index, value in enumerate(state)}
        for owner, final in written.items():
            outputs.update(indices[owner], before[owner], lowerer.read(final))
        if builder.messages:
            builder.output(builder.first_failure(), FAILURE)
        lowerer.fuser.finish(builder)
        graph = Graph(None, inputs, results, fed, tuple(outputs.updates), tuple(builder.messages), outputs.shapes)
        model = builder.finish()
    if not take_over_inputs(model.graph, outputs.caches):
        return trace(region, written, state, types, fixed, set(fusions) - {CACHES})
    return Traced(model, graph, lowerer.traced, fusions=lowerer.fuser.used, notes=builder.notes)


class _Outputs:
    """Adds the outputs of a graph, and describes them for the engine."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._shared = functools.cache(self._add)  # the caches of all layers change at the same rows
        self.shapes: dict[str, str] = {}
        self.updates: list[Update] = []
        self.caches: list[InPlace] = []

    def result(self, value: Any) -> str:
        tensor = value.pairs() if isinstance(value, Complex) else to_tensor(value)
        reshaped = self._builder.made_by(tensor, "Reshape")
        if not reshaped or bounds(tensor.numel)[1] <= SMALL:
            return self._add(tensor)
        name = self._add(reshaped[0])
        self.shapes[name] = self._add(size_vector(tensor.shape))
        return name

    def update(self, index: int, before: Any, after: Any) -> None:
        if isinstance(after, Complex):
            self.updates.append(Update(index, self._add(after.pairs())))
            return
        cache = self._builder.notes.get(after.value)
        if isinstance(cache, InPlace) and cache.base.value is before.value:
            self._builder.main.outputs.append(cache.present.value)  # with no node between, which would copy it
            self.caches.append(cache)
            self.updates.append(Update(index, str(cache.present.value.name), in_place=cache.span))
            return
        changes = _changed_rows(before, after)
        if changes is None:
            self.updates.append(Update(index, self._add(after)))
            return
        for rows in changes:
            self.updates.append(Update(index, self._add(rows.values), self._shared(rows.indices), rows.dim))

    def _add(self, tensor: Tensor) -> str:
        name = f"output_{len(self._builder.main.outputs)}"
        self._builder.output(tensor.to(boundary_dtype(tensor.dtype)), name)
        return name


def _changed_rows(before: Tensor, after: Tensor) -> list[Rows] | None:
    """The row updates that lead from `before` to `after`, if nothing else does."""
    changes: list[Rows] = []
    while after.value is not before.value:
        if after.rows is None:
            return None
        changes.insert(0, after.rows)
        after = after.rows.base
    return changes
