"""Writes the graph in which the tokens of many conversations share one pass over the weights."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from torchless._compiler.decoding import attention
from torchless._compiler.decoding.attention import Conversations, Layer
from torchless._compiler.decoding.one_token import Kind, OneToken, TakesTurnsError, inputs_of
from torchless._compiler.decoding.positions import Tables, tabulate
from torchless._compiler.decoding.rows import Rows
from torchless._compiler.lowering.graphs import Traced
from torchless._compiler.weights import WeightStore
from torchless._core.dtypes import FLOAT32, INT64
from torchless._core.manifest import FAILURE, Graph, SharedPass
from torchless._engine.decoding import together
from torchless._trace import Builder, op


def shared_pass(model: OneToken, path: Path, weights: WeightStore) -> tuple[SharedPass, int]:
    """The graph, saved at `path`, and the context length. Raises TakesTurnsError if the model does not allow it."""
    layers = {node: Layer.of(node, model) for node in model.graph if node.op_type in attention.OPERATORS}
    if not layers or not model.positions:
        raise TakesTurnsError("no attention over a KV cache was found in it" if model.positions else _NO_POSITION)

    def needs(node: ir.Node) -> Sequence[ir.Value]:
        if node in layers:
            return [layers[node].query, layers[node].key, layers[node].value]
        return inputs_of(node) if model.kind(node.outputs[0]) is Kind.TOKEN else []

    def token_nodes(results: Sequence[ir.Value]) -> list[ir.Node]:
        return [node for node in model.nodes_for(results, needs) if model.kind(node.outputs[0]) is Kind.TOKEN]

    # Every token goes as far as the last attention. Only those whose logits are wanted go on.
    failures = [value for value in model.failures if model.kind(value) is Kind.TOKEN]
    for_all = token_nodes([*(node.outputs[0] for node in layers), *failures])
    done = set(for_all)
    for_selected = [node for node in token_nodes([model.logits]) if node not in done]

    read = [value for node in (*for_all, *for_selected) for value in needs(node)]
    tables = _tables(model, layers, read, path, weights)
    with Builder() as builder:
        tokens = builder.input(INT64, [None], together.TOKENS)
        rows = Rows(model, tables, builder.input(INT64, tokens.shape, together.POSITIONS))
        rows.tensors[model.token] = tokens.to(model.token.dtype.numpy())  # type: ignore[union-attr]
        conversations = Conversations(builder, model, tables, rows)
        for node in for_all:
            if node in layers:
                rows.tensors[node.outputs[0]] = conversations.attend(layers[node])
            else:
                rows.add(node)
        selected = rows.selection(builder.input(INT64, [None], together.SELECTED))
        for node in for_selected:
            selected.add(node)
        builder.output(selected.read(model.logits).to(FLOAT32), together.LOGITS)
        if failures:
            builder.output(functools.reduce(op.Min, [rows.read(value, []) for value in failures]), FAILURE)
        graph = Graph(None, (), (together.LOGITS,), checks=model.traced.graph.checks if failures else ())
        graph = Traced(builder.finish(), graph, {}).save(path, weights)
    return SharedPass(graph, tuple(conversations.caches)), tables.context_length


_NO_POSITION = "it is not told the position of its tokens"


def _tables(
    model: OneToken, layers: Mapping[ir.Node, Layer], read: Sequence[ir.Value], path: Path, weights: WeightStore
) -> Tables:
    if any(model.kind(value) is Kind.TOKEN for layer in layers.values() for value in layer.by_position):
        raise TakesTurnsError("its attention mask, or where it writes its cache, depends on more than the position")
    values = [value for value in read if model.kind(value) is Kind.POSITION]
    values += [value for layer in layers.values() for value in layer.rows]
    masks = [layer.mask for layer in layers.values() if layer.mask is not None]
    capacities = {layer.cache_shape[2] for layer in layers.values()}
    if len(capacities) > 1:
        raise TakesTurnsError("its layers have caches of different lengths")
    return tabulate(model, values, masks, capacities.pop(), path, weights)
