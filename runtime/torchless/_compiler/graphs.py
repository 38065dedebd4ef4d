"""Turns a region of the IR into an ONNX model that the engine can call."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import onnx_ir as ir

from torchless._compiler.lower import Lowerer, to_tensor, unknown_operators
from torchless._compiler.weights import WeightStore
from torchless._engine.manifest import FAILURE, Graph, Update, boundary_dtype
from torchless._errors import Missing
from torchless._graph.ir import Region, Value, values_in
from torchless._trace import Builder, Rows, Tensor, bounds, size_vector
from torchless._trace.tensor import SMALL


@dataclass(frozen=True)
class Traced:
    model: ir.Model
    graph: Graph
    """It has no file yet, and an input name for each input of the region."""
    values: Mapping[Value, Any]
    missing: Sequence[Missing] = ()
    complete: bool = True

    def save(self, path: Path, weights: WeightStore) -> Graph:
        if not self.model.graph.outputs:
            return self.graph
        for value in self.model.graph.initializers.values():
            if value.const_value is not None:
                value.const_value = weights.external(value.name, value.const_value.numpy())
        path.write_bytes(ir.to_proto(self.model).SerializeToString())
        return msgspec.structs.replace(self.graph, file=path.name)


def trace(
    region: Region,
    written: Mapping[Value, Value],
    state: Sequence[Value],
    types: Mapping[Value, Any] | None = None,
    fixed: Mapping[Value, Any] | None = None,
) -> Traced:
    """`region` is free of mutation. `state` is the whole program's, and `written` has this region's final values.

    For a region that is part of a method, `types` has its inputs' types and `fixed` the constants that it takes.
    """
    with Builder() as builder:
        lowerer = Lowerer(builder)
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
            return Traced(
                builder.finish(),
                Graph(None, (), (), fed),
                {},
                unknown_operators(region) + lowerer.missing,
                complete=False,
            )

        def output(tensor: Tensor) -> str:
            name = f"output_{len(builder.main.outputs)}"
            builder.output(tensor.to(boundary_dtype(tensor.dtype)), name)
            return name

        def result(tensor: Tensor) -> str:
            if not (reshaped := builder.made_by(tensor, "Reshape")) or bounds(tensor.numel)[1] <= SMALL:
                return output(tensor)
            name = output(reshaped[0])
            shapes[name] = output(size_vector(tensor.shape))
            return name

        shapes: dict[str, str] = {}
        outputs = tuple(result(to_tensor(lowerer.read(v))) if isinstance(v, Value) else None for v in region.outputs)
        updates, shared_output = [], functools.cache(output)  # the caches of all layers change at the same rows
        for owner, final in written.items():
            index, after = state.index(owner), lowerer.read(final)
            if (changes := _changed_rows(before[owner], after)) is None:
                updates.append(Update(index, output(after)))
            else:
                updates += [
                    Update(index, output(rows.values), shared_output(rows.indices), rows.dim) for rows in changes
                ]
        if builder.messages:
            builder.output(builder.first_failure(), FAILURE)
        graph = Graph(None, inputs, outputs, fed, tuple(updates), tuple(builder.messages), shapes)
        return Traced(builder.finish(), graph, lowerer.traced)


def _changed_rows(before: Tensor, after: Tensor) -> list[Rows] | None:
    """The row updates that lead from `before` to `after`, if nothing else does."""
    changes: list[Rows] = []
    while after.value is not before.value:
        if after.rows is None:
            return None
        changes.insert(0, after.rows)
        after = after.rows.base
    return changes
