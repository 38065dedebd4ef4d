"""Layer, RMS and group normalisation.

onnxruntime's kernels take epsilon as a float32, so float64 is spelled out. The statistics that some overloads return
are computed apart from the result, and cost nothing when they go unused.
"""

import math
from collections.abc import Sequence

from torchless._core.dtypes import FLOAT32, epsilon
from torchless._ops.support.promotion import compute_dtype
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, full, op


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float32 if it is in half precision."""
    return tensor.to(compute_dtype(tensor.dtype))


def moments(input: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, with `axes` kept."""
    mean = _mean(input, axes)
    centred = input - mean
    return mean, _mean(centred * centred, axes)


def inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return op.Reciprocal(op.Sqrt(variance + eps))


def along_channels(vector: Tensor, input: Tensor) -> Tensor:
    """One value for each channel, ready to be combined with `input`, which is [batch, channels, ...]."""
    return vector.to(input.dtype).reshape([vector.numel, *[1] * (input.ndim - 2)])


def channel_affine(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = input if weight is None else input * along_channels(weight, input)
    return scaled if bias is None else scaled + along_channels(bias, input)


def parameter(given: Tensor | None, shape: Sequence[Size], default: float) -> Tensor:
    """A float32 weight or bias, filled with `default` if there is none, since onnxruntime's kernels require one."""
    return full(shape, default, FLOAT32) if given is None else given.to(FLOAT32)


def normalize_channels(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Normalises each channel of each sample by its own statistics."""
    if input.dtype == FLOAT32:
        channels = input.shape[1:2]
        scale = parameter(weight, channels, 1)
        shift = parameter(bias, channels, 0)
        return op.InstanceNormalization(input, scale, shift, epsilon=float(eps))
    mean, variance = moments(input, range(2, input.ndim))
    return channel_affine((input - mean) * inverse_deviation(variance, eps), weight, bias)


@lowers("aten.layer_norm")
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[Size],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    values = widened(input)
    axes = range(-len(normalized_shape), 0)
    if values.dtype == FLOAT32:
        scale = parameter(weight, normalized_shape, 1)
        shift = None if bias is None else bias.to(FLOAT32)
        return op.LayerNormalization(values, scale, shift, axis=axes[0], epsilon=float(eps)).to(input.dtype)
    mean, variance = moments(values, axes)
    result = (values - mean) * inverse_deviation(variance, eps)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@lowers("aten.native_layer_norm")
def native_layer_norm(
    input: Tensor, normalized_shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance = moments(widened(input), range(-len(normalized_shape), 0))
    result = layer_norm(input, normalized_shape, weight, bias, eps)
    return result, mean.to(input.dtype), inverse_deviation(variance, eps).to(input.dtype)


@lowers("aten.rms_norm")
def rms_norm(
    input: Tensor, normalized_shape: Sequence[Size], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return fused_rms_norm(input, normalized_shape, weight, eps)[0]


@lowers("aten._fused_rms_norm")
def fused_rms_norm(
    input: Tensor, normalized_shape: Sequence[Size], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    values = widened(input)
    axes = range(-len(normalized_shape), 0)
    eps = epsilon(values.dtype) if eps is None else float(eps)
    factor = inverse_deviation(_mean(values * values, axes), eps)
    if any(input.shape[axis] == 0 for axis in axes):  # onnxruntime's mean of nothing is 0, and PyTorch's is NaN
        return input, full(factor.shape, math.nan, factor.dtype)
    if values.dtype == FLOAT32:
        scale = parameter(weight, normalized_shape, 1)
        result = op.RMSNormalization(values, scale, axis=axes[0], epsilon=eps, shape=input.shape)
    else:
        result = values * factor if weight is None else values * factor * weight.to(values.dtype)
    return result.to(input.dtype), factor


@lowers("aten.group_norm")
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    normalized = normalize_channels(_grouped(input, num_groups), None, None, eps)
    return channel_affine(normalized.reshape(input.shape), weight, bias).to(input.dtype)


@lowers("aten.native_group_norm")
def native_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, N: Size, C: Size, HxW: Size, group: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance = (statistic.squeeze(2) for statistic in moments(_grouped(input, group), [2]))
    result = group_norm(input, group, weight, bias, eps)
    return result, mean.to(input.dtype), inverse_deviation(variance, eps).to(input.dtype)


def _grouped(input: Tensor, groups: int) -> Tensor:
    """The input as [batch, groups, elements of a group]."""
    return widened(input).reshape([input.shape[0], groups, input.shape[1] // groups * math.prod(input.shape[2:])])


def _mean(input: Tensor, axes: Sequence[int]) -> Tensor:
    kept = [axis % input.ndim for axis in axes]
    shape = [1 if axis in kept else size for axis, size in enumerate(input.shape)]
    return op.ReduceMean(input, kept, shape=shape)
