"""`grid_sample` and `affine_grid`. A grid's coordinates run from -1 to 1, and are listed last axis first."""

import math
from collections.abc import Sequence

from torchless._core.dtypes import DType
from torchless._ops.support.promotion import common
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, arange, full, larger, matmul, op, stack, where

_MODES = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")
_OUTSIDE = 8
"""From this coordinate on, no filter reaches into the input, however small that is."""


@lowers(
    "aten.grid_sampler", "aten.grid_sampler_2d", "aten.grid_sampler_3d", "aten._grid_sampler_2d_cpu_fallback",
    promote=common("input", "grid"),
)  # fmt: skip
def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    mode = _MODES[interpolation_mode]
    padding = _PADDINGS[padding_mode]
    # GridSample misplaces points that are far outside or not finite, and rounds before it reflects.
    near = _reflected(grid) if padding == "reflection" else op.Clip(grid, -_OUTSIDE, _OUTSIDE)
    points = where(op.IsNaN(near), -_OUTSIDE if padding == "zeros" else -1, near)
    shape = [*input.shape[:2], *grid.shape[1:-1]]
    result = op.GridSample(input, points, mode=mode, padding_mode=padding, align_corners=align_corners, shape=shape)
    if input.ndim == 4 and (mode == "cubic" or (mode, padding) == ("linear", "zeros")):
        # These kernels of PyTorch's give NaN at a point that is not finite.
        return result + op.ReduceSum(grid - grid, [-1], keepdims=False).unsqueeze(1)
    return result


@lowers("aten.affine_grid_generator", promote=common("theta"))
def affine_grid_generator(theta: Tensor, size: Sequence[Size], align_corners: bool) -> Tensor:
    batch, _, *sizes = size
    coordinates = [
        _centres(count, align_corners, theta.dtype).reshape([count, *[1] * trailing_dims]).expand(sizes)
        for trailing_dims, count in enumerate(reversed(sizes))
    ]
    points = stack([*coordinates, full(sizes, 1, theta.dtype)], -1).reshape([math.prod(sizes), len(sizes) + 1])
    return matmul(points, theta.transpose(1, 2)).reshape([batch, *sizes, len(sizes)])


def _reflected(grid: Tensor) -> Tensor:
    """Folds coordinates back into [-1, 1], as if mirrored at both ends."""
    phase = grid - 1
    return where(abs(grid) <= 1, grid, abs(phase - op.Floor(phase / 4) * 4 - 2) - 1)


def _centres(count: Size, align_corners: bool, dtype: DType) -> Tensor:
    """The coordinates of the centres of `count` pixels."""
    return arange(count, 1 - count, 2).to(dtype) / (larger(count - 1, 1) if align_corners else count)
