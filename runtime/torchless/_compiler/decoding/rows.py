"""Turns the graph for one token into one for many, by giving each tensor a first dimension with a row for each token.

Every rule keeps the rows apart, so a token's result is what the graph gives for that token alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from torchless._compiler.decoding.one_token import (
    Kind,
    OneToken,
    TakesTurnsError,
    copied,
    data_of,
    inputs_of,
    like,
    only_reshapes,
    shape_of,
)
from torchless._compiler.decoding.positions import Tables
from torchless._trace import Tensor, size_vector
from torchless._trace.context import current


class Rows:
    """The values of the one-token graph for a set of tokens. `positions` has the position of each."""

    def __init__(self, model: OneToken, tables: Tables, positions: Tensor) -> None:
        self._model = model
        self._tables = tables
        self._positions = positions
        self.count = positions.shape[0]
        self.tensors: dict[ir.Value, Tensor] = {}
        self._constants: dict[ir.Value, Tensor] = {}
        self._whole: tuple[Rows, Tensor] | None = None

    def selection(self, indices: Tensor) -> Rows:
        """Some of these tokens. What has been computed for all is picked from, and is not computed again."""
        part = Rows(self._model, self._tables, self._positions.take(0, indices))
        part._constants = self._constants
        part._whole = self, indices
        return part

    def is_constant(self, value: ir.Value) -> bool:
        return self._model.kind(value) is Kind.CONSTANT

    def constant(self, value: ir.Value) -> Tensor:
        if not self.is_constant(value):
            raise TakesTurnsError("it computes weights from its tokens, as a mixture of experts does")
        return copied(value, self._constants)

    def read(self, value: ir.Value, shape: Sequence[int] | None = None) -> Tensor:
        """The value for every token, as `[tokens, *shape]`. By default each row is flat."""
        shape = [math.prod(shape_of(value))] if shape is None else shape
        if self.is_constant(value):
            return self.constant(value).reshape([1, *shape]).expand([self.count, *shape])
        if self._model.kind(value) is Kind.POSITION:
            table = self._tables.values[value]
            return current().constant(table.reshape(len(table), *shape)).take(0, self._positions)
        if value not in self.tensors and self._whole is not None:
            whole, indices = self._whole
            self.tensors[value] = whole.read(value).take(0, indices)
        if value not in self.tensors:
            raise TakesTurnsError("it keeps state that is not a KV cache, or attends to one in a way that is unknown")
        return self.tensors[value].reshape([self.count, *shape])

    def add(self, node: ir.Node) -> None:
        if only_reshapes(node):
            results = [self.read(inputs_of(node)[0])]
        elif node.op_type in _RULES:
            results = _RULES[node.op_type](self, node)
        else:
            raise TakesTurnsError(f"its operator {node.op_type} is not known to treat each token alone")
        self.tensors.update(zip(node.outputs, results, strict=True))

    def like(
        self, node: ir.Node, inputs: Sequence[Tensor | None], *shapes: Sequence[int], **attributes: object
    ) -> list[Tensor]:
        return like(node, inputs, [[self.count, *shape] for shape in shapes], **attributes)


def _elementwise(rows: Rows, node: ir.Node) -> list[Tensor]:
    result = shape_of(node.outputs[0])
    kept = [axis for axis, size in enumerate(result) if size != 1]

    def operand(value: ir.Value) -> Tensor:
        sizes = (1,) * (len(result) - len(shape_of(value))) + shape_of(value)
        shape = [sizes[axis] for axis in kept]
        if not rows.is_constant(value):
            return rows.read(value, shape)
        return rows.constant(value).reshape(shape if math.prod(shape) > 1 else [])

    operands = [None if value is None else operand(value) for value in node.inputs]
    return rows.like(node, operands, [result[axis] for axis in kept])


def _around(shape: Sequence[int], axis: int) -> tuple[list[int], list[int]]:
    """The dimensions before and after `axis`, each merged into at most one."""
    axis %= len(shape)
    before = math.prod(shape[:axis])
    after = math.prod(shape[axis + 1 :])
    return [before] * (before != 1), [after] * (after != 1)


def _along_axis(rows: Rows, node: ir.Node) -> list[Tensor]:
    """An operator that works along one axis, and whose other inputs are constants."""
    first, *others = inputs_of(node)
    shape = shape_of(first)
    constants = [] if node.op_type == "Concat" else [rows.constant(value) for value in others]
    place = {"Slice": 2, "CumSum": 0}.get(node.op_type, 0 if node.op_type.startswith("Reduce") else None)
    if place is None:
        axis = node.attributes.get_int("axis", -1 if node.op_type.endswith("Softmax") else 0)
    elif place < len(others) and data_of(others[place]).size == 1:
        axis = int(data_of(others[place]).item())
    elif not others:  # a reduction of all axes
        return rows.like(node, [rows.read(first), size_vector([1])], [], keepdims=0)
    else:
        raise TakesTurnsError(f"it has a {node.op_type} over several axes")
    before, after = _around(shape, axis)

    def row_shape(value: ir.Value) -> list[int]:
        return [*before, math.prod(shape_of(value)) // math.prod([*before, *after]), *after]

    attributes: dict[str, object] = {"keepdims": 1} if node.op_type.startswith("Reduce") else {}
    if place is None:
        attributes["axis"] = 1 + len(before)
    else:
        constants[place] = current().constant(data_of(others[place]) * 0 + 1 + len(before))
    if node.op_type == "Gather":
        constants[0] = constants[0].flatten()
    varying = [rows.read(value, row_shape(value)) for value in ([first] if constants else inputs_of(node))]
    return rows.like(node, [*varying, *constants], *map(row_shape, node.outputs), **attributes)


def _gather(rows: Rows, node: ir.Node) -> list[Tensor]:
    table, indices = inputs_of(node)
    if rows.is_constant(indices):
        return _along_axis(rows, node)
    if node.attributes.get_int("axis", 0) != 0:
        raise TakesTurnsError("it gathers along an inner axis by indices that vary")
    shape = [size for size in shape_of(indices) if size != 1]
    return [rows.constant(table).take(0, rows.read(indices, shape))]


def _by_last_axis(rows: Rows, node: ir.Node) -> list[Tensor]:
    """A norm, or a product with weights, which treats each vector of the last axis alone."""
    source = inputs_of(node)[0]
    shape = shape_of(source)
    constants = [None if value is None else rows.constant(value) for value in node.inputs[1:]]
    is_norm = node.op_type.endswith("Normalization")
    if is_norm:
        fits = node.attributes.get_int("axis", -1) in (-1, len(shape) - 1)
        fits = fits and all(constant is None or constant.ndim == 1 for constant in constants)
    elif node.op_type == "Gemm":
        fits = not node.attributes.get_int("transA", 0) and shape[0] == 1
    else:
        fits = node.op_type == "MatMulNBits" or all(constant is None or constant.ndim <= 2 for constant in constants)
    if not fits:
        raise TakesTurnsError(f"its {node.op_type} does not work on vectors of the last axis")
    before, _ = _around(shape, -1)
    width = math.prod(shape_of(node.outputs[0])) // math.prod(before)
    vectors = rows.read(source, [*before, shape[-1]])
    return rows.like(node, [vectors, *constants], [*before, width], **({"axis": -1} if is_norm else {}))


def _rotary(rows: Rows, node: ir.Node) -> list[Tensor]:
    source, cos, sin = inputs_of(node)
    shape = shape_of(source)
    if shape[0] != 1 or shape[-2] != 1:
        raise TakesTurnsError("it rotates several positions for one token")
    heads = node.attributes.get_int("num_heads", shape[1])
    inputs = [rows.read(value, [1, math.prod(shape_of(value))]) for value in (source, cos, sin)]
    return rows.like(node, inputs, [1, math.prod(shape)], num_heads=heads)


def _transpose(rows: Rows, node: ir.Node) -> list[Tensor]:
    (source,) = inputs_of(node)
    order = [axis + 1 for axis in node.attributes["perm"].as_ints()]
    return [rows.read(source, shape_of(source)).permute([0, *order])]


def _expand(rows: Rows, node: ir.Node) -> list[Tensor]:
    source = inputs_of(node)[0]
    result = shape_of(node.outputs[0])
    shape = (1,) * (len(result) - len(shape_of(source))) + shape_of(source)
    return [rows.read(source, shape).expand([rows.count, *result])]


_ELEMENTWISE = """Abs Add And BitShift BitwiseAnd BitwiseOr Cast Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater
GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Min Mish Mod Mul Neg Not Or Pow
Reciprocal Relu Round Sigmoid Sign Sin Softplus Sqrt Sub Tanh Where Xor"""
_ALONG_AXIS = "Concat CumSum LogSoftmax ReduceMax ReduceMean ReduceMin ReduceSum Slice Softmax Split"
_RULES: dict[str, Callable[[Rows, ir.Node], list[Tensor]]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_ALONG_AXIS.split(), _along_axis),
    **dict.fromkeys(["Gemm", "MatMul", "MatMulNBits", "LayerNormalization", "RMSNormalization"], _by_last_axis),
    "Expand": _expand,
    "Gather": _gather,
    "RotaryEmbedding": _rotary,
    "Transpose": _transpose,
}
