"""The upsampling operators behind `F.interpolate`: nearest, linear, cubic and antialiased."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from torchless._core.dtypes import FLOAT32, FLOAT64, INT64, UINT8, DType
from torchless._ops.support.interpolation_taps import (
    ANTIALIASED_CUBIC,
    ANTIALIASED_LINEAR,
    CUBIC,
    LANCZOS,
    LINEAR,
    Axis,
    Filter,
    resample,
)
from torchless._ops.support.promotion import compute_dtype
from torchless._ops.support.registry import lowers
from torchless._ops.support.sliding_windows import require_image
from torchless._trace import Size, Tensor, arange, as_tensor, op, same_size, where

_Sizes: TypeAlias = Sequence[Size]
_Scale: TypeAlias = float | None

_RESIZE_MODES: dict[Filter, dict[str, Any]] = {
    LINEAR: {"mode": "linear"},
    ANTIALIASED_LINEAR: {"mode": "linear", "antialias": True, "exclude_outside": True},
    ANTIALIASED_CUBIC: {"mode": "cubic", "antialias": True, "exclude_outside": True, "cubic_coeff_a": -0.5},
}

_SMALL_IMAGE = 128
"""Above this height plus width, PyTorch's nearest 2-d upsampling uses another kernel, and some results differ."""


def interpolate(
    filter: Filter,
    input: Tensor,
    output_size: _Sizes | None,
    align_corners: bool,
    scale_factors: Sequence[_Scale] | None,
) -> Tensor:
    axes = _axes(input, output_size, scale_factors, align_corners)
    values = input.to(compute_dtype(input.dtype))
    result = _resize(values, axes, filter) if values.dtype == FLOAT32 else None
    if result is not None:
        return result.to(input.dtype)
    for dim, axis in reversed(list(enumerate(axes, 2))):
        values = _by_rows(values, dim, functools.partial(resample, axis=axis, filter=filter))
    return values.to(input.dtype)


def nearest(offset: float, input: Tensor, output_size: _Sizes | None, scale_factors: Sequence[_Scale] | None) -> Tensor:
    """`offset` is the point of each new element that is looked up: 0 for its edge, 0.5 for its centre."""
    axes = _axes(input, output_size, scale_factors, False)
    repeats = [_repeats(axis) for axis in axes]
    factors = [factor for factor in repeats if factor]
    if len(factors) == len(axes) and compute_dtype(input.dtype) in (FLOAT32, UINT8):
        scales = as_tensor([1, 1, *factors], FLOAT32)
        shape = [*input.shape[:2], *(axis.count for axis in axes)]
        settings = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Resize(input, None, scales, shape=shape, **settings)
    small = len(axes) == 2 and axes[0].count + axes[1].count <= _SMALL_IMAGE
    for dim, axis in reversed(list(enumerate(axes, 2))):
        sources = _nearest_sources(axis, offset, FLOAT64 if input.dtype == FLOAT64 else FLOAT32)
        if small is not False:
            sources = where(small, _nearest_sources_if_small(axis, offset), sources)
        input = _by_rows(input, dim, functools.partial(Tensor.take, index=sources))
    return input


def _filtered_1d(
    filter: Filter, self: Tensor, output_size: _Sizes, align_corners: bool, scales: _Scale = None
) -> Tensor:
    return interpolate(filter, self, output_size, align_corners, [scales])


def _filtered_2d(
    filter: Filter,
    self: Tensor,
    output_size: _Sizes,
    align_corners: bool,
    scales_h: _Scale = None,
    scales_w: _Scale = None,
) -> Tensor:
    return interpolate(filter, self, output_size, align_corners, [scales_h, scales_w])


def _filtered_3d(
    filter: Filter,
    self: Tensor,
    output_size: _Sizes,
    align_corners: bool,
    scales_d: _Scale = None,
    scales_h: _Scale = None,
    scales_w: _Scale = None,
) -> Tensor:
    return interpolate(filter, self, output_size, align_corners, [scales_d, scales_h, scales_w])


def _nearest_1d(offset: float, self: Tensor, output_size: _Sizes, scales: _Scale = None) -> Tensor:
    return nearest(offset, self, output_size, [scales])


def _nearest_2d(
    offset: float, self: Tensor, output_size: _Sizes, scales_h: _Scale = None, scales_w: _Scale = None
) -> Tensor:
    return nearest(offset, self, output_size, [scales_h, scales_w])


def _nearest_3d(
    offset: float,
    self: Tensor,
    output_size: _Sizes,
    scales_d: _Scale = None,
    scales_h: _Scale = None,
    scales_w: _Scale = None,
) -> Tensor:
    return nearest(offset, self, output_size, [scales_d, scales_h, scales_w])


_OPERATORS: dict[str, tuple[Callable[..., Tensor], Filter | float]] = {
    "upsample_linear1d": (_filtered_1d, LINEAR),
    "upsample_bilinear2d": (_filtered_2d, LINEAR),
    "upsample_trilinear3d": (_filtered_3d, LINEAR),
    "upsample_bicubic2d": (_filtered_2d, CUBIC),
    "_upsample_bilinear2d_aa": (_filtered_2d, ANTIALIASED_LINEAR),
    "_upsample_bicubic2d_aa": (_filtered_2d, ANTIALIASED_CUBIC),
    "_upsample_lanczos2d_aa": (_filtered_2d, LANCZOS),
    "upsample_nearest1d": (_nearest_1d, 0.0),
    "upsample_nearest2d": (_nearest_2d, 0.0),
    "upsample_nearest3d": (_nearest_3d, 0.0),
    "_upsample_nearest_exact1d": (_nearest_1d, 0.5),
    "_upsample_nearest_exact2d": (_nearest_2d, 0.5),
    "_upsample_nearest_exact3d": (_nearest_3d, 0.5),
}
for _name, (_function, _mode) in _OPERATORS.items():
    lowers(f"aten.{_name}")(functools.partial(_function, _mode))
    _vec: Callable[..., Tensor] = interpolate if isinstance(_mode, Filter) else nearest
    lowers(f"aten.{_name}.vec")(functools.partial(_vec, _mode))


def _axes(input: Tensor, counts: _Sizes | None, scales: Sequence[_Scale] | None, align_corners: bool) -> list[Axis]:
    sizes = input.shape[2:]
    given = [float(scale) if scale is not None and scale > 0 else None for scale in scales or [None] * len(sizes)]
    counts = counts or [_scaled(size, scale or 0.0) for size, scale in zip(sizes, given, strict=True)]
    require_image(input, counts)
    return [Axis(*axis, align_corners) for axis in zip(sizes, counts, given, strict=True)]


def _scaled(size: Size, scale: float) -> Size:
    if _multiplies_exactly(scale):
        numerator, denominator = scale.as_integer_ratio()
        return size * numerator // denominator
    return int(size * scale) if isinstance(size, int) else (as_tensor(size, FLOAT64) * scale).to(INT64).item(low=0)


def _multiplies_exactly(scale: float) -> bool:
    """Whether `scale` has so few bits that its product with a size is not rounded."""
    return (scale * 16).is_integer()


def _nearest_sources(axis: Axis, offset: float, dtype: DType) -> Tensor:
    """The index of the input element that each output element copies."""
    coordinates = (arange(axis.count).to(dtype) + offset) * axis.step(dtype)
    return op.Min(coordinates.to(FLOAT32).to(INT64), axis.size - 1)


def _nearest_sources_if_small(axis: Axis, offset: float) -> Tensor:
    """Like `_nearest_sources`, for PyTorch's kernel for small images.

    It computes in float32, and with an `offset` of 0 it ignores the scale of an axis whose size stays or doubles.
    """
    sources = _nearest_sources(axis, offset, FLOAT32)
    for factor in () if offset else (1, 2):
        sources = where(same_size(axis.count, axis.size * factor), arange(axis.count).truncated_div(factor), sources)
    return sources


def _repeats(axis: Axis) -> int | None:
    """How often each element is repeated, if nearest-neighbour lookup is known to do just that."""
    factor = axis.count // axis.size if axis.scale is None else int(axis.scale)
    if not isinstance(factor, int) or axis.scale not in (None, factor) or axis.count != axis.size * factor:
        return None
    # A step that is rounded down would fall short of an element's edge.
    return factor if factor and float(np.float32(1 / factor)) * factor >= 1 else None


def _resize(input: Tensor, axes: Sequence[Axis], filter: Filter) -> Tensor | None:
    """onnxruntime's Resize, for the cases in which it is fast and reads the elements that PyTorch does."""
    align_corners = axes[-1].align_corners
    if filter not in _RESIZE_MODES or (filter.antialias and align_corners):
        return None
    if len(axes) == 1:  # Resize would take a 3-d input for a volume.
        result = _resize(input.unsqueeze(2), [Axis(1, 1, axes[0].scale and 1.0), *axes], filter)
        return None if result is None else result.squeeze(2)
    shape = [*input.shape[:2], *(axis.count for axis in axes)]
    coordinates = "align_corners" if align_corners else "half_pixel"
    settings = {"coordinate_transformation_mode": coordinates, "shape": shape, **_RESIZE_MODES[filter]}
    if all(_resize_accepts_scale(axis) for axis in axes):
        return op.Resize(input, None, as_tensor([1, 1, *(axis.scale or 1 for axis in axes)], FLOAT32), **settings)
    if align_corners or all(axis.scale is None for axis in axes):
        return op.Resize(input, None, None, shape, **settings)
    return None


def _by_rows(input: Tensor, dim: int, function: Callable[[Tensor, int], Tensor]) -> Tensor:
    """`function(input, dim)`. Gather takes the last axis an element at a time, which is slower than transposing."""
    if dim == input.ndim - 1:
        return function(input.transpose(dim - 1, dim), dim - 1).transpose(dim - 1, dim)
    return function(input, dim)


def _resize_accepts_scale(axis: Axis) -> bool:
    """Whether Resize, given the scale, does as PyTorch does. Between 1 and 2, PyTorch may keep the axis as it is."""
    scale = axis.scale
    return (
        scale is not None
        and _multiplies_exactly(scale)
        and not 1 < scale < 2
        and axis.count == _scaled(axis.size, scale)
    )
