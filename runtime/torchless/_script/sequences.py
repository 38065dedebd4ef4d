"""Batches of sequences: quantised recurrent layers, packed sequences, and TransformerEncoder's nested tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from torchless._core.dtypes import Array, DType
from torchless._script.aten import apply
from torchless._script.call import CallContext
from torchless._script.packed import Cell, Linear
from torchless._script.quantized import as_half, dynamic_parameters
from torchless._script.registry import implements
from torchless._script.values import Several, Tensor

_PADDING_MASK = 1

implements("quantized::make_quantized_cell_params_dynamic")(
    lambda call, w_ih, w_hh, b_ih, b_hh, reduce_range=False: Cell(w_ih, w_hh, reduce_range)
)
implements("quantized::make_quantized_cell_params_fp16")(lambda call, w_ih, w_hh: Cell(w_ih, w_hh))


def _quantized_layers(
    kind: str,
    call: CallContext,
    input: Tensor,
    hx: Any,
    params: Sequence[Cell],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Several:
    if isinstance(params[0].from_input.weight, Tensor):
        weights: list[Tensor | None] = []
        for cell in params:
            weights += [as_half(call, linear.weight) for linear in cell.linears]
            weights += [linear.bias for linear in cell.linears]
        options = True, num_layers, dropout, train, bidirectional, batch_first
        return Several(call.compute(f"aten.{kind}.input", [input, hx, weights, *options]))
    layers = [[dynamic_parameters(call, linear, cell.reduce_range) for linear in cell.linears] for cell in params]
    state = hx if isinstance(hx, list) else [hx]
    return Several(call.compute("qnnpack.recurrent.default", [kind, input, state, layers, bidirectional, batch_first]))


implements("aten::quantized_gru.input")(partial(_quantized_layers, "gru"))
implements("aten::quantized_lstm.input")(
    lambda call, x, hx, params, biases, layers, dropout, train, both, batch_first, dtype=None, use_dynamic=False: (
        _quantized_layers("lstm", call, x, hx, params, biases, layers, dropout, train, both, batch_first)
    )
)


def _quantized_cell(
    kind: str, call: CallContext, input: Tensor, hx: Any, w_ih: Linear, w_hh: Linear, b_ih: Any, b_hh: Any
) -> Any:
    state = [apply(call, "aten.unsqueeze.default", part, 0) for part in (hx if kind == "lstm" else [hx])]
    sequence = apply(call, "aten.unsqueeze.default", input, 0)
    start = state if kind == "lstm" else state[0]
    _, *final = _quantized_layers(kind, call, sequence, start, [Cell(w_ih, w_hh)], True, 1, 0.0, False, False, False)
    return Several(apply(call, "aten.squeeze.dim", part, 0) for part in final)


def _rows(call: CallContext, tensor: Tensor, indices: Array) -> Tensor:
    return call("aten.index.Tensor", tensor, [Tensor.of(indices.astype(np.int64))])


def _places(batch_sizes: Array) -> Array:
    """For each step and sequence, its row in the packed data, or -1 once the sequence has ended."""
    is_running = np.arange(batch_sizes[0]) < batch_sizes[:, None]
    return np.where(is_running, is_running.cumsum().reshape(is_running.shape) - 1, -1)


@implements("aten::_pack_padded_sequence")
def pack(call: CallContext, input: Tensor, lengths: Tensor, batch_first: bool) -> Several:
    steps = apply(call, "aten.transpose.int", input, 0, int(batch_first))
    (counts,) = call.read(lengths)
    if (
        counts.shape != steps.shape[1:2]
        or (np.diff(counts) > 0).any()
        or not 0 < counts[-1] <= counts[0] <= steps.shape[0]
    ):
        raise ValueError("there must be a length for each sequence, in decreasing order, from 1 to the input's")
    is_running = np.arange(counts[0])[:, None] < counts
    data = _rows(call, apply(call, "aten.flatten.using_ints", steps, 0, 1), np.flatnonzero(is_running))
    return Several((data, Tensor.of(is_running.sum(axis=1))))


@implements("aten::_pad_packed_sequence")
def pad(
    call: CallContext, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total_length: int
) -> Several:
    places = _places(call.read(batch_sizes)[0])
    filler = call("aten.new_full.default", data, [1, *data.shape[1:]], value)
    padded = np.pad(places, [(0, max(total_length - len(places), 0)), (0, 0)], constant_values=-1)
    result = _rows(call, call("aten.cat.default", [data, filler]), padded.T if batch_first else padded)
    return Several((result, Tensor.of((places >= 0).sum(axis=0))))


def _packed_layers(
    kind: str,
    call: CallContext,
    data: Tensor,
    batch_sizes: Tensor,
    hx: Any,
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> Several:
    """Runs recurrent layers on a packed sequence, as one batch for each distinct length."""
    places = _places(call.read(batch_sizes)[0])
    lengths = (places >= 0).sum(axis=0)
    parts = []
    order = []
    for length in np.unique(lengths)[::-1]:
        chosen = np.flatnonzero(lengths == length)
        span = 1, int(chosen[0]), len(chosen)
        state = [apply(call, "aten.narrow.default", part, *span) for part in (hx if kind == "lstm" else [hx])]
        sequences = _rows(call, data, places[:length, chosen])
        options = (num_layers, dropout, train, bidirectional)
        arguments = [sequences, state if kind == "lstm" else state[0], params, has_biases, *options, False]
        output, *final = call.compute(f"aten.{kind}.input", arguments)
        parts.append([apply(call, "aten.flatten.using_ints", output, 0, 1), *final])
        order.append(places[:length, chosen].ravel())
    outputs, *finals = zip(*parts, strict=True)
    output = _rows(call, call("aten.cat.default", outputs), np.concatenate(order).argsort())
    return Several((output, *(call("aten.cat.default", final, 1) for final in finals)))


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    implements(f"aten::{_kind}.data")(partial(_packed_layers, _kind))
    implements(f"quantized::quantized_{_kind}_cell_dynamic")(partial(_quantized_cell, _kind))


@dataclass(frozen=True, eq=False)
class Nested:
    """Sequences of different lengths, which stay padded."""

    padded: Tensor
    is_padding: Tensor
    quantization = None

    @property
    def dtype(self) -> DType:
        return self.padded.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.padded.shape


implements("prim::is_nested")(lambda call, self: isinstance(self, Nested))
implements("aten::_nested_tensor_from_mask")(
    lambda call, padded, mask, mask_check=True: Nested(padded, call("aten.logical_not.default", mask))
)


@implements("aten::_nested_tensor_from_mask_left_aligned")
def is_left_aligned(call: CallContext, padded: Tensor, mask: Tensor) -> bool:
    (is_present,) = call.read(mask)
    return not (is_present[:, 1:] > is_present[:, :-1]).any()


@implements("aten::to_padded_tensor")
def to_padded(call: CallContext, self: Nested, padding: float, output_size: list[int] | None = None) -> Tensor:
    mask = apply(call, "aten.unsqueeze.default", self.is_padding, -1)
    result = call("aten.masked_fill.Scalar", self.padded, mask, padding)
    if output_size is None:
        (is_padding,) = call.read(self.is_padding)
        longest = int((~is_padding).sum(axis=1).max())
        return apply(call, "aten.narrow.default", result, 1, 0, longest)
    if tuple(output_size) != self.shape:
        raise ValueError("padding to another size than the original is not supported")
    return result


@implements("aten::_transformer_encoder_layer_fwd")
def encoder_layer(call: CallContext, src: Tensor | Nested, *args: Any) -> Tensor | Nested:
    op = "aten._transformer_encoder_layer_fwd.default"
    if isinstance(src, Tensor):
        return call(op, src, *args)
    return replace(src, padded=call(op, src.padded, *args[:17], src.is_padding, _PADDING_MASK))
