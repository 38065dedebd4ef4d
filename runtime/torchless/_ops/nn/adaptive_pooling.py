"""Adaptive pooling, which pools to a given output size, and max unpooling."""

import functools
import math
from collections.abc import Sequence

from torchless._core.dtypes import FLOAT32, INT64
from torchless._ops.nn.pooling import average_pool, max_pool
from torchless._ops.support.arguments import checked_indices, per_axis
from torchless._ops.support.general_pooling import maximum_over, sum_over
from torchless._ops.support.promotion import compute_dtype
from torchless._ops.support.registry import lowers
from torchless._ops.support.sliding_windows import batched, require_image
from torchless._trace import Size, Tensor, arange, as_tensor, check_sizes, full, op, where


def _adaptive_avg_pool(axes: int, self: Tensor, output_size: Sequence[Size]) -> Tensor:
    counts = per_axis(output_size, axes)
    values = self.to(compute_dtype(self.dtype))
    return batched(values, axes, lambda input: _average(input, counts)).to(self.dtype)


def _adaptive_max_pool(axes: int, self: Tensor, output_size: Sequence[Size]) -> tuple[Tensor, Tensor]:
    sizes = self.shape[-axes:]
    counts = per_axis(output_size, axes)
    require_image(self, [1] * axes)
    values, indices = maximum_over(self, _tables(sizes, counts))
    kernel = _even_kernel(sizes, counts)
    if kernel:
        values = batched(self, axes, lambda input: max_pool(input, kernel, kernel, [0] * axes, [0] * axes, [1] * axes))
    return values, indices


for _axes in (1, 2, 3):
    lowers(f"aten.adaptive_avg_pool{_axes}d")(functools.partial(_adaptive_avg_pool, _axes))
    lowers(f"aten.adaptive_max_pool{_axes}d")(functools.partial(_adaptive_max_pool, _axes))
for _axes in (2, 3):
    lowers(f"aten._adaptive_avg_pool{_axes}d")(functools.partial(_adaptive_avg_pool, _axes))


@lowers("aten.max_unpool2d", "aten.max_unpool3d")
def max_unpool(
    self: Tensor,
    indices: Tensor,
    output_size: Sequence[Size],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
) -> Tensor:
    """The stride and the padding are unused, since `output_size` already accounts for them."""
    require_image(self, output_size)
    planes = self.shape[: -len(output_size)]
    area = math.prod(output_size)
    flat = [*planes, math.prod(self.shape[len(planes) :])]
    zeros = full([*planes, area], 0, self.dtype)
    places = checked_indices(indices, area).reshape(flat)
    return op.ScatterElements(zeros, places, self.reshape(flat), axis=-1).reshape([*planes, *output_size])


def _average(input: Tensor, counts: Sequence[Size]) -> Tensor:
    sizes = input.shape[2:]
    if input.dtype == FLOAT32 and all(count == 1 for count in counts):
        return op.GlobalAveragePool(input)
    kernel = _even_kernel(sizes, counts)
    if kernel:
        return average_pool(input, kernel, kernel, [0] * len(kernel), [0] * len(kernel))
    check_sizes(input, sizes, "the input is empty")
    areas = as_tensor(1, INT64)
    for start, end in map(_edges, sizes, counts):
        areas = areas.unsqueeze(-1) * (end - start)
    return sum_over(input, _tables(sizes, counts)) / areas.to(input.dtype)


def _even_kernel(sizes: Sequence[Size], counts: Sequence[Size]) -> list[Size] | None:
    """The kernel of the plain pooling that does the same, if the windows are known to tile the input."""
    kernel: list[Size] = []
    for size, count in zip(sizes, counts, strict=True):
        if not (isinstance(size, int) and isinstance(count, int) and 0 < count <= size and size % count == 0):
            return None
        kernel.append(size // count)
    return kernel


def _edges(size: Size, count: Size) -> tuple[Tensor, Tensor]:
    """Where each window starts and ends: its share of the axis, rounded outwards."""
    shares = arange(count) * size
    return shares.truncated_div(count), (shares + (size + count - 1)).truncated_div(count)


def _tables(sizes: Sequence[Size], counts: Sequence[Size]) -> list[Tensor]:
    return [_table(size, count) for size, count in zip(sizes, counts, strict=False)]


def _table(size: Size, count: Size) -> Tensor:
    """[members, windows]: the positions that each window covers, filled up with -1."""
    start, end = _edges(size, count)
    positions = start + arange(size if count == 1 else size // count + 2).unsqueeze(1)
    return where(positions < end, positions, -1)
