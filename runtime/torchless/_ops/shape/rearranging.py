"""Repeating, reversing, rotating and shuffling the elements of one tensor."""

import math
from collections.abc import Sequence

from torchless._core.dtypes import INT64
from torchless._ops.shape.views import flatten, resized, unflatten, with_rank
from torchless._ops.support.arguments import axes_of, axis_of, per_axis
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, check, concat, full, larger, op, same_size

_BEFORE_START = -(2**63)


@lowers("aten.repeat")
def repeat(self: Tensor, repeats: Sequence[Size]) -> Tensor:
    self = with_rank(self, len(repeats))
    pairs = list(zip(self.shape, repeats, strict=True))
    shape = [size * count for size, count in pairs]
    return self.expand(shape) if all(1 in pair for pair in pairs) else op.Tile(self, repeats, shape=shape)


@lowers("aten.tile")
def tile(self: Tensor, dims: Sequence[Size]) -> Tensor:
    return repeat(self, [*[1] * (self.ndim - len(dims)), *dims])


@lowers("aten.repeat_interleave.self_int", "aten.repeat_interleave.self_Tensor")
def repeat_interleave(
    self: Tensor, repeats: Size | Tensor, dim: int | None = None, output_size: Size | None = None
) -> Tensor:
    if dim is None:
        self = self.flatten()
        dim = 0
    else:
        dim = axis_of(dim, self.ndim)
    size = self.shape[dim]
    if isinstance(repeats, Tensor):
        return self.take(dim, repeated_positions(repeats.expand([size]), output_size))
    if output_size is not None:
        check(same_size(size * repeats, output_size), "output_size is not the sum of the repeats")
    return flatten(self.unsqueeze(dim + 1).expand(resized(self.shape, dim, size, repeats)), dim, dim + 1)


@lowers("aten.repeat_interleave.Tensor")
def repeated_positions(repeats: Tensor, output_size: Size | None = None) -> Tensor:
    check(repeats >= 0, "a number of repeats is negative")
    edges = op.CumSum(concat([full([1], 0, INT64), op.Max(repeats.to(INT64), 0)], 0), 0)
    total = edges.take(0, repeats.numel).item(low=0)
    if output_size is not None:
        check(same_size(total, output_size), "output_size is not the sum of the repeats")
        total = output_size
    return run_numbers(edges.narrow(0, 0, repeats.numel), total).to(repeats.dtype)


def run_numbers(starts: Tensor, total: Size) -> Tensor:
    """For each of `total` positions, the index of the last run that starts at or before it. No start is negative."""
    ones = full(starts.shape, 1, INT64)
    begun = op.ScatterElements(full([total + 1], 0, INT64), op.Min(starts, total), ones, reduction="add")
    return op.CumSum(begun, 0).narrow(0, 0, total) - 1


@lowers("aten.flip")
def flip(self: Tensor, dims: Sequence[int]) -> Tensor:
    axes = [axis for axis in axes_of(dims, self.ndim) if self.shape[axis] != 1] if dims else []
    if not axes:
        return self
    backwards = [-1] * len(axes)
    return op.Slice(self, backwards, [_BEFORE_START] * len(axes), axes, backwards, shape=self.shape)


@lowers("aten.fliplr")
def fliplr(self: Tensor) -> Tensor:
    return flip(self, [1])


@lowers("aten.flipud")
def flipud(self: Tensor) -> Tensor:
    return flip(self, [0])


@lowers("aten.rot90")
def rot90(self: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    first, second = dims
    flips_by_turns = [[], [second], [first, second], [first]]
    flipped = flip(self, flips_by_turns[k % 4])
    return flipped.transpose(first, second) if k % 2 else flipped


@lowers("aten.roll")
def roll(self: Tensor, shifts: Size | Sequence[Size], dims: int | Sequence[int] = ()) -> Tensor:
    axes = [axis_of(dim, self.ndim) for dim in per_axis(dims, 1)]
    amounts = shifts if isinstance(shifts, Sequence) else [shifts]
    if not axes or not self.ndim:
        return _rolled(self.flatten(), 0, amounts[0]).reshape(self.shape)
    for axis, shift in zip(axes, amounts, strict=True):
        self = _rolled(self, axis, shift)
    return self


@lowers("aten.fft_fftshift")
def fftshift(self: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    for axis in axes_of(dim, self.ndim):
        self = _rolled(self, axis, self.shape[axis] // 2)
    return self


@lowers("aten.fft_ifftshift")
def ifftshift(self: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    for axis in axes_of(dim, self.ndim):
        self = _rolled(self, axis, -(self.shape[axis] // 2))
    return self


@lowers("aten.pixel_shuffle")
def pixel_shuffle(self: Tensor, upscale_factor: int) -> Tensor:
    *batch, channels, height, width = self.shape
    factor = upscale_factor
    channels = channels // upscale_factor**2
    blocks = self.reshape([math.prod(batch) * channels, factor, factor, height, width])
    return blocks.permute([0, 3, 1, 4, 2]).reshape([*batch, channels, height * factor, width * factor])


@lowers("aten.pixel_unshuffle")
def pixel_unshuffle(self: Tensor, downscale_factor: int) -> Tensor:
    *batch, channels, height, width = self.shape
    factor = downscale_factor
    height = height // downscale_factor
    width = width // downscale_factor
    blocks = self.reshape([math.prod(batch) * channels, height, factor, width, factor])
    return blocks.permute([0, 2, 4, 1, 3]).reshape([*batch, channels * factor**2, height, width])


@lowers("aten.channel_shuffle", "aten.native_channel_shuffle")
def channel_shuffle(self: Tensor, groups: Size) -> Tensor:
    return unflatten(self, 1, [groups, -1]).transpose(1, 2).reshape(self.shape)


def _rolled(tensor: Tensor, axis: int, shift: Size) -> Tensor:
    size = tensor.shape[axis]
    wrapped = shift % larger(size, 1)
    return concat([tensor.narrow(axis, size - wrapped, wrapped), tensor.narrow(axis, 0, size - wrapped)], axis)
