"""Max and average pooling over sliding windows."""

import functools
from collections.abc import Sequence
from typing import Any

from torchless._core.dtypes import FLOAT32, INT8, INT64, UINT8
from torchless._ops.support.general_pooling import maximum_over, sum_over
from torchless._ops.support.promotion import compute_dtype
from torchless._ops.support.registry import lowers
from torchless._ops.support.sliding_windows import Window, batched, require_image, sliding
from torchless._trace import Size, Tensor, as_tensor, branch, op

_KEEPS_LAYOUT = frozenset(
    "Add BatchNormalization Cast Clip Concat Gelu HardSwish LeakyRelu MaxPool Mul Relu Sigmoid Tanh".split()
)


def max_pool(
    input: Tensor,
    kernel: Sequence[Size],
    stride: Sequence[Size],
    before: Sequence[Size],
    after: Sequence[Size],
    dilation: Sequence[Size],
) -> Tensor:
    """Pools [batch, channels, *sizes], with settings for each axis."""
    return _maximum(input, sliding(len(kernel), kernel, stride, before, after, dilation))


def average_pool(
    input: Tensor, kernel: Sequence[Size], stride: Sequence[Size], before: Sequence[Size], after: Sequence[Size]
) -> Tensor:
    """Pools [batch, channels, *sizes]. The padding is left out of the divisor."""
    return _average(input, sliding(len(kernel), kernel, stride, before, after), count_padding=False, divisor=None)


def _max_pool_with_indices(
    axes: int,
    self: Tensor,
    kernel_size: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Sequence[Size] = (0,),
    dilation: Sequence[Size] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """The indices are computed separately from the values, so they cost nothing when they go unused."""
    windows = sliding(axes, kernel_size, stride or kernel_size, padding, padding, dilation, ceil_mode)
    values = batched(self, axes, lambda input: _maximum(input, windows))
    _, indices = maximum_over(self, _tables(self, windows))
    return values, indices


def _max_pool(
    axes: int,
    self: Tensor,
    kernel_size: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Sequence[Size] = (0,),
    dilation: Sequence[Size] = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    windows = sliding(axes, kernel_size, stride or kernel_size, padding, padding, dilation, ceil_mode)
    return batched(self, axes, lambda input: _maximum(input, windows))


def _avg_pool(
    axes: int,
    self: Tensor,
    kernel_size: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Sequence[Size] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    windows = sliding(axes, kernel_size, stride or kernel_size, padding, padding, [1], ceil_mode)
    return batched(self, axes, lambda input: _average(input, windows, count_include_pad, divisor_override))


for _axes in (1, 2, 3):
    lowers(f"aten.max_pool{_axes}d")(functools.partial(_max_pool, _axes))
    lowers(f"aten.max_pool{_axes}d_with_indices")(functools.partial(_max_pool_with_indices, _axes))
    lowers(f"aten.avg_pool{_axes}d")(functools.partial(_avg_pool, _axes))


def _maximum(input: Tensor, windows: Sequence[Window]) -> Tensor:
    values = input.to(compute_dtype(input.dtype))

    def exact() -> list[Tensor]:
        return [maximum_over(values, _tables(values, windows))[0]]

    if values.dtype not in (FLOAT32, INT8, UINT8) or not _has_kernel(windows) or _may_miss(values, windows):
        require_image(values, _counts(values, windows))
        return exact()[0].to(input.dtype)
    dilations = [window.dilation for window in windows]
    result = op.MaxPool(values, dilations=dilations, **_settings(values, windows))
    if values.is_float and not _follows_convolution(values):
        # MaxPool passes over most NaNs, and may give the lowest finite number for -inf.
        total = op.ReduceSum(values, keepdims=False)
        is_not_finite = op.IsNaN(total - total)
        result = branch(is_not_finite, exact, lambda: [result], shortcut=True)[0].with_shape(result.shape)
    return result.to(input.dtype)


def _may_miss(input: Tensor, windows: Sequence[Window]) -> bool:
    """Whether a dilated window can step over a whole axis, which MaxPool's guard would refuse."""
    pairs = zip(windows, input.shape[2:], strict=True)
    return any(window.before != 0 and (size < window.dilation) is True for window, size in pairs)


def _follows_convolution(tensor: Tensor) -> bool:
    """Whether `tensor` is a convolution's result, in which case it is not searched for NaN.

    onnxruntime keeps such a tensor in a blocked layout, and reading it costs two conversions. A convolution has also
    spread any NaN over its neighbours, and MaxPool keeps a window that is all NaN.
    """
    node = tensor.value.producer()
    while node is not None and node.op_type in _KEEPS_LAYOUT and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node is not None and node.op_type in ("Conv", "DequantizeLinear")


def _average(input: Tensor, windows: Sequence[Window], count_padding: bool, divisor: int | None) -> Tensor:
    count_padding &= any(window.before != 0 or window.after != 0 for window in windows)
    values = input.to(compute_dtype(input.dtype))
    if values.dtype == FLOAT32 and divisor is None and _has_kernel(windows):
        return op.AveragePool(values, count_include_pad=count_padding, **_settings(input, windows)).to(input.dtype)
    require_image(input, _counts(input, windows))
    tables = _tables(input, windows)
    counts = as_tensor(1, INT64)
    for window, table, size in zip(windows, tables, input.shape[2:], strict=True):
        first = -window.before if count_padding else 0
        end = size + window.after if count_padding else size
        counts = counts.unsqueeze(-1) * op.ReduceSum(((table >= first) & (table < end)).to(INT64), [0], keepdims=False)
    total = sum_over(values, tables)
    divisors = as_tensor(counts if divisor is None else divisor, values.dtype)
    if input.is_float:
        return (total / divisors).to(input.dtype)
    return -total if divisor == -1 else total.truncated_div(divisors)


def _counts(input: Tensor, windows: Sequence[Window]) -> list[Size]:
    return [window.count(size) for window, size in zip(windows, input.shape[2:], strict=True)]


def _tables(input: Tensor, windows: Sequence[Window]) -> list[Tensor]:
    sizes = input.shape[-len(windows) :]
    return [window.positions(window.count(size)) for window, size in zip(windows, sizes, strict=True)]


def _has_kernel(windows: Sequence[Window]) -> bool:
    """Whether onnxruntime can pool these. Its settings are attributes, and padding must be narrower than the kernel."""
    for window in windows:
        settings = (window.kernel, window.stride, window.before, window.after, window.dilation)
        if not all(isinstance(setting, int) for setting in settings):
            return False
        if max(window.before, window.after) >= window.kernel:
            return False
    return True


def _settings(input: Tensor, windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "kernel_shape": [window.kernel for window in windows],
        "strides": [window.stride for window in windows],
        "pads": [window.before for window in windows] + [window.after for window in windows],
        "ceil_mode": any(window.ceil for window in windows),
        "shape": [*input.shape[:2], *_counts(input, windows)],
    }
