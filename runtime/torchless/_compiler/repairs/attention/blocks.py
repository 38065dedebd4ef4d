"""Writes the loop that attends for one block of queries at a time."""

import numpy as np
import onnx_ir as ir

from torchless._compiler.editing import optional_input
from torchless._compiler.repairs.attention.finding import MASK, ROWS, Attention
from torchless._compiler.repairs.attention.rows import lacks_rows
from torchless._compiler.repairs.attention.writer import Writer, new_name

SCORES_IN_A_BLOCK = 2**22
MIN_QUERIES_IN_A_BLOCK = 128
"""Each block reads all the keys and values, so thinner ones would be slow."""
_MANY_KEYS = 4096  # past this, memory matters more, and a block may be half as thick

_INVALID = -(2**40)


def measure(writer: Writer, attention: Attention) -> tuple[ir.Value, ir.Value]:
    """The number of queries, and that of scores for each of the heads that are merged in the query's width."""
    shape = writer.sizes(attention.query)
    factors = writer("Concat", writer.part(shape, 0, -1), writer.size(attention.key, attention.key_axis), axis=0)
    return writer("Gather", shape, [ROWS]), writer("ReduceProd", factors)


def attend(writer: Writer, attention: Attention) -> ir.Value:
    """Blocks are of equal size, so that the loop can stack them, and the last is filled up with the first query.

    They go backwards. A causal block needs fewer keys than the one before, so it can reuse that one's memory.
    """
    queries, scores = measure(writer, attention)
    per_query = writer("Mul", writer("Div", scores, queries), [attention.merged_heads])
    has_many_keys = writer("Greater", writer.size(attention.key, attention.key_axis), [_MANY_KEYS])
    least = writer("Where", has_many_keys, [MIN_QUERIES_IN_A_BLOCK // 2], [MIN_QUERIES_IN_A_BLOCK])
    most = writer.at_least(writer("Div", [SCORES_IN_A_BLOCK], writer.at_least(per_query, [1])), least)
    count = writer.divided_up(queries, most)
    size = writer.divided_up(queries, count)

    body = writer.nested()
    index = ir.val(new_name(), ir.DataType.INT64, [])
    going = ir.val(new_name(), ir.DataType.BOOL, [])
    stop = body("Sub", queries, body("Mul", index, size))
    positions = body.at_least(body("Sub", body("Sub", stop, [1]), writer.arange(size)), [0])
    block = _Block(attention, writer, body, queries, size, positions, stop)
    outputs = [body.typed(body("Identity", going), going), block.rows_of(attention.node.outputs[0], ROWS)]
    stack = writer("Loop", writer.scalar(count), np.bool_(True), body=body.graph([index, going], outputs))

    shape = writer("Shape", stack)
    leading = writer.part(shape, 1, -2)
    width = writer.part(shape, -1)
    by_block = writer("Reshape", stack, writer("Concat", count, writer("ReduceProd", leading), size, width, axis=0))
    by_matrix = writer("Transpose", by_block, perm=[1, 0, 2, 3])
    backwards = writer("Reshape", by_matrix, writer("Concat", leading, writer("Mul", count, size), width, axis=0))
    return writer("Gather", backwards, writer("Sub", writer("Sub", queries, [1]), writer.arange(queries)), axis=ROWS)


class _Block:
    """Makes the rows at `positions` of the attention's values. `outer` writes before the loop, and `body` in it."""

    def __init__(
        self,
        attention: Attention,
        outer: Writer,
        body: Writer,
        queries: ir.Value,
        size: ir.Value,
        positions: ir.Value,
        stop: ir.Value,
    ) -> None:
        self._attention = attention
        self._outer = outer
        self._body = body
        self._queries = queries
        self._size = size
        self._positions = positions
        self._stop = stop
        self._made: dict[tuple[ir.Value, int], ir.Value] = {}

    def rows_of(self, value: ir.Value, axis: int) -> ir.Value:
        """The block's rows, or a single one if and only if the whole value has a single one."""
        if lacks_rows(value, axis):
            return value
        if (value, axis) not in self._made:
            node = value.producer()
            is_planned = node is not None and (value, axis) in self._attention.plan
            made = self._computed(node, axis) if node and is_planned else self._cut(value, axis)
            self._made[value, axis] = self._body.typed(made, value)
        return self._made[value, axis]

    def _cut(self, value: ir.Value, axis: int) -> ir.Value:
        if value.shape is None and value is not self._attention.query:
            value = self._outer("Expand", value, [1] * -axis)  # it may have too few dimensions
        size = self._outer.size(value, axis)
        is_full = self._outer("Equal", size, self._queries)
        indices = self._body("Where", is_full, self._positions, self._by_size(size, [0], [0]))
        count = self._outer("Where", is_full, self._size, [1])
        return self._body("Gather", value, self._body("Slice", indices, [0], count), axis=axis)

    def _by_size(self, size: ir.Value, if_full: object, if_one: object) -> ir.Value:
        """Any other size cannot be broadcast, and gives a number that fails the call as that would have."""
        otherwise = self._outer("Where", self._outer("Equal", size, [1]), if_one, [_INVALID])
        return self._outer("Where", self._outer("Equal", size, self._queries), if_full, otherwise)

    def _computed(self, node: ir.Node, axis: int) -> ir.Value:
        sources = self._attention.plan[node.outputs[0], axis]
        inputs = [
            self.rows_of(value, sources[index]) if value and index in sources else value
            for index, value in enumerate(node.inputs)
        ]
        body = self._body
        match node.op_type:
            case "Attention":
                return self._attended(node, inputs)
            case "Expand" | "ConstantOfShape":
                inputs[-1] = self._shape_of_block(inputs[-1], axis)
            case "Reshape":
                leading = self._outer("Slice", inputs[1], [0], [axis])
                inputs[1] = body("Concat", leading, body.part(body("Shape", inputs[0]), axis), axis=0)
            case "Trilu":
                return self._triangle(node, inputs[0])
        return body.again(node, inputs)

    def _shape_of_block(self, shape: ir.Value | None, axis: int) -> ir.Value:
        outer = self._outer
        padded = outer("Concat", [1] * -axis, shape, axis=0)
        later = [outer.part(padded, axis + 1)] if axis < -1 else []
        size = self._by_size(outer("Gather", padded, [axis]), self._size, [1])
        return outer("Concat", outer("Slice", shape, [0], [axis]), size, *later, axis=0)

    def _column(self) -> ir.Value:
        return self._body("Reshape", self._positions, [-1, 1])

    def _triangle(self, node: ir.Node, source: ir.Value | None) -> ir.Value:
        body = self._body
        shape = body("Shape", source)
        columns = body.arange(body("Gather", shape, [-1]))
        # A single row is the first, whatever it is broadcast to later.
        rows = body("Gather", shape, [ROWS])
        positions = body("Where", body("Equal", rows, [1]), [0], body("Slice", self._column(), [0], rows))
        diagonal = optional_input(node, 1) or np.int64(0)
        comparison = "Less" if node.attributes.get_int("upper", 1) else "Greater"
        is_dropped = body(comparison, columns, body("Add", positions, diagonal))
        dtype = node.outputs[0].dtype
        if dtype == ir.DataType.BOOL:  # for which Where has no kernel
            return body("And", body("Not", is_dropped), source)
        return body("Where", is_dropped, body("Cast", np.float32(0), to=dtype), source)

    def _attended(self, node: ir.Node, inputs: list[ir.Value | None]) -> ir.Value:
        body = self._body
        query, key, value, mask = (*inputs, None)[: MASK + 1]
        attributes = {name: attribute for name, attribute in node.attributes.items() if name != "is_causal"}
        if node.attributes.get_int("is_causal", 0):  # then it has no mask
            key = body("Slice", key, [0], self._stop, [ROWS])
            value = body("Slice", value, [0], self._stop, [ROWS])
            mask = body("LessOrEqual", body.arange(body.size(key, ROWS)), self._column())
        return body("Attention", query, key, value, mask, **attributes)
