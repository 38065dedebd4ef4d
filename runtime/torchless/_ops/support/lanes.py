"""Helpers for reductions, scans and sorts.

A lane is a slice along the reduced axes: the elements that go into one result, such as one row in `sum(dim=1)`.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from torchless._core.dtypes import INT64
from torchless._ops.support.arguments import axis_of
from torchless._trace import Size, Tensor, arange, as_tensor, check, concat, loop, op
from torchless._trace.control import Round

Dims: TypeAlias = int | Sequence[int] | None


def lane_length(tensor: Tensor, axes: Sequence[int]) -> Size:
    return math.prod(tensor.shape[axis] for axis in axes)


def reduced_shape(tensor: Tensor, axes: Sequence[int], keepdim: bool) -> list[Size]:
    return [1 if axis in axes else size for axis, size in enumerate(tensor.shape) if keepdim or axis not in axes]


def reduce(name: str, tensor: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    """One of ONNX's Reduce operators, except that no axes means no reduction."""
    if not axes:
        return tensor
    if name == "ReduceMean" and not keepdim:  # onnxruntime 1.32's norm fusions take for granted that it keeps dims
        return op.Squeeze(reduce(name, tensor, axes, True), axes, shape=reduced_shape(tensor, axes, False))
    return op.several(name, tensor, axes, keepdims=keepdim, shapes=[reduced_shape(tensor, axes, keepdim)])[0]


def as_rows(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """The tensor with `axes` merged into one last dimension."""
    others = [axis for axis in range(tensor.ndim) if axis not in axes]
    return tensor.permute([*others, *axes]).reshape([*reduced_shape(tensor, axes, False), lane_length(tensor, axes)])


def with_axis(tensor: Tensor, dim: int) -> tuple[Tensor, int]:
    """The tensor with at least one dimension, and `dim` counted from the front."""
    return (tensor if tensor.ndim else tensor.unsqueeze(0)), axis_of(dim, tensor.ndim)


def positions(tensor: Tensor, axis: int) -> Tensor:
    """Each element's index along `axis`, in a shape that broadcasts against the tensor."""
    length = tensor.shape[axis]
    return arange(length).reshape([length, *[1] * (tensor.ndim - 1 - axis)])


def pick(tensor: Tensor, axis: int, index: Tensor) -> Tensor:
    """The elements of each lane at `index`, which must be in range."""
    return op.GatherElements(tensor, index, axis=axis, shape=index.shape)


def neighbours(tensor: Tensor, axis: int, gap: Size = 1) -> tuple[Tensor, Tensor]:
    """The earlier and the later of every two elements that are `gap` apart. Lanes must be at least that long."""
    pairs = tensor.shape[axis] - gap
    return tensor.narrow(axis, 0, pairs), tensor.narrow(axis, gap, pairs)


def require_elements(tensor: Tensor, axes: Sequence[int]) -> None:
    """Fails the call if the lanes along `axes` are empty."""
    check(lane_length(tensor, axes) > 0, "cannot reduce a dimension of size 0")


def scan(
    combine: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]], tensors: Sequence[Tensor], axis: int
) -> list[Tensor]:
    """Running results of an associative `combine(earlier, later)`, in rounds that each reach twice as far back."""
    length = tensors[0].shape[axis]

    def widen(values: Sequence[Tensor], gap: Size) -> list[Tensor]:
        earlier, later = zip(*(neighbours(value, axis, gap) for value in values), strict=True)
        merged = zip(values, combine(earlier, later), strict=True)
        return [concat([old.narrow(axis, 0, gap), new], axis).with_shape(old.shape) for old, new in merged]

    def double_gap(_: Tensor, carried: list[Tensor]) -> Round:
        gap, *values = carried
        return gap * 2 < length, [gap * 2, *widen(values, gap.item(low=1))], []

    if not isinstance(length, int):
        final, _ = loop(None, [as_tensor(1, INT64), *tensors], double_gap, length > 1)
        return final[1:]
    results = list(tensors)
    for power in range(max(length - 1, 0).bit_length()):
        results = widen(results, 2**power)
    return results
