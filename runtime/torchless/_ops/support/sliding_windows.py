"""Sliding windows, gathered into tensors. This works in every dtype, but is slower than onnxruntime's kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchless._ops.support.arguments import per_axis
from torchless._trace import Operand, Size, Tensor, arange, check_sizes, full, op, pad, smaller, where


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis. With `ceil`, it may also take a last step that overhangs the padding."""

    kernel: Size
    stride: Size
    before: Size
    after: Size
    dilation: Size = 1
    ceil: bool = False

    @property
    def span(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, size: Size) -> Size:
        """The number of windows on an axis of `size`."""
        room = size + self.before + self.after - self.span
        if not self.ceil:
            return room // self.stride + 1
        # No window starts in the trailing padding.
        return smaller(room + self.stride - 1, size + self.before - 1) // self.stride + 1

    def positions(self, count: Size) -> Tensor:
        """[kernel, count]: where each element of each window lies. Those in the padding are out of range."""
        return (arange(self.kernel) * self.dilation - self.before).unsqueeze(1) + arange(count) * self.stride


def sliding(
    axes: int,
    kernel: Sequence[Size],
    stride: Sequence[Size],
    before: Sequence[Size],
    after: Sequence[Size],
    dilation: Sequence[Size] = (1,),
    ceil: bool = False,
) -> list[Window]:
    """A window for each of `axes`. A setting with a single value stands for all of them."""
    settings = (per_axis(setting, axes) for setting in (kernel, stride, before, after, dilation))
    return [
        Window(kernel, stride, before, after, dilation, ceil)
        for kernel, stride, before, after, dilation in zip(*settings, strict=True)
    ]


def batched(input: Tensor, axes: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a function of [batch, channels, *axes] to an input that may lack the batch."""
    return function(input) if input.ndim == axes + 2 else function(input.unsqueeze(0)).squeeze(0)


def require_image(input: Tensor, counts: Sequence[Size]) -> None:
    """Fails the call if the input has no channels or pixels, or the result no pixels. An empty batch is allowed."""
    check_sizes(input, [*input.shape[-len(counts) - 1 :], *counts], "the input is empty, or too small for a result")


def take_or_fill(input: Tensor, dim: int, positions: Tensor, fill: Operand) -> Tensor:
    """`input.take(dim, positions)`, with `fill` for the positions that are out of range."""
    return extended(input, dim, fill).take(dim, outside_at_end(positions, input.shape[dim]))


def extended(input: Tensor, dim: int, fill: Operand) -> Tensor:
    """`input` with one more slice at the end of `dim`."""
    return pad(input, [0] * input.ndim, [int(axis == dim) for axis in range(input.ndim)], fill)


def outside_at_end(positions: Tensor, size: Size) -> Tensor:
    """Sends every position that is outside `[0, size)` to `size`."""
    return where((positions >= 0) & (positions < size), positions, size)


def unfold(input: Tensor, windows: Sequence[Window]) -> Tensor:
    """[batch, channels, *sizes] as [batch, channels, *kernel, *counts], padded with zeros."""
    require_image(input, [window.count(size) for window, size in zip(windows, input.shape[2:], strict=True)])
    for dim, window in reversed(list(enumerate(windows, 2))):
        input = take_or_fill(input, dim, window.positions(window.count(input.shape[dim])), 0)
    return input.permute([0, 1, *range(2, input.ndim, 2), *range(3, input.ndim, 2)])


def fold(patches: Tensor, tables: Sequence[Tensor], sizes: Sequence[Size]) -> Tensor:
    """Adds up [batch, channels, *kernel, *counts] into [batch, channels, *sizes], given each axis's positions."""
    axes = len(sizes)
    result = patches.permute([0, 1, *(2 + axis + half for axis in range(axes) for half in (0, axes))])
    for dim, (table, size) in enumerate(zip(tables, sizes, strict=True), 2):
        front = result.shape[:dim]
        back = result.shape[dim + 2 :]
        values = result.reshape([*front, table.numel, *back])
        index = outside_at_end(table, size).reshape([table.numel, *[1] * len(back)]).expand(values.shape)
        zeros = full([*front, size + 1, *back], 0, values.dtype)
        result = op.ScatterElements(zeros, index, values, axis=dim, reduction="add").narrow(dim, 0, size)
    return result
