"""Finds where one token attends to a KV cache, and has many tokens attend to the caches of their conversations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from torchless._compiler.decoding.one_token import Kind, OneToken, TakesTurnsError, inputs_of, shape_of, unreshaped
from torchless._compiler.decoding.positions import Tables
from torchless._compiler.decoding.rows import Rows
from torchless._compiler.fusions import patterns
from torchless._core.dtypes import FLOAT32, INT32, INT64
from torchless._engine.decoding import together
from torchless._trace import Builder, Tensor, concat, made_by, op
from torchless._trace.context import current

OPERATORS = ("Attention", "GroupQueryAttention")


@dataclass(frozen=True)
class Layer:
    """One token's attention, after its key and value have been added to their caches."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    rows: Sequence[ir.Value]
    """Where the key and the value go, which must prove to be the token's position."""
    mask: ir.Value | None
    cache_shape: Sequence[int]
    """`[1, heads, capacity, width]`"""
    scale: float
    """0 stands for the usual one."""

    @classmethod
    def of(cls, node: ir.Node, model: OneToken) -> "Layer":
        inputs = inputs_of(node)
        scale = node.attributes.get_float("scale", 0.0)
        if node.op_type == "GroupQueryAttention":  # `fusions.caches` has found it
            return cls(inputs[0], inputs[1], inputs[2], [inputs[5]], None, shape_of(inputs[3]), scale)
        query, keys, values, *mask = inputs
        shape = shape_of(keys)
        updates = [model.changed_rows.get(unreshaped(cache)) for cache in (keys, values)]
        key, value = updates
        is_plain = len(mask) == 1 and not node.attributes.get_int("is_causal", 0) and shape_of(values) == shape
        if key is None or value is None or not is_plain:
            raise TakesTurnsError("its attention does not read a KV cache of float32 through a mask")
        for update in (key, value):
            is_one_row = update.dim == 2 and update.indices.numel == 1
            if not (is_one_row and update.base.shape == shape and update.base.value.is_graph_input()):
                raise TakesTurnsError("its KV cache is not laid out as [1, heads, positions, width]")
        if shape[0] != 1 or shape_of(query)[2] != 1 or math.prod(shape_of(mask[0])) != shape[2]:
            raise TakesTurnsError("its attention has a batch, or a mask for each head")
        if shape[3] % 8:
            raise TakesTurnsError(f"its heads are {shape[3]} wide, and the attention kernel needs a multiple of 8")
        rows = [key.indices.value, value.indices.value]
        return cls(query, key.values.value, value.values.value, rows, mask[0], shape, scale)

    @property
    def by_position(self) -> list[ir.Value]:
        return [*self.rows, *([self.mask] if self.mask else [])]


class Conversations:
    """The inputs that say which conversation each token belongs to, and the caches. `together` describes them."""

    def __init__(self, builder: Builder, model: OneToken, tables: Tables, rows: Rows) -> None:
        self._model = model
        self._tables = tables
        self._rows = rows
        self._padded = builder.input(INT64, [None, None], together.PADDED)
        self._slots = self._padded.shape[0]
        self._unpadded = builder.input(INT64, [rows.count], together.UNPADDED)
        self._last_positions = builder.input(INT32, [self._slots], together.LAST_POSITIONS)
        self._counts = builder.input(INT32, [self._slots], together.COUNTS)
        self._longest = builder.input(INT32, [], together.LONGEST)
        self.caches: list[tuple[int, int]] = []
        """The number of heads and their width, for each cache."""

    def attend(self, layer: Layer) -> Tensor:
        builder = current()
        tables = self._tables
        for value in layer.rows:
            if not np.array_equal(tables.values[value].ravel(), np.arange(tables.context_length)):
                raise TakesTurnsError("it does not keep each token at its position in the cache")
        _, shared_heads, _, width = layer.cache_shape
        size = math.prod(shape_of(layer.query))
        attributes = {"num_heads": size // width, "kv_num_heads": shared_heads, "scale": layer.scale}
        if layer.mask is not None and tables.windows[layer.mask] < tables.context_length:
            attributes["local_window_size"] = tables.windows[layer.mask]
        sources, angles = self._before_rotation(layer, attributes)
        packed = _joined([self._rows.read(value) for value in sources]).take(0, self._padded)

        numbers = (len(self.caches), len(self.caches) + 1)
        pasts = [builder.input(FLOAT32, [self._slots, shared_heads, None, width], together.past(n)) for n in numbers]
        inputs = [packed, None, None, *pasts, self._last_positions, self._longest, *angles, *[None] * 7, self._counts]
        types = [(FLOAT32, [*self._padded.shape, size]), *((FLOAT32, past.shape) for past in pasts)]
        attended, *presents = builder.emit_typed("GroupQueryAttention", inputs, attributes, types, "com.microsoft")
        for number, present in zip(numbers, presents, strict=True):
            present.value.name = together.present(number)
            builder.main.outputs.append(present.value)  # with no node between, which would copy it
            self.caches.append((shared_heads, width))
        return attended.reshape([math.prod(self._padded.shape), size]).take(0, self._unpadded)

    def _before_rotation(
        self, layer: Layer, attributes: dict[str, float]
    ) -> tuple[list[ir.Value], list[Tensor | None]]:
        """The query, key and value, with the tables of angles if the attention kernel can rotate the first two."""
        as_they_are = [layer.query, layer.key, layer.value]
        nodes = [unreshaped(value).producer() for value in (layer.query, layer.key)]
        rotations = [node for node in nodes if node is not None and node.op_type == "RotaryEmbedding"]
        width = layer.cache_shape[3]
        if len(rotations) < 2 or width % 16:
            return as_they_are, [None, None]
        query, *angles = inputs_of(rotations[0])
        key, *key_angles = inputs_of(rotations[1])
        layouts = {node.attributes.get_int("interleaved", 0) for node in rotations}
        by_position = all(self._model.kind(value) is Kind.POSITION for value in angles)
        if angles != key_angles or len(layouts) > 1 or not by_position or shape_of(angles[0]) != (1, 1, width // 2):
            return as_they_are, [None, None]
        attributes.update(do_rotary=1, rotary_interleaved=layouts.pop())
        tables = [self._tables.values[value].reshape(-1, width // 2) for value in angles]
        return [query, key, layer.value], [current().constant(table) for table in tables]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """The query, key and value side by side, from a single product where that is possible."""
    parts = [patterns.unreshaped(part) if patterns.unreshaped(part).shape == part.shape else part for part in parts]
    first = parts[0].value.producer()
    if first is not None and first.op_type == "Split" and list(first.outputs) == [part.value for part in parts]:
        return made_by(parts[0], "Split")[0]
    products = [made_by(part, "Gemm") for part in parts]
    if not all(map(_is_plain_product, parts)) or len({(inputs[0].value, len(inputs)) for inputs in products}) > 1:
        return concat(parts, 1)
    matrices = [
        inputs[1].data if patterns.attribute(part, "transB") else np.transpose(inputs[1].data)  # type: ignore[arg-type]
        for part, inputs in zip(parts, products, strict=True)
    ]
    constants = [matrices, *([[inputs[2].data for inputs in products]] if len(products[0]) > 2 else [])]
    merged = [current().constant(np.concatenate(arrays)) for arrays in constants]  # type: ignore[arg-type]
    return op.Gemm(products[0][0], *merged, transB=1, shape=[parts[0].shape[0], merged[0].shape[0]])


def _is_plain_product(result: Tensor) -> bool:
    operands = made_by(result, "Gemm")
    is_unscaled = patterns.attribute(result, "alpha", 1) == patterns.attribute(result, "beta", 1) == 1
    has_weights = bool(operands) and all(operand.data is not None for operand in operands[1:])
    return is_unscaled and has_weights and all(bias.shape == result.shape[1:] for bias in operands[2:])
