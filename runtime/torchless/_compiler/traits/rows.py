"""Proves that a method treats each row of its inputs apart from the others.

It follows the axis that has the rows through the graph, and infers every shape anew: a file's own may be wrong.
Whatever no rule covers is unproven.
"""

import math
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from torchless._compiler.traits.facts import (
    BOOL,
    INT32,
    INT64,
    MALFORMED_GRAPH_ERRORS,
    Fact,
    Node,
    Role,
    UnprovenError,
    require,
)
from torchless._compiler.traits.folding import LONGEST, folded
from torchless._compiler.traits.indices import INDEXING, within_rows
from torchless._compiler.traits.results import results_of
from torchless._compiler.traits.shaping import SHAPING, reshaped
from torchless._compiler.traits.sizes import ROWS, at_most, unknown
from torchless._core.expressions import Call
from torchless._core.expressions import Size as InputSize
from torchless._core.manifest import FAILURE, CompiledMethod
from torchless._core.signature import Signature
from torchless._engine.inputs import MOST_SIZE
from torchless._trace import Builder, Size
from torchless._trace.guards import GUARD

SHORTCUT = "torchless.shortcut"
"""Marks an If that the compiler made, whose else-branch is only a faster way to the same results."""


def why_not_batchable(model: onnx.ModelProto, method: CompiledMethod) -> str | None:
    """None if calls may be joined along dimension 0, and then fail whenever one of them would have failed alone."""
    signature = method.signature
    graph = method.graph
    tensors = [spec for spec in signature.inputs if spec.tag == "Tensor"]
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    try:
        require(not graph.state and not graph.updates, "it has state")
        require(tensors, "it takes no tensor")
        for spec in tensors:
            require(spec.shape and spec.shape[0] == -1, f"dimension 0 of {spec.name} was not exported as dynamic")
        require(opset >= 11, "its opset is older than 11")
        with Builder():  # which keeps the atoms of sizes
            facts = _Facts(opset, ChainMap(_inputs(model.graph, method)), {})
            facts.follow(model.graph)
            for spec, name in zip(signature.outputs, graph.outputs, strict=True):
                if name is not None:
                    output = facts[name]
                    if name in graph.shapes:
                        output = reshaped(output, facts.sizes(graph.shapes[name]), True, name)
                    require(output.role is Role.OWN, f"{spec.name} depends on {output.role.value}")
                    rows = (ROWS,) if spec.tag == "Tensor" else ()
                    require(output.shape[:1] == rows and output.axis in (0, None), f"{spec.name} is not row by row")
            if graph.checks:
                require(facts[FAILURE].role in (Role.OWN, Role.LEAST), "a check depends on the number of rows")
    except (UnprovenError, *MALFORMED_GRAPH_ERRORS) as error:
        return str(error)
    return None


class _Facts:
    """For each value, what is known or why nothing is. A value that no output needs may be anything."""

    def __init__(self, opset: int, known: ChainMap[str, Fact | str], inferred: dict[object, Any]) -> None:
        self._opset = opset
        self._known = known
        self._inferred = inferred

    def __getitem__(self, name: str) -> Fact:
        fact = self._known.get(name, f"nothing is known of {name}")
        if isinstance(fact, str):
            raise UnprovenError(fact)
        return fact

    def sizes(self, name: str) -> Sequence[Size]:
        return Node(onnx.NodeProto(), [self[name]], self._opset).sizes(0)

    def follow(self, graph: onnx.GraphProto) -> None:
        self._known.update({tensor.name: _constant(tensor) for tensor in graph.initializer})
        for proto in graph.node:
            if any(entry.key == GUARD for entry in proto.metadata_props):
                self._known[proto.output[0]] = self._known.get(proto.input[0], "a guard's input is unknown")
                continue
            is_shortcut = proto.op_type == "If" and any(entry.key == SHORTCUT for entry in proto.metadata_props)
            results: Sequence[Fact | str]
            try:
                inputs = [self[name] if name and not is_shortcut else None for name in proto.input]
            except UnprovenError as error:
                results = [str(error)] * len(proto.output)
            else:
                try:
                    facts = self._results(Node(proto, inputs, self._opset))
                    results = list(map(_with_symbolic_elements, facts, proto.output))
                except (UnprovenError, *MALFORMED_GRAPH_ERRORS) as error:
                    results = [f"{proto.op_type} ({proto.output[0]}) {error}"] * len(proto.output)
            self._known.update(zip(proto.output, results, strict=False))

    def _results(self, node: Node) -> list[Fact]:
        if node.operator == "If":
            return self._branch(node)
        require(not any(attribute.HasField("g") for attribute in node.proto.attribute), "has a loop")
        if node.operator == "Constant":
            return [_literal(node)]
        result = folded(node) or _check_result(node)
        if result:
            return [result]
        if node.operator in SHAPING:
            return [SHAPING[node.operator](node)]
        if node.operator == "CastLike":
            node = replace(node, inputs=[node[0], Fact(node[1].dtype, ())])
        node = within_rows(node)
        results = results_of(node, self._inferred)
        if node.operator in INDEXING:
            return [INDEXING[node.operator](node, results[0])]
        operands = node.inputs[:3] if node.operator == "Resize" else node.inputs  # Resize's rule checks its sizes
        for fact in filter(None, operands):
            require(fact.role is Role.OWN, f"depends on {fact.role.value}")
        return results

    def _branch(self, node: Node) -> list[Fact]:
        """Follows an If whose condition is known, or which is a shortcut and so has been given no inputs."""
        body = node.attribute("then_branch" if node.given and node.sizes(0)[0] else "else_branch")
        inner = _Facts(self._opset, self._known.new_child(), self._inferred)
        inner.follow(body)
        return [inner[output.name] for output in body.output]


def _check_result(node: Node) -> Fact | None:
    """Follows the nodes that reduce a check of every element to the index of the first check that failed."""
    roles = [fact.role for fact in node.given]
    if node.operator == "ReduceMax" and roles == [Role.OWN] and node[0].axis is not None:
        whole = [(item.name, item.i) for item in node.proto.attribute] == [("keepdims", 0)]
        return Fact(node[0].dtype, (), role=Role.MOST) if whole and node[0].dtype == INT32 else None
    if any(fact.shape for fact in node.given):
        return None
    match node.operator, *roles:
        case "Greater", Role.MOST, Role.OWN:
            return Fact(BOOL, (), role=Role.MOST)
        case "Where", Role.MOST, Role.OWN, Role.OWN if at_most(node[1].interval.high, node[2].interval.low):
            return Fact(INT64, (), role=Role.LEAST)
        case "Min", *_ if Role.LEAST in roles and set(roles) <= {Role.LEAST, Role.OWN}:
            return Fact(INT64, (), role=Role.LEAST)
    return None


def _with_symbolic_elements(fact: Fact, name: str) -> Fact:
    """Integers that all calls share may be used as sizes, even if nothing else is known of them."""
    if fact.axis is not None:
        require(fact.width != 0, "has no elements")
    elif (fact.dtype, fact.role, fact.elements) == (INT64, Role.OWN, None) and _is_short(fact.shape):
        elements = [unknown((name, index), -math.inf) for index in range(int(math.prod(fact.shape)))]
        return replace(fact, elements=tuple(elements))
    return fact


def _is_short(shape: Sequence[Size]) -> bool:
    return len(shape) <= 1 and all(isinstance(size, int) and size <= LONGEST for size in shape)


def _constant(tensor: onnx.TensorProto) -> Fact:
    if not _is_short(tensor.dims) or tensor.data_location == onnx.TensorProto.EXTERNAL:
        return Fact(tensor.data_type, tuple(tensor.dims))
    if tensor.data_type not in (INT64, BOOL):
        return Fact(tensor.data_type, tuple(tensor.dims), constant=tensor)
    elements = onnx.numpy_helper.to_array(tensor).astype(int).ravel().tolist()
    return Fact.of_elements(tensor.data_type, elements, len(tensor.dims))


def _literal(node: Node) -> Fact:
    value = node.attribute(node.proto.attribute[0].name)
    if not isinstance(value, onnx.TensorProto):
        array = np.array(value)
        value = onnx.numpy_helper.from_array(array.astype(np.float32) if array.dtype.kind == "f" else array)
    return _constant(value)


def _inputs(graph: onnx.GraphProto, method: CompiledMethod) -> dict[str, Fact | str]:
    dtypes = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    sizes = _varying_sizes(method.signature)
    facts = dict[str, Fact | str]()
    for index, (spec, name) in enumerate(zip(method.signature.inputs, method.graph.inputs, strict=True)):
        if name in dtypes:
            shape = [sizes.get(InputSize(index, axis), size) for axis, size in enumerate(spec.shape or ())]
            facts[name] = _with_symbolic_elements(Fact(dtypes[name], tuple(shape)), name)
    return facts


def _varying_sizes(signature: Signature) -> dict[InputSize, Size]:
    """The inputs' dynamic sizes, with the bounds and equalities that every call is held to."""
    sizes: dict[InputSize, Size] = {}
    for index, spec in enumerate(signature.inputs):
        for axis, size in enumerate(spec.shape or ()):
            if size == -1:
                most = (spec.max_shape and spec.max_shape[axis]) or MOST_SIZE
                sizes[InputSize(index, axis)] = unknown((index, axis), 1, most) if axis else ROWS
    for guard in signature.guards:
        match guard:
            case Call("==", (InputSize() as a, InputSize() as b)) if a.axis and b.axis and {a, b} <= sizes.keys():
                sizes = {key: sizes[b] if size == sizes[a] else size for key, size in sizes.items()}
    return sizes
