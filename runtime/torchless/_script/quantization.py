"""ATen's operators on quantised tensors.

The real numbers are rounded by a pair of quantise and dequantise nodes, between which onnxruntime uses integer kernels.
"""

from torchless._core.dtypes import DTYPES, limits, scalar_type
from torchless._script.call import CallContext
from torchless._script.values import Quantization, Tensor

_KEEP_THEIR_QUANTIZATION = frozenset(
    """relu relu6 hardtanh clamp clamp_min clamp_max leaky_relu threshold gelu mean max min topk sort clone view_copy
    cat stack repeat flip index index_select gather masked_fill pad constant_pad_nd channel_shuffle pixel_shuffle
    pixel_unshuffle""".split()
)
_SLIDING = ("pool", "upsample", "reflection_pad", "replication_pad")
_FIXED_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}


def levels_of(call: CallContext, real: Tensor, quantization: Quantization, *, relu: bool = False) -> Tensor:
    """Quantises real numbers to integer levels. With `relu`, those below zero are clamped to it."""
    dtype = DTYPES[quantization.dtype]
    low, high = limits(dtype)
    if relu:
        low = max(low, quantization.zero_point)
    arguments = quantization.scale, quantization.zero_point, low, high, scalar_type(dtype)
    return call("quantized_decomposed.quantize_per_tensor.default", real, *arguments)


def from_levels(call: CallContext, levels: Tensor, scale: float, zero_point: int) -> Tensor:
    """Dequantises integer levels. The result holds real numbers, and is marked as a quantised tensor."""
    arguments = scale, zero_point, *limits(levels.dtype), scalar_type(levels.dtype)
    result = call("quantized_decomposed.dequantize_per_tensor.default", levels, *arguments)
    result.quantization = Quantization(scale, zero_point, str(levels.type.dtype))
    return result


def rounded(call: CallContext, real: Tensor, quantization: Quantization, *, relu: bool = False) -> Tensor:
    """Rounds real numbers to the nearest that `quantization` can represent, which gives a quantised tensor."""
    return from_levels(
        call, levels_of(call, real, quantization, relu=relu), quantization.scale, quantization.zero_point
    )


def result_quantization(name: str, quantization: Quantization) -> Quantization:
    """The quantisation of an ATen operator's result, given that of its first argument."""
    if name in _FIXED_RANGES:
        start, stop = _FIXED_RANGES[name]
        low, high = limits(DTYPES[quantization.dtype])
        scale = (stop - start) / (high - low + 1)
        return Quantization(scale, int(low - start / scale), quantization.dtype)
    if name in _KEEP_THEIR_QUANTIZATION or any(part in name for part in _SLIDING):
        return quantization
    raise TypeError("it does not take a quantised tensor")
