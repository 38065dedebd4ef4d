"""The parts of PyTorch's eager quantised layers that no ATen operator expresses."""

from collections.abc import Sequence
from typing import Any

from torchless._core.dtypes import FLOAT32, FLOAT64, INT32, UINT8
from torchless._ops.nn.recurrent import CELLS
from torchless._ops.quantized.affine import without_saturation
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, arange, as_tensor, check, concat, loop, op, stack, where
from torchless._trace.control import Round

_LEAST_SCALE = 6.1e-5


@lowers("qnnpack.round_bias")
def round_bias(bias: Tensor, input_scale: float, weight_scales: Tensor | float) -> Tensor:
    """Rounds a bias to a multiple of the input's scale times the weight's, as an integer kernel does."""
    step = as_tensor(weight_scales, FLOAT32) * input_scale
    return op.DequantizeLinear(op.Round(bias.to(FLOAT32) / step).to(INT32), step, axis=0)


@lowers("qnnpack.linear_dynamic")
def linear_dynamic(
    input: Tensor,
    weight: Tensor,
    scales: Tensor | float,
    zero_points: Tensor | int,
    bias: Tensor | None,
    reduce_range: bool = False,
) -> Tensor:
    """int8 weights of `[out, in]`, times an input that is quantised as a whole, to 7 bits with `reduce_range`."""
    matrix, weight_zero_point = without_saturation(weight.transpose(0, 1), 0)
    offsets = as_tensor(zero_points, INT32)
    if offsets.data is None or offsets.data.any():
        weight_zero_point = (offsets + weight_zero_point.to(INT32)).to(weight_zero_point.dtype)
    if reduce_range:
        levels, scale, zero_point = _in_seven_bits(input)
    else:
        levels, scale, zero_point = op.several("DynamicQuantizeLinear", input, shapes=[input.shape, [], []])
    product = op.MatMulInteger(levels, matrix, zero_point, weight_zero_point)
    result = product.to(FLOAT32) * (scale * as_tensor(scales, FLOAT32))
    return result if bias is None else result + bias


def _in_seven_bits(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The levels, the scale and the zero point, as FBGEMM chooses them."""
    low = op.Min(op.ReduceMin(input, keepdims=0), 0.0).to(FLOAT64)
    high = op.Max(op.ReduceMax(input, keepdims=0), 0.0).to(FLOAT64)
    exact = where(low.eq(high), 0.1, (high - low) / 127)
    zero_point = op.Round(-low / exact).to(FLOAT32)
    scale = op.Max(exact, _LEAST_SCALE).to(FLOAT32)
    levels = op.Clip(op.Round(input * (1 / scale) + zero_point), 0.0, 255.0)
    return levels.to(UINT8), scale, zero_point.to(UINT8)


@lowers("qnnpack.recurrent")
def recurrent(
    kind: str, input: Tensor, hx: list[Tensor], params: list[Any], bidirectional: bool, batch_first: bool
) -> list[Tensor]:
    """`params` has, for each direction of each layer, `linear_dynamic`'s arguments for the input and for the state."""
    sequence = input.transpose(0, 1) if batch_first else input
    count = 2 if bidirectional else 1
    finals = []
    check(sequence.shape[0] > 0, "the sequence is empty")
    for first in range(0, len(params), count):
        outputs = []
        for index in range(first, first + count):
            state = [part.take(0, index) for part in hx]
            output, final = _direction(kind, sequence, state, params[index], is_reversed=index > first)
            outputs.append(output)
            finals.append(final)
        sequence = concat(outputs, -1)
    if batch_first:
        sequence = sequence.transpose(0, 1)
    return [sequence, *(stack(parts, 0) for parts in zip(*finals, strict=True))]


def _direction(
    kind: str, input: Tensor, state: list[Tensor], weights: Sequence[Any], is_reversed: bool
) -> tuple[Tensor, list[Tensor]]:
    steps = input.shape[0]

    def in_order(sequence: Tensor) -> Tensor:
        return sequence.take(0, arange(steps, steps - 1, -1)) if is_reversed else sequence

    def body(index: Tensor, carried: list[Tensor]) -> Round:
        next_state = CELLS[kind].step(from_input.take(0, index), linear_dynamic(carried[0], *weights[1]), carried)
        return True, [new.with_shape(old.shape) for new, old in zip(next_state, carried, strict=True)], next_state[:1]

    from_input = linear_dynamic(in_order(input), *weights[0])
    final, (output,) = loop(steps, state, body)
    final = [new.with_shape(old.shape) for new, old in zip(final, state, strict=True)]
    return in_order(output.with_shape([steps, *state[0].shape])), final
