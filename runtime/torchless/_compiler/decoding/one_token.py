"""A language model's graph for a single token, sorted by what each value depends on."""

import enum
import math
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from torchless._compiler.lowering.graphs import Traced
from torchless._core.dtypes import Array
from torchless._core.manifest import FAILURE
from torchless._engine.decoding.convention import Convention, Role
from torchless._trace import Tensor
from torchless._trace.context import current


class TakesTurnsError(Exception):
    """Conversations cannot share a pass. The message says why."""


class Kind(enum.IntEnum):
    """The most that a value depends on."""

    CONSTANT = 0
    POSITION = 1
    TOKEN = 2
    """The token, or the state that earlier tokens have left."""


class OneToken:
    def __init__(self, traced: Traced, convention: Convention) -> None:
        self.traced = traced
        self.graph = traced.model.graph
        fed = [role for role, _ in convention.inputs if role is not Role.FIXED]
        inputs = {value.name: value for value in self.graph.inputs}
        roles = {inputs[name]: role for name, role in zip(traced.graph.inputs, fed, strict=True)}
        self.token = next(value for value, role in roles.items() if role is Role.TOKENS)
        self.positions = [value for value in roles if value is not self.token]

        self._kinds = {value: Kind.POSITION if value in self.positions else Kind.TOKEN for value in self.graph.inputs}
        for node in self.graph:
            if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
                kind = Kind.TOKEN  # its body may read anything
            else:
                kind = max(map(self.kind, inputs_of(node)), default=Kind.CONSTANT)
            self._kinds.update(dict.fromkeys(node.outputs, kind))

        outputs = {value.name: value for value in self.graph.outputs}
        self.logits = outputs[traced.graph.outputs[0]]
        self.failures = _operands_of_minimum(outputs[FAILURE]) if traced.graph.checks else []
        """Each has the index of a check that failed, or a number past all indices."""
        tensors = (tensor for tensor in traced.values.values() if isinstance(tensor, Tensor))
        updated = [tensor for tensor in tensors if tensor.rows and tensor.value in self._kinds]
        self.changed_rows = {unreshaped(tensor.value): tensor.rows for tensor in updated}
        """How each updated cache came about."""

    def kind(self, value: ir.Value) -> Kind:
        return self._kinds.get(value, Kind.CONSTANT)

    def nodes_for(
        self, results: Iterable[ir.Value], needs: Callable[[ir.Node], Sequence[ir.Value]] | None = None
    ) -> list[ir.Node]:
        """The nodes that lead to `results`, in order. `needs` gives the values that a node is computed from."""
        found = set[ir.Node]()
        waiting = list(results)
        while waiting:
            node = waiting.pop().producer()
            if node is not None and node not in found:
                found.add(node)
                waiting += (needs or inputs_of)(node)
        return [node for node in self.graph if node in found]


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def shape_of(value: ir.Value) -> tuple[int, ...]:
    if value.shape is None or not value.shape.is_static():
        raise TakesTurnsError("the sizes of its tensors depend on their contents")
    return value.shape.numpy()


def data_of(value: ir.Value) -> Array:
    if value.const_value is None:
        raise TakesTurnsError("it computes axes or limits as it runs")
    return value.const_value.numpy()


def only_reshapes(node: ir.Node) -> bool:
    """Whether the result has the elements of the first input, in the same order."""
    if node.op_type == "Transpose":
        sizes = shape_of(inputs_of(node)[0])
        moved = [axis for axis in node.attributes["perm"].as_ints() if sizes[axis] != 1]
        return moved == sorted(moved)
    if node.op_type == "Expand":
        return math.prod(shape_of(node.outputs[0])) == math.prod(shape_of(inputs_of(node)[0]))
    return node.op_type in ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")


def unreshaped(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and only_reshapes(node):
        value = inputs_of(node)[0]
    return value


def copied(value: ir.Value, known: dict[ir.Value, Tensor]) -> Tensor:
    """The value in the graph that is being built, with the nodes that make it from constants and what is `known`."""
    if value in known:
        return known[value]
    node = value.producer()
    if node is None:
        return current().constant(data_of(value))
    inputs = [None if input is None else copied(input, known) for input in node.inputs]
    results = like(node, inputs, [_sizes(output) for output in node.outputs])
    known.update(zip(node.outputs, results, strict=True))
    return known[value]


def like(
    node: ir.Node, inputs: Sequence[Tensor | None], shapes: Sequence[Sequence[object]], **attributes: object
) -> list[Tensor]:
    """Adds the node's operator to the graph that is being built, on other inputs."""
    types = [(output.dtype.numpy(), shape) for output, shape in zip(node.outputs, shapes, strict=True)]  # type: ignore[union-attr]
    return current().emit_typed(node.op_type, inputs, {**node.attributes, **attributes}, types, node.domain)  # type: ignore[arg-type]


def _sizes(value: ir.Value) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in value.shape or ()]


def _operands_of_minimum(value: ir.Value) -> list[ir.Value]:
    value = unreshaped(value)
    node = value.producer()
    return inputs_of(node) if node is not None and node.op_type == "Min" else [value]
