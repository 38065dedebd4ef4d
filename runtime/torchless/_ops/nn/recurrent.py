"""Recurrent layers: on onnxruntime's fused kernels where those can do the job, or else as a loop over the cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torchless._core.dtypes import FLOAT32, INT64
from torchless._ops.linalg.matmul import linear
from torchless._ops.nn.dropout import dropout as drop
from torchless._ops.support.promotion import common
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, arange, as_tensor, check, concat, larger, loop, op, pad, stack, static
from torchless._trace.control import Round

_State: TypeAlias = Sequence[Tensor]
"""The hidden state, followed for an LSTM by the cell state."""


@dataclass(frozen=True)
class _Weights:
    """The weights of one direction of one layer."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


@dataclass(frozen=True)
class _Cell:
    """One kind of recurrent cell: its arithmetic, and how to ask onnxruntime's fused kernel for the same."""

    step: Callable[[Tensor, Tensor, _State], _State]
    """Computes the next state from the input's share of the gates, the hidden state's share, and the current state."""
    kernel: str
    gate_order: Sequence[int]
    """Where each of ONNX's gates is among PyTorch's."""
    activation: str | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    keeps_nan: bool = False
    """Whether the kernel propagates NaN. Most clip it to a number."""


def _gates(tensor: Tensor, dim: int, count: int) -> list[Tensor]:
    size = tensor.shape[dim] // count
    return [tensor.narrow(dim, gate * size, size) for gate in range(count)]


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    input_gate, forget_gate, candidate, output_gate = _gates(from_input + from_hidden, -1, 4)
    cell_state = op.Sigmoid(forget_gate) * state[1] + op.Sigmoid(input_gate) * op.Tanh(candidate)
    return [op.Sigmoid(output_gate) * op.Tanh(cell_state), cell_state]


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: _State) -> _State:
    reset_x, update_x, new_x = _gates(from_input, -1, 3)
    reset_h, update_h, new_h = _gates(from_hidden, -1, 3)
    candidate = op.Tanh(new_x + op.Sigmoid(reset_x + reset_h) * new_h)
    return [candidate + op.Sigmoid(update_x + update_h) * (state[0] - candidate)]


CELLS = {
    "lstm": _Cell(_lstm_step, "LSTM", (0, 3, 1, 2)),
    "gru": _Cell(_gru_step, "GRU", (1, 0, 2), attributes={"linear_before_reset": True}, keeps_nan=True),
    "rnn_tanh": _Cell(lambda x, h, _: [op.Tanh(x + h)], "RNN", (0,), "Tanh"),
    "rnn_relu": _Cell(lambda x, h, _: [op.Relu(x + h)], "RNN", (0,), "Relu"),
}


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@lowers("aten._thnn_fused_lstm_cell", promote=common("input_gates", "hidden_gates", "cx", "input_bias", "hidden_bias"))
def fused_lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> _State:
    """The part of a GPU's LSTM cell that follows its two matrix products. The workspace result is left out."""
    return _lstm_step(_biased(input_gates, input_bias), _biased(hidden_gates, hidden_bias), [cx, cx])


@lowers("aten._thnn_fused_gru_cell", promote=common("input_gates", "hidden_gates", "hx", "input_bias", "hidden_bias"))
def fused_gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> _State:
    return _gru_step(_biased(input_gates, input_bias), _biased(hidden_gates, hidden_bias), [hx])


def _advance(cell: _Cell, weights: _Weights, from_input: Tensor, state: _State) -> _State:
    hidden, *rest = cell.step(from_input, linear(state[0], weights.hidden, weights.hidden_bias), state)
    return [hidden if weights.projection is None else linear(hidden, weights.projection), *rest]


def _fused_layer(cell: _Cell, input: Tensor, state: _State, directions: list[_Weights]) -> tuple[Tensor, _State]:
    def reordered(weight: Tensor) -> Tensor:
        # onnxruntime folds these nodes when the weight is a constant, and then packs the result.
        gates = _gates(weight, 0, len(cell.gate_order))
        return concat([gates[gate] for gate in cell.gate_order], 0)

    steps, batch, _ = input.shape
    count = len(directions)
    size = static(directions[0].hidden.shape[1])
    biases = [
        reordered(bias)
        for weights in directions
        for bias in (weights.input_bias, weights.hidden_bias)
        if bias is not None
    ]
    output, *final = op.several(
        cell.kernel,
        input,
        stack([reordered(weights.input) for weights in directions], 0),
        stack([reordered(weights.hidden) for weights in directions], 0),
        concat(biases, 0).reshape([count, -1]) if biases else None,
        None,
        *state,
        shapes=[[steps, count, batch, size], *[[count, batch, size]] * len(state)],
        hidden_size=size,
        direction="bidirectional" if count == 2 else "forward",
        activations=cell.activation and [cell.activation] * count,
        **cell.attributes,
    )
    if not cell.keeps_nan:
        output, final = _with_nan(input, state[0], output, final)
    if count == 2:
        output = output.transpose(1, 2)
    return output.reshape([steps, batch, count * size]), final


def _with_nan(input: Tensor, hidden: Tensor, output: Tensor, final: _State) -> tuple[Tensor, list[Tensor]]:
    """Makes every result NaN that follows a NaN in the input or in the first hidden state."""

    def nan_or_zero(tensor: Tensor, axes: list[int]) -> Tensor:
        return op.Min(op.ReduceL1(tensor, axes), 0)

    at_step = nan_or_zero(input, [2])
    at_start = nan_or_zero(hidden, [2])
    time = as_tensor(0, INT64)
    since_nan = stack([op.CumSum(at_step, time, reverse=direction) for direction in range(static(hidden.shape[0]))], 1)
    at_end = nan_or_zero(at_step, [0]) + at_start
    return output + (since_nan + at_start), [part + at_end for part in final]


def _looped_layer(cell: _Cell, input: Tensor, state: _State, directions: list[_Weights]) -> tuple[Tensor, _State]:
    steps = input.shape[0]

    def run(direction: int, weights: _Weights) -> tuple[Tensor, _State]:
        def in_order(sequence: Tensor) -> Tensor:
            return sequence.take(0, arange(steps, steps - 1, -1)) if direction else sequence

        def body(index: Tensor, carried: list[Tensor]) -> Round:
            next_state = _advance(cell, weights, from_input.take(0, index), carried)
            shaped = [new.with_shape(old.shape) for new, old in zip(next_state, carried, strict=True)]
            return True, shaped, next_state[:1]

        from_input = linear(in_order(input), weights.input, weights.input_bias)
        final, (output,) = loop(steps, [part.take(0, direction) for part in state], body)
        return in_order(output.with_shape([steps, *final[0].shape])), final

    outputs, finals = zip(*(run(direction, weights) for direction, weights in enumerate(directions)), strict=True)
    return concat(outputs, -1), [stack(parts, 0) for parts in zip(*finals, strict=True)]


def _weights(params: Sequence[Tensor], count: int, has_biases: bool) -> list[_Weights]:
    """Splits ATen's flat list of parameters into `count` groups, one for each direction of each layer."""
    each = len(params) // count
    groups = [params[start : start + each] for start in range(0, len(params), each)]
    return [
        _Weights(*group) if has_biases else _Weights(group[0], group[1], None, None, *group[2:]) for group in groups
    ]


def _never_empty(tensor: Tensor) -> Tensor:
    """Pads the first two dimensions to at least 1: onnxruntime's GRU aborts the process on an empty batch."""
    return pad(tensor, [0, 0, 0], [*(larger(size, 1) - size for size in tensor.shape[:2]), 0])


def _register_layers(name: str, cell: _Cell) -> None:
    @lowers(f"aten.{name}.input", promote=common("input", "hx", "params"))
    def layers(
        input: Tensor,
        hx: Tensor | list[Tensor],
        params: list[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Tensor]:
        count = 2 if bidirectional else 1
        weights = _weights(params, num_layers * count, has_biases)
        # The kernels that onnxruntime registers for float64 only raise an error.
        layer = _fused_layer if input.dtype == FLOAT32 and weights[0].projection is None else _looped_layer
        sequence = input.transpose(0, 1) if batch_first else input
        finals = []
        steps, batch, _ = sequence.shape
        check(steps > 0, "the sequence is empty")
        sequence = _never_empty(sequence)
        given = hx if isinstance(hx, list) else [hx]
        initial = [_never_empty(part) for part in given]
        for first in range(0, len(weights), count):
            state = [part.narrow(0, first, count) for part in initial]
            sequence = drop(sequence, dropout, train and first > 0)
            sequence, final = layer(cell, sequence, state, weights[first : first + count])
            finals.append(final)
        output = sequence.narrow(0, 0, steps).narrow(1, 0, batch)
        states = [concat(parts, 0).narrow(1, 0, batch) for parts in zip(*finals, strict=True)]
        return [output.transpose(0, 1) if batch_first else output, *states]


def _register_cell(name: str, cell: _Cell) -> None:
    @lowers(f"aten.{name}_cell", promote=common("input", "hx", "w_ih", "w_hh", "b_ih", "b_hh"))
    def step(
        input: Tensor,
        hx: Tensor | list[Tensor],
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> _State:
        state = hx if isinstance(hx, list) else [hx]
        return _advance(cell, _Weights(w_ih, w_hh, b_ih, b_hh), linear(input, w_ih, b_ih), state)


for _name, _cell in CELLS.items():
    _register_layers(_name, _cell)
    _register_cell(_name, _cell)
