"""Adds nodes to a finished graph, and to the branches and loops that it is given."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import Patch


class Writer(Patch):
    """Sizes are int64 vectors of one element. Only operators that every opset from 11 has are used."""

    def nested(self) -> "Writer":
        return Writer(self._node)

    def graph(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
        """Takes the nodes that have been written, as the body of an If or a Loop."""
        return ir.Graph(inputs, outputs, nodes=self._take(), name=new_name())

    def typed(self, value: ir.Value, like: ir.Value) -> ir.Value:
        """Gives `value` the dtype and rank of `like`, and no sizes."""
        value.type = like.type
        value.shape = None if like.shape is None else ir.Shape([None] * len(like.shape))
        return value

    def custom(
        self, domain: str, op_type: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any], results: int
    ) -> ir.Value:
        """The first result of an operator that is not ONNX's own."""
        outputs = [ir.Value(name=new_name()) for _ in range(results)]
        self._nodes.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs))
        return outputs[0]

    def again(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Value:
        """The node's first result for other inputs."""
        return self(node.op_type, *inputs, **node.attributes)

    def copy_of(self, value: ir.Value, nodes: Collection[ir.Node], made: dict[ir.Value, ir.Value]) -> ir.Value:
        """Computes `value` again, from the values that come from outside `nodes`, or that `made` has."""
        node = value.producer()
        if value not in made and node is not None and node in nodes:
            made[value] = self.again(node, [source and self.copy_of(source, nodes, made) for source in node.inputs])
            made[value].type = value.type
            made[value].shape = value.shape and value.shape.copy()
        return made.get(value, value)

    def placeholder_for(self, value: ir.Value) -> ir.Value:
        return self("Cast", np.zeros([1] * len(value.shape or ()), np.float32), to=value.dtype)

    def sizes(self, value: ir.Value, rank: int = 2) -> ir.Value:
        """The value's shape, with ones before it if it may have fewer than `rank` dimensions."""
        shape = self("Shape", value)
        is_enough = value.shape is not None and len(value.shape) >= rank
        return shape if is_enough else self("Concat", [1] * rank, shape, axis=0)

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """`axis` is negative."""
        return self("Gather", self.sizes(value, -axis), [axis])

    def part(self, vector: ir.Value, start: int, stop: int = 2**31) -> ir.Value:
        return self("Slice", vector, [start], [stop])

    def arange(self, size: ir.Value) -> ir.Value:
        return self("Range", np.int64(0), self.scalar(size), np.int64(1))

    def scalar(self, size: ir.Value) -> ir.Value:
        return self("Gather", size, np.int64(0))

    def at_least(self, value: ir.Value, least: ir.Value | list[int]) -> ir.Value:
        return self("Where", self("Less", value, least), least, value)

    def divided_up(self, dividend: ir.Value, divisor: ir.Value) -> ir.Value:
        return self("Div", self("Add", dividend, self("Sub", divisor, [1])), divisor)


def new_name() -> str:
    return f"torchless/{secrets.token_hex(8)}"
