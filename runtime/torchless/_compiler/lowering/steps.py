"""Cuts a method into one graph for each instruction, with the types that tracing it whole gave its values."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from torchless._compiler import repairs
from torchless._compiler.lowering.graphs import trace
from torchless._compiler.lowering.lowerer import SCALAR_DTYPES
from torchless._compiler.weights import WeightStore
from torchless._core.errors import refusal
from torchless._engine.step_plan import Copy, Jump, Operation, Run, StepPlan
from torchless._graph.ir import COND, LOOP, Argument, Instruction, Node, Region, TensorType, Value, values_in
from torchless._trace import Complex, SymInt, Tensor

_SCALAR_TYPES = {dtype: kind for kind, dtype in SCALAR_DTYPES.items()}


def cut(
    body: Region,
    written: Mapping[Value, Value],
    state: Sequence[Value],
    traced: Mapping[Value, Any],
    prefix: Path,
    weights: WeightStore,
    turned_off: tuple[str, ...],
) -> StepPlan:
    """`body` is free of mutation. The graphs are saved under names that start with `prefix`.

    They do without the optimisers that were `turned_off` for the whole method.
    """
    cutter = _Cutter(replace(body, outputs=[*body.outputs, *written.values()]), traced, prefix, weights, turned_off)
    cutter.region(body, None)
    outputs = cutter.registers([output for output in body.outputs if isinstance(output, Value)])
    updates = dict(zip(map(state.index, written), cutter.registers([*written.values()]), strict=True))
    used = {index: cutter.register(value) for index, value in enumerate(state) if value in traced}
    return StepPlan(tuple(cutter.operations), tuple(map(cutter.register, body.inputs)), outputs, used, updates)


class _Cutter:
    def __init__(
        self,
        whole: Region,
        traced: Mapping[Value, Any],
        prefix: Path,
        weights: WeightStore,
        turned_off: tuple[str, ...],
    ) -> None:
        self._turned_off = turned_off
        self.operations: list[Operation] = []
        self._traced = traced
        self._prefix = prefix
        self._weights = weights
        self._registers: dict[Value, int] = {}
        regions = [whole, *(region for node in whole.walk() for region in node.regions())]
        self._uses = _uses(list(whole.walk())) + Counter(
            value for region in regions for value in values_in(region.outputs)
        )

    def register(self, value: Value) -> int:
        return self._registers.setdefault(value, len(self._registers))

    def registers(self, arguments: Sequence[Argument]) -> tuple[int, ...]:
        """Registers that hold the arguments. A weight or a literal is loaded into one first."""
        held = []
        for argument in arguments:
            if not (isinstance(argument, Value) and argument in self._traced):
                loaded = Value("constant")
                op = "aten.clone" if isinstance(argument, Value) else "python.pos"
                self._run([Node(f"{op}.default", [argument], {}, [loaded], Instruction(0, ""))], None)
                argument = loaded
            held.append(self.register(argument))
        return tuple(held)

    def region(self, region: Region, parent: Node | None) -> None:
        for index, group in itertools.groupby(region.nodes, lambda node: node.instruction.index):
            nodes = list(group)
            instruction = nodes[-1].instruction
            # Views may be taken before the first instruction, or at the end of a branch that has none of its own.
            belongs_to_parent = parent is not None and parent.op == COND and parent.instruction.index == index
            is_step = bool(instruction.operator) and not belongs_to_parent
            control = next((node for node in nodes if _spans_instructions(node)), None)
            if control is None:
                self._run(nodes, instruction if is_step else None)
                continue
            position = nodes.index(control)
            self._run(nodes[:position], instruction if control.op == COND else None)
            if control.op == COND:
                self._cond(control)
            else:
                self._loop(control)
            self._run(nodes[position + 1 :], None)

    def _cond(self, node: Node) -> None:
        predicate = self.registers(node.args[:1])
        starts = []
        for branch in node.regions():
            starts.append(len(self.operations))
            self.operations.append(Jump(0))
            self.region(branch, node)
            self._copy(branch.outputs, node.outputs)
        self.operations[starts[0]] = Jump(starts[1] + 1, predicate, unless=True)
        self.operations[starts[1]] = Jump(len(self.operations))

    def _loop(self, node: Node) -> None:
        """Only a loop of jumps spans instructions. It has no count, no first condition and nothing stacked."""
        _, _, carried, body = node.args
        self._copy(carried, body.inputs[1:])
        start = len(self.operations)
        self.region(body, node)
        self._copy(body.outputs[1:], body.inputs[1:])
        self.operations.append(Jump(start, self.registers(body.outputs[:1]), unless=False))
        self._copy(body.inputs[1:], node.outputs)

    def _copy(self, sources: Sequence[Argument], targets: Sequence[Value]) -> None:
        self.operations.append(Copy(self.registers(sources), tuple(map(self.register, targets))))

    def _run(self, nodes: list[Node], instruction: Instruction | None) -> None:
        if not nodes and instruction is None:
            return
        region = Region([], nodes, [])
        inside = _uses(list(region.walk()))
        results = [v for node in nodes for v in node.outputs if node is nodes[-1] or self._uses[v] > inside[v]]
        known = {value: self._traced[value] for value in values_in(region) if value in self._traced}
        fixed = {value: constant for value, found in known.items() if (constant := _constant(found)) is not None}
        inputs = [value for value in known if value not in fixed]
        types = {value: _type_of(known[value]) for value in inputs}
        piece = trace(Region(inputs, nodes, results), {}, [], types, fixed)
        if not piece.complete:
            raise refusal(piece.missing)
        graph = piece.save(Path(f"{self._prefix}-{len(self.operations)}.onnx"), self._weights)
        graph = repairs.for_cpu(msgspec.structs.replace(graph, turned_off=self._turned_off), self._prefix.parent).graph
        result_types = [_type_of(piece.values[value]) for value in results]
        dtypes = [kind.dtype.name if isinstance(kind, TensorType) else None for kind in result_types]
        reads = tuple(self.register(value) for value in inputs)
        writes = tuple(self.register(value) for value in results)
        index = instruction.index if instruction else None
        operator = instruction.operator if instruction else ""
        self.operations.append(Run(graph, reads, writes, tuple(dtypes), index, operator))


def _uses(nodes: Sequence[Node]) -> Counter[Value]:
    arguments = (item for node in nodes for item in (*node.args, *node.kwargs.values()) if not isinstance(item, Region))
    return Counter(value for argument in arguments for value in values_in(argument))


def _spans_instructions(node: Node) -> bool:
    inner = (inner for region in node.regions() for inner in region.walk())
    return node.op in (COND, LOOP) and any(other.instruction.index != node.instruction.index for other in inner)


def _constant(found: Any) -> Any:
    """What was known at compile time stays so, because some lowerings need it to be."""
    if isinstance(found, SymInt | Complex):
        return None
    return found.data if isinstance(found, Tensor) else found


def _type_of(found: Any) -> Any:
    if not isinstance(found, Tensor | Complex):
        return int if isinstance(found, SymInt) else type(found)
    if isinstance(found, Tensor) and found.weak:
        return _SCALAR_TYPES[found.dtype]
    return TensorType(found.dtype, tuple(size.name if isinstance(size, SymInt) else size for size in found.shape))
