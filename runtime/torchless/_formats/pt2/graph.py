"""Translates an exported graph's nodes, higher-order operators included."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchless._core.errors import InvalidProgramError, Missing, UnsupportedError
from torchless._formats.pt2 import subclasses
from torchless._formats.pt2.autocast import Autocast
from torchless._formats.pt2.constraints import is_contiguous
from torchless._formats.pt2.schema import STRIDED, Json, dtype_of, member, tensor_type
from torchless._formats.pt2.variants import plain_calls
from torchless._formats.pt2.vmap import as_loops
from torchless._formats.source import require
from torchless._graph.aliasing import name_of
from torchless._graph.ir import COND, LOOP, Argument, Instruction, Node, Region, TensorType, Value

_MAX_DEPTH = 32
_CONDITION_LEVELS = 8  # a loop's condition is read twice, so each loop inside one doubles the work
_SCALARS: dict[str, type[int] | type[float] | type[bool]] = {"int": int, "float": float, "bool": bool}
_PLAIN = {"as_int", "as_ints", "as_bool", "as_bools", "as_string", "as_strings", "as_int_lists", "as_operator"}
# A GPU's kernels also give workspaces and seeds, whose types depend on the device and on the release of torch.
_DEVICE_KERNEL = re.compile(r"aten\.(_scaled_dot_product_|_\w+_attention_forward|_thnn_fused_|cudnn_|miopen_)")
# The later results of these have other types on a GPU than on the CPU.
_GIVES_STATISTICS = re.compile(r"aten\.\w*(batch_norm|layer_norm|group_norm|rms_norm|embedding_bag|log_sigmoid|unique)")


@dataclass
class Tally:
    """What reading a whole method finds out, across its subgraphs."""

    operators: Counter[str] = field(default_factory=Counter)
    missing: list[Missing] = field(default_factory=list)
    instructions: int = 0


@dataclass
class GraphReader:
    """Reads one graph, appending to `nodes`. Each node is an instruction; a subgraph's nodes belong to its parent's."""

    graph: Json
    tally: Tally
    nodes: list[Node] = field(default_factory=list)
    parent: Instruction | None = None
    autocast: Autocast = field(default_factory=Autocast)
    depth: int = 0

    def read(self, inputs: Sequence[Argument]) -> list[Argument]:
        if self.depth > _MAX_DEPTH:
            raise InvalidProgramError("the program's subgraphs are nested too deeply")
        require(len(inputs) == len(self.graph["inputs"]), "a subgraph is given the wrong number of operands")
        self._values = {argument_name(given): value for given, value in zip(self.graph["inputs"], inputs, strict=True)}
        start = len(self.nodes)
        for node in self.graph["nodes"]:
            try:
                self._node(node)
            except UnsupportedError as error:
                self.tally.missing.append(Missing("operator", _operator(node["target"]), str(error)))
                self._values |= {name: Value(name or "") for name in map(argument_name, _flat(node["outputs"]))}
        self.nodes[start:] = as_loops(self.nodes[start:])
        return [self._argument(output) for output in self.graph["outputs"]]

    def declare(self, argument: Json) -> Value:
        """A new value with the type that the graph records for `argument`."""
        kind = member(argument)[0]
        name = argument_name(argument) or ""
        meta = self.graph["tensor_values"].get(name) if kind == "as_tensor" else None
        if not meta:
            return Value(name, _SCALARS.get(kind.rpartition("_")[2]))
        recorded = tensor_type(meta)
        return Value(name, recorded if recorded.layout else replace(recorded, contiguous=is_contiguous(meta)))

    def _node(self, node: Json) -> None:
        op = _operator(node["target"])
        args = [self._argument(given["arg"]) for given in node["inputs"]]
        results = _flat(node["outputs"])
        while results and member(results[-1])[0] == "as_none":
            results.pop()
        if op.startswith("higher_order.wrap_with_") or op == "higher_order.invoke_subgraph.default":
            outputs = self._wrapped(op, args)
        elif op == subclasses.ACCESS:
            outputs = [subclasses.inner_tensor(args, [self.declare(result) for result in results])]
        else:
            subclasses.require_plain(args)
            self.tally.operators[op.rpartition(".")[0].replace(".", "::")] += 1
            index = self.parent.index if self.parent else self.tally.instructions
            self._instruction = Instruction(index, op, _layer(node))
            if self.parent is None:
                self.tally.instructions += 1
            if self._has_device_results(op, results):
                outputs = self._needed(results)
            else:
                outputs = [self.declare(result) for result in results]
            self._call(op, args, [given["name"] for given in node["inputs"]], outputs)
        self._values |= dict(zip(map(argument_name, results), outputs, strict=False))

    def _has_device_results(self, op: str, results: list[Json]) -> bool:
        """Whether the results after the first have types that depend on the device that ran the export."""
        if len(results) < 2:
            return False
        first = self.declare(results[0]).type
        is_on_gpu = isinstance(first, TensorType) and first.device != "cpu"
        return bool(_DEVICE_KERNEL.match(op) or (is_on_gpu and _GIVES_STATISTICS.match(op)))

    def _needed(self, results: list[Json]) -> list[Value]:
        """Declares the results up to the last one that the graph reads. Unread ones after the first get no type."""
        needed = [
            index for index, result in enumerate(results) if not index or argument_name(result) in self._names_read
        ]
        return [
            self.declare(result) if index in needed else Value(argument_name(result) or "")
            for index, result in enumerate(results[: max(needed, default=0) + 1])
        ]

    @functools.cached_property
    def _names_read(self) -> set[str]:
        """The names of the values that a node takes or the graph returns."""
        arguments = [given["arg"] for node in self.graph["nodes"] for given in node["inputs"]]
        return set(_names_in([arguments, self.graph["outputs"]]))

    def _call(self, op: str, args: list[Argument], names: list[str], outputs: list[Value]) -> None:
        match name_of(op), args:
            case "higher_order.cond", [predicate, dict(then), dict(otherwise), list(operands)]:
                branches = [self._region([], graph, operands) for graph in (then, otherwise)]
                self._add(COND, [predicate, *branches], outputs)
            case "higher_order.while_loop", [dict(condition), dict(body), list(carried), list(extra)]:
                self._while(condition, body, carried, extra, outputs)
            case "higher_order.scan", [dict(body), list(carried), [_, *_] as rows, list(extra)]:
                self._scan(body, carried, rows, extra, outputs)
            case "higher_order.map_impl", [dict(body), [_, *_] as rows, list(extra)]:
                self._scan(body, [], rows, extra, outputs)
            case "higher_order.associative_scan", [dict(combine), [Value(), *_] as rows, list(extra)]:
                self._associative_scan(combine, rows, extra, outputs)
            case "unique_consecutive", [Value(type=TensorType(shape=sizes)), *_] if outputs:
                # With dim=-1, torch 2.13 records the result's sizes followed by all of the input's.
                recorded = outputs[0].type
                if isinstance(recorded, TensorType):
                    outputs[0].type = replace(recorded, shape=recorded.shape[: max(len(sizes), 1)])
                self._add(op, args[:1], outputs, dict(zip(names[1:], args[1:], strict=True)))
            case "lstm", _:
                # Without oneDNN, torch 2.5 records the last states with one dimension too many.
                for state in outputs[1:]:
                    if isinstance(state.type, TensorType) and len(state.type.shape) == 4:
                        layers, _, *rest = state.type.shape
                        state.type = replace(state.type, shape=(layers, *rest), layout=None, contiguous=True)
                self._add(op, args[:1], outputs, dict(zip(names[1:], args[1:], strict=True)))
            case _ if op.startswith(("python.", "higher_order.")):
                self._add(op, [None if isinstance(argument, dict) else argument for argument in args], outputs)
            case _:
                self._add(op, args[:1], outputs, dict(zip(names[1:], args[1:], strict=True)))

    def _add(self, op: str, args: list[Argument], outputs: list[Value], kwargs: dict[str, Any] | None = None) -> None:
        for node in self.autocast.with_casts(Node(op, args, kwargs or {}, outputs, self._instruction)):
            self.nodes += plain_calls(node)

    def _subgraph(self, graph: Json, nodes: list[Node], levels: int = 1) -> GraphReader:
        return replace(self, graph=graph, nodes=nodes, parent=self._instruction, depth=self.depth + levels)

    def _region(self, inputs: list[Value], graph: Json, operands: Sequence[Argument]) -> Region:
        nodes: list[Node] = []
        return Region(inputs, nodes, self._subgraph(graph, nodes).read(operands))

    def _wrapped(self, op: str, args: list[Argument]) -> list[Argument]:
        """Inlines a `no_grad` block, an autocast block or a nested compile region."""
        position = next((index for index, argument in enumerate(args) if isinstance(argument, dict)), -1)
        require(position >= (3 if "autocast" in op else 0), f"{op} lacks its subgraph or its settings")
        operands = args[position + 1 :]
        if "invoke_subgraph" in op:
            operands = operands[1:]  # the first is the subgraph's identifier
        autocast = self.autocast.inside(str(args[0]), bool(args[2])) if "autocast" in op else self.autocast
        return replace(self, graph=args[position], autocast=autocast, depth=self.depth + 1).read(operands)

    def _while(self, condition: Json, body: Json, carried: list[Any], extra: list[Any], outputs: list[Value]) -> None:
        require(len(condition["outputs"]) == 1, "a loop does not have one condition")
        (first,) = self._subgraph(condition, self.nodes, _CONDITION_LEVELS).read([*carried, *extra])
        entering = [self._subgraph(body, []).declare(given) for given in body["inputs"][: len(carried)]]
        region = self._region([Value("index", int), *entering], body, [*entering, *extra])
        region.outputs[:0] = self._subgraph(condition, region.nodes, _CONDITION_LEVELS).read([*region.outputs, *extra])
        self._add(LOOP, [None, first, carried, region], outputs)

    def _scan(self, body: Json, carried: list[Any], rows: list[Value], extra: list[Any], outputs: list[Value]) -> None:
        count = Value("count", int)
        index = Value("index", int)
        self._add("aten.sym_size.int", [rows[0], 0], [count])
        entering = [self._subgraph(body, []).declare(given) for given in body["inputs"][: len(carried) + len(rows)]]
        region = self._region([index, *entering[: len(carried)]], body, [*entering, *extra])
        for source, row in zip(rows, entering[len(carried) :], strict=True):
            region.nodes.insert(0, Node("aten.select_copy.int", [source, 0, index], {}, [row], self._instruction))
        region.outputs.insert(0, True)
        self._add(LOOP, [count, None, carried, region], outputs)

    def _associative_scan(self, combine: Json, rows: list[Value], extra: list[Any], outputs: list[Value]) -> None:
        """Adds a loop that combines rows from left to right. Its first iteration only passes the first row on."""
        count = Value("count", int)
        index = Value("index", int)
        is_first = Value("is_first", bool)
        require(all(isinstance(row, Value) for row in rows), "a scan is not over tensors")
        firsts, totals, current, results = ([Value(row.name) for row in rows] for _ in range(4))
        body = Region([index, *totals], [], [True, *results, *results])
        self._add("aten.sym_size.int", [rows[0], 0], [count])
        for source, first, row in zip(rows, firsts, current, strict=True):
            self._add("aten.select_copy.int", [source, 0, 0], [first])
            body.nodes.append(Node("aten.select_copy.int", [source, 0, index], {}, [row], self._instruction))
        branches = [Region([], [], list(current)), self._region([], combine, [*totals, *current, *extra])]
        body.nodes.append(Node("python.eq.default", [index, 0], {}, [is_first], self._instruction))
        body.nodes.append(Node(COND, [is_first, *branches], {}, results, self._instruction))
        self._add(LOOP, [count, None, firsts, body], [*(total.like() for total in totals), *outputs])

    def _argument(self, argument: Json) -> Argument:
        kind, value = member(argument)
        name = argument_name(argument)
        if name is not None:
            if name not in self._values:
                raise InvalidProgramError(f"the graph uses {name!r} before defining it")
            return self._values[name]
        if kind in _PLAIN:
            return value
        match kind:
            case "as_none" | "as_device" | "as_memory_format":
                return None
            case "as_layout" if value == STRIDED:
                return None
            case "as_float":
                return float(value)  # which also reads "Infinity" and "NaN"
            case "as_floats":
                return [float(item) for item in value]
            case "as_complex":
                return complex(float(value["real"]), float(value["imag"]))
            case "as_scalar_type":
                return dtype_of(value)
            case "as_graph":
                return dict(value["graph"])
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._argument(value)
            case "as_optional_tensors":
                return [self._argument(item) for item in value]
            case "as_tensors" | "as_sym_ints" | "as_sym_floats" | "as_sym_bools":
                return [self._argument({kind[:-1]: item}) for item in value]
        raise UnsupportedError(f"an argument of kind {kind.removeprefix('as_')} is not supported")


def argument_name(argument: Json) -> str | None:
    """The name of the graph value that an argument refers to, unless it is a literal or a list."""
    kind, value = member(argument)
    if kind in ("as_tensor", "as_custom_obj"):
        return value if isinstance(value, str) else str(value["name"])  # torch 2.3 names an optional tensor directly
    return value.get("as_name") if kind in ("as_sym_int", "as_sym_float", "as_sym_bool") else None


def _names_in(part: Any) -> Iterator[str]:
    """Every string in some arguments, which includes the names of their values. A subgraph has names of its own."""
    if isinstance(part, str):
        yield part
    elif isinstance(part, list):
        for item in part:
            yield from _names_in(item)
    elif isinstance(part, dict):
        yield from _names_in([item for key, item in part.items() if key != "as_graph"])


def _flat(results: Sequence[Json]) -> list[Json]:
    """A node's results, with each list replaced by its items."""
    flat: list[Json] = []
    for result in results:
        kind, value = member(result)
        flat += [{kind[:-1]: item} for item in value] if kind in ("as_tensors", "as_sym_ints") else [result]
    return flat


def _layer(node: Json) -> str:
    """`nn_module_stack` has `KEY,PATH,CLASS` for each module that the node is in, with `;` between them."""
    metadata = node.get("metadata")
    stack = metadata.get("nn_module_stack") if isinstance(metadata, dict) else None
    innermost = stack.rpartition(";")[2].split(",") if isinstance(stack, str) else []
    return innermost[1][:200] if len(innermost) == 3 and innermost[1].isprintable() else ""


def _operator(target: str) -> str:
    """`aten.add.Tensor` for `torch.ops.aten.add.Tensor`, and `python.mul.default` for `_operator.mul`."""
    if not target.startswith("torch.ops."):
        return f"python.{target.rpartition('.')[2].strip('_')}.default"
    name = target.removeprefix("torch.ops.")
    return name if name.count(".") > 1 else f"{name}.default"
