"""The layers that hold their weights in an object: XNNPACK's, which `optimize_for_mobile` makes, and quantised ones."""

import math
import re
from dataclasses import dataclass
from typing import Any

from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.source import require, typed
from torchless._script.call import CallContext
from torchless._script.registry import implements
from torchless._script.values import Tensor

CLASSES = "__torch__.torch.classes."
_KNOWN = re.compile(r"xnnpack\.(Linear|(Transpose)?Conv2d)OpContext|quantized\.(Linear|Embedding)PackedParamsBase")


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Any
    bias: Tensor | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, eq=False)
class Cell:
    """One direction of one quantised recurrent layer."""

    from_input: Linear
    from_state: Linear
    reduce_range: bool = False

    @property
    def linears(self) -> tuple[Linear, Linear]:
        return self.from_input, self.from_state


@dataclass(frozen=True, eq=False)
class Convolution:
    weight: Any
    bias: Tensor | None
    stride: list[int]
    padding: list[int]
    output_padding: list[int] | None
    """None unless the convolution is transposed."""
    dilation: list[int]
    groups: int
    low: float | None = None
    high: float | None = None

    def apply(self, call: CallContext, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = self.convolve(call, input, weight, bias)
        result.memory.is_contiguous = False  # XNNPACK and QNNPACK keep channels last
        return result

    def convolve(self, call: CallContext, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if len(input.shape) != len(weight.shape):
            raise ValueError(f"expected an input of {len(weight.shape)} dimensions, got {list(input.shape)}")
        is_transposed = self.output_padding is not None
        geometry = self.stride, self.padding, self.dilation, is_transposed, self.output_padding or [0]
        return call("aten.convolution.default", input, weight, bias, *geometry, self.groups)


def unpacked(call: CallContext, kind: str, state: Any) -> Any:
    """Rebuilds an object of one of PyTorch's C++ classes, such as a packed convolution, from its pickled state."""
    match kind.removeprefix(CLASSES), state:
        case (("xnnpack.LinearOpContext" | "quantized.LinearPackedParamsBase"), [_, *rest]) if len(rest) <= 3:
            return Linear(*state)
        case "xnnpack.Conv2dOpContext", [*fields] if 6 <= len(fields) <= 8:
            return prepack_convolution(call, *fields)
        case "xnnpack.TransposeConv2dOpContext", [*fields] if 7 <= len(fields) <= 9:
            return Convolution(*fields)
        case (("quantized.Conv2dPackedParamsBase" | "quantized.Conv3dPackedParamsBase"), _):
            return _quantized_convolution(call, state)
        case "quantized.EmbeddingPackedParamsBase", [_, [weight, *_], *_]:
            return weight
        case "rnn.CellParamsBase", [
            "quantized_dynamic" | "quantized_fp16",
            _,
            _,
            [*flags],
            [from_input, from_state],
            *_,
        ]:
            return Cell(from_input, from_state, reduce_range=flags == [1])
    require(not _KNOWN.fullmatch(kind.removeprefix(CLASSES)), f"an object of {kind} lacks its parameters")
    return state  # only operators that are not supported can use it


def _quantized_convolution(call: CallContext, state: Any) -> Convolution:
    damaged = "a quantised convolution lacks its parameters"

    def numbers(*tensors: Any) -> list[int]:
        require(all(isinstance(tensor, Tensor) and tensor.dtype.kind in "iu" for tensor in tensors), damaged)
        return [int(number) for array in call.read(*tensors) for number in array.flat]

    match state:
        case ["2", [packed_config, weight, *_], [bias, *_], *_]:
            config = numbers(packed_config)
        case [3, [*items], [_, weight, bias]]:
            config = typed(items, list[int], "a quantised convolution")
        case [str() | int() as version, *_]:
            raise UnsupportedError(f"format {version} of a quantised convolution's parameters is not supported")
        case [weight, bias, [*stride], [*padding], [*dilation], groups]:  # the first format has no number
            require(len(numbers(groups)) == 1, damaged)
            return Convolution(
                weight, bias, numbers(*stride), numbers(*padding), None, numbers(*dilation), *numbers(groups)
            )
        case _:
            raise InvalidProgramError(f"the file is damaged: {damaged}")
    require(len(config) > 3 and len(config) == 4 * config[0] + 3, damaged)
    rank, *sizes, groups, flags = config
    stride, padding, dilation, output_padding = (sizes[start : start + rank] for start in range(0, 4 * rank, rank))
    return Convolution(weight, bias, stride, padding, output_padding if flags & 1 else None, dilation, groups)


@implements("prepacked::conv2d_clamp_prepack")
def prepack_convolution(
    call: CallContext,
    weight: Any,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    low: float | None = None,
    high: float | None = None,
) -> Convolution:
    return Convolution(weight, bias, stride, padding, None, dilation, groups, low, high)


implements("prepacked::linear_clamp_prepack")(
    lambda call, weight, bias=None, low=None, high=None: Linear(weight, bias, low, high)
)
implements("prepacked::conv2d_transpose_clamp_prepack")(
    lambda call, weight, bias, stride, padding, output_padding, dilation, groups, low=None, high=None: Convolution(
        weight, bias, stride, padding, output_padding, dilation, groups, low, high
    )
)


@implements("prepacked::linear_clamp_run")
def linear(call: CallContext, input: Tensor, packed: Linear) -> Tensor:
    return clamped(call, call("aten.linear.default", input, packed.weight, packed.bias), packed)


@implements("prepacked::conv2d_clamp_run", "prepacked::conv2d_transpose_clamp_run")
def convolution(call: CallContext, input: Tensor, packed: Convolution) -> Tensor:
    return clamped(call, packed.apply(call, input, packed.weight, packed.bias), packed)


def clamped(call: CallContext, result: Tensor, packed: Linear | Convolution) -> Tensor:
    low = -math.inf if packed.low is None else packed.low
    high = math.inf if packed.high is None else packed.high
    if (low, high) == (-math.inf, math.inf):
        return result
    if (low, high) == (0, math.inf):
        return call("aten.relu.default", result)
    return call("aten.hardtanh.default", result, low, high)
