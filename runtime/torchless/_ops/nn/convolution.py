"""Convolutions. onnxruntime has them only in float32, so other dtypes multiply unfolded patches by the weights."""

import math
from collections.abc import Sequence

from torchless._core.dtypes import FLOAT32, HALVES
from torchless._core.errors import InvalidProgramError
from torchless._ops.support.arguments import per_axis
from torchless._ops.support.fences import convolution_weight
from torchless._ops.support.registry import lowers
from torchless._ops.support.sliding_windows import batched, fold, sliding, unfold
from torchless._trace import Size, Tensor, check_sizes, matmul, op


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    before: Sequence[Size],
    after: Sequence[Size],
    dilation: Sequence[Size],
    groups: Size,
) -> Tensor:
    """Convolves [batch, channels, *sizes] with [out, channels / groups, *kernel]. `before` and `after` are padding."""
    if input.dtype in HALVES:
        return convolve(*_widened(input, weight, bias), stride, before, after, dilation, groups).to(input.dtype)
    batch = input.shape[0]
    channels = weight.shape[0]
    windows = sliding(weight.ndim - 2, weight.shape[2:], stride, before, after, dilation)
    counts = [window.count(size) for window, size in zip(windows, input.shape[2:], strict=True)]
    shape = [batch, channels, *counts]
    if _has_kernel(input, weight, [*stride, *before, *after, *dilation, groups]):
        pads = [*before, *after]
        weight = convolution_weight(weight)
        return op.Conv(input, weight, bias, strides=stride, pads=pads, dilations=dilation, group=groups, shape=shape)
    check_sizes(input, weight.shape, "the weight is empty")
    depth = math.prod(weight.shape[1:])
    patches = unfold(input, windows).reshape([batch, groups, depth, math.prod(counts)])
    filters = weight.reshape([groups, channels // groups, depth])
    return _biased(matmul(filters, patches).reshape(shape), bias)


def convolve_transposed(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    before: Sequence[Size],
    after: Sequence[Size],
    dilation: Sequence[Size],
    output_padding: Sequence[Size],
    groups: Size,
) -> Tensor:
    """The weight is [channels, out / groups, *kernel]. `before` and `after` are cropped from the result."""
    if input.dtype in HALVES:
        operands = _widened(input, weight, bias)
        return convolve_transposed(*operands, stride, before, after, dilation, output_padding, groups).to(input.dtype)
    batch = input.shape[0]
    channels = weight.shape[1] * groups
    counts = input.shape[2:]
    windows = sliding(weight.ndim - 2, weight.shape[2:], stride, before, after, dilation)
    sizes = [
        (count - 1) * window.stride + window.span - window.before - window.after + extra
        for window, count, extra in zip(windows, counts, output_padding, strict=True)
    ]
    has_kernel = _has_kernel(input, weight, [*stride, *before, *after, *dilation, *output_padding, groups])
    # Unlike onnxruntime, PyTorch allows an output padding as large as the stride when the dilation is larger still.
    if has_kernel and all(extra < step for extra, step in zip(output_padding, stride, strict=True)):
        settings = {"strides": stride, "pads": [*before, *after], "dilations": dilation, "group": groups}
        shape = [batch, channels, *sizes]
        return op.ConvTranspose(input, weight, bias, output_padding=output_padding, shape=shape, **settings)
    check_sizes(input, [*weight.shape, *counts, *sizes], "the input or the result is empty")
    depth = weight.shape[0] // groups
    filters = weight.reshape([groups, depth, math.prod(weight.shape[1:])]).transpose(1, 2)
    product = matmul(filters, input.reshape([batch, groups, depth, math.prod(counts)]))
    tables = [window.positions(count) for window, count in zip(windows, counts, strict=True)]
    patches = product.reshape([batch, channels, *weight.shape[2:], *counts])
    return _biased(fold(patches, tables, sizes), bias)


@lowers("aten.convolution", "aten._convolution", "aten._convolution.deprecated")
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    benchmark: bool = False,
    deterministic: bool = False,
    cudnn_enabled: bool = True,
    allow_tf32: bool = True,
) -> Tensor:
    axes = weight.ndim - 2
    stride, padding, dilation = (per_axis(setting, axes) for setting in (stride, padding, dilation))
    settings = stride, padding, padding, dilation
    if transposed:
        extra = per_axis(output_padding, axes)
        return batched(input, axes, lambda batch: convolve_transposed(batch, weight, bias, *settings, extra, groups))
    return batched(input, axes, lambda batch: convolve(batch, weight, bias, *settings, groups))


@lowers("aten.conv1d", "aten.conv2d", "aten.conv3d")
def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[Size] = (1,),
    padding: Sequence[Size] = (0,),
    dilation: Sequence[Size] = (1,),
    groups: Size = 1,
) -> Tensor:
    return convolution(input, weight, bias, stride, padding, dilation, False, [0], groups)


@lowers("aten.conv1d.padding", "aten.conv2d.padding", "aten.conv3d.padding", "aten._convolution_mode")
def conv_with_named_padding(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[Size] = (1,),
    padding: str = "valid",
    dilation: Sequence[Size] = (1,),
    groups: Size = 1,
) -> Tensor:
    if padding == "valid":
        return conv(input, weight, bias, stride, [0], dilation, groups)
    if padding != "same":
        raise InvalidProgramError(f"padding is {padding!r}, but must be 'valid' or 'same'")
    axes = weight.ndim - 2
    stride = per_axis(stride, axes)
    dilation = per_axis(dilation, axes)
    totals = [(kernel - 1) * step for kernel, step in zip(weight.shape[2:], dilation, strict=True)]
    before = [total // 2 for total in totals]
    after = [total - total // 2 for total in totals]
    return batched(input, axes, lambda batch: convolve(batch, weight, bias, stride, before, after, dilation, groups))


@lowers("aten.conv_transpose1d", "aten.conv_transpose2d.input", "aten.conv_transpose3d.input")
def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[Size] = (1,),
    padding: Sequence[Size] = (0,),
    output_padding: Sequence[Size] = (0,),
    groups: Size = 1,
    dilation: Sequence[Size] = (1,),
) -> Tensor:
    return convolution(input, weight, bias, stride, padding, dilation, True, output_padding, groups)


@lowers("aten.conv_tbc")
def conv_tbc(self: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """The input is [time, batch, channels] and the weight [kernel, channels, out]."""
    return conv(self.permute([1, 2, 0]), weight.permute([2, 1, 0]), bias, padding=[pad]).permute([2, 0, 1])


def _has_kernel(input: Tensor, weight: Tensor, settings: Sequence[Size]) -> bool:
    """Whether onnxruntime's operator can do it. The settings become attributes, so they must not vary."""
    return input.dtype == FLOAT32 and weight.numel != 0 and all(isinstance(setting, int) for setting in settings)


def _widened(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    return input.to(FLOAT32), weight.to(FLOAT32), None if bias is None else bias.to(FLOAT32)


def _biased(result: Tensor, bias: Tensor | None) -> Tensor:
    return result if bias is None else result + bias.reshape([bias.numel, *[1] * (result.ndim - 2)])
