"""Sorting, and choosing elements by rank.

All of it is onnxruntime's TopK, which orders as PyTorch does: NaN above everything, and equal elements by position.
Its ArgMax skips NaN, and is used for integers only.
"""

from torchless._core.dtypes import BOOL, INT64, UINT8
from torchless._core.machine import IS_OLD_ONNXRUNTIME
from torchless._ops.reduction.reductions import amax, amin
from torchless._ops.support.arguments import axes_of
from torchless._ops.support.lanes import reduced_shape, require_elements, with_axis
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, check, full, op


@lowers("aten.topk")
def topk(self: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """The results are always sorted, which `sorted=False` allows."""
    if self.ndim == 0:
        values, indices = topk(self.unsqueeze(0), 1, dim)
        return values.squeeze(0), indices.squeeze(0)
    lanes, axis = with_axis(self, dim)
    if IS_OLD_ONNXRUNTIME and lanes.is_float:
        check(~op.IsNaN(lanes), "this release of onnxruntime cannot order NaN")
    shape = [*lanes.shape[:axis], k, *lanes.shape[axis + 1 :]]
    if k == 0:
        return full(shape, 0, lanes.dtype), full(shape, 0, INT64)
    values, indices = op.several("TopK", lanes, [k], axis=axis, largest=largest, shapes=[shape, shape])
    return values, indices


@lowers("aten.sort")
def sort(self: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    lanes, axis = with_axis(self, dim)
    return topk(self, lanes.shape[axis], axis, descending)


@lowers("aten.sort.stable")
def stable_sort(self: Tensor, stable: bool | None, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    return sort(self, dim, descending)


@lowers("aten.argsort")
def argsort(self: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    return sort(self, dim, descending)[1]


@lowers("aten.argsort.stable")
def stable_argsort(self: Tensor, stable: bool, dim: int = -1, descending: bool = False) -> Tensor:
    return argsort(self, dim, descending)


@lowers("aten.msort")
def msort(self: Tensor) -> Tensor:
    return sort(self, 0)[0]


@lowers("aten.kthvalue")
def kthvalue(self: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    lanes, axis = with_axis(self, dim)
    check(k > 0, "k must be at least 1")
    shape = reduced_shape(self, [axis], keepdim)
    values, indices = (result.take(axis, k - 1).reshape(shape) for result in topk(lanes, k, axis, largest=False))
    return values, indices


@lowers("aten.argmax")
def argmax(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _best_position(self, dim, keepdim, largest=True)


@lowers("aten.argmin")
def argmin(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _best_position(self, dim, keepdim, largest=False)


@lowers("aten.max.dim")
def max_along(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The values and the indices are computed separately, so that a model pays only for what it uses."""
    return amax(self, dim, keepdim), argmax(self, dim, keepdim)


@lowers("aten.min.dim")
def min_along(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return amin(self, dim, keepdim), argmin(self, dim, keepdim)


def _best_position(tensor: Tensor, dim: int | None, keepdim: bool, largest: bool) -> Tensor:
    lanes, axis = (tensor.flatten(), 0) if dim is None else with_axis(tensor, dim)
    require_elements(lanes, [axis])
    if lanes.is_float:  # a NaN wins at either end, and negation leaves it the largest
        index = topk(lanes if largest else -lanes, 1, axis)[1]
    else:
        lanes = lanes.to(UINT8) if lanes.dtype == BOOL else lanes
        arg_extreme = op.ArgMax if largest else op.ArgMin
        index = arg_extreme(lanes, axis=axis, keepdims=True)
    return index.reshape(reduced_shape(tensor, axes_of(dim, tensor.ndim), keepdim))
