"""Sums, products, means, maxima, minima, `any` and `all` along dimensions."""

import math
from collections.abc import Sequence

import numpy as np

from torchless._core.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INT64, UINT8, DType
from torchless._ops.shape.copies import convert
from torchless._ops.support.arguments import axes_of
from torchless._ops.support.lanes import Dims, as_rows, lane_length, reduce, reduced_shape, require_elements, scan
from torchless._ops.support.promotion import compute_dtype, floating
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, as_tensor, bounds, full, matmul, op, pad, where

_LONG_LANE = 2**15
"""onnxruntime adds in order, where PyTorch adds pairwise. Beyond this many float32 terms the difference shows."""


def summands(tensor: Tensor, dtype: DType | None) -> tuple[Tensor, DType]:
    """The tensor in the dtype that a sum or a product is computed in, and the dtype of the result."""
    if dtype is None:
        dtype = tensor.dtype if tensor.is_float else INT64
    tensor = convert(tensor, dtype)
    return tensor.to(compute_dtype(dtype) if tensor.is_float else INT64), dtype


@lowers("aten.sum.dim_IntList")
def sum(self: Tensor, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    terms, dtype = summands(self, dtype)
    axes = axes_of(dim, self.ndim)
    if self.data is not None and self.dtype == INT8 and dtype.kind == "i":  # torchao sums its weights in every call
        return as_tensor(np.asarray(self.data.sum(tuple(axes), dtype, keepdims=keepdim)), dtype)
    if terms.is_float or not axes:
        return reduce("ReduceSum", _precise(terms, axes), axes, keepdim).to(dtype)
    # onnxruntime's integer ReduceSum goes through float64. Its MatMul is exact, wraps, and is faster too.
    length = lane_length(self, axes)
    shape = reduced_shape(self, axes, keepdim)
    rows = as_rows(terms, axes).reshape([math.prod(shape), length])
    return matmul(rows, full([length, 1], 1, INT64)).reshape(shape).to(dtype)


@lowers("aten.sum")
def sum_whole(self: Tensor, dtype: DType | None = None) -> Tensor:
    return sum(self, dtype=dtype)


@lowers("aten.nansum")
def nansum(self: Tensor, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return sum(where(op.IsNaN(self), 0, self) if self.is_float else self, dim, keepdim, dtype)


@lowers("aten.sum_to_size")
def sum_to_size(self: Tensor, size: Sequence[Size]) -> Tensor:
    leading = self.ndim - len(size)
    collapsed = [axis for axis, wanted in enumerate(size, leading) if wanted == 1 and self.shape[axis] != 1]
    axes = [*range(leading), *collapsed]
    return sum(self, axes, True).reshape(size) if axes or not size else self


@lowers("aten.mean.dim")
def mean(self: Tensor, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    terms, dtype = summands(self, dtype)
    axes = axes_of(dim, self.ndim)
    length = lane_length(self, axes)
    if bounds(length)[0] > 0:
        return reduce("ReduceMean", _precise(terms, axes), axes, keepdim).to(dtype)
    # onnxruntime's mean of nothing is 0, and PyTorch's is NaN.
    return (sum(terms, dim, keepdim) / length).to(dtype)


@lowers("aten.mean")
def mean_whole(self: Tensor, dtype: DType | None = None) -> Tensor:
    return mean(self, dtype=dtype)


@lowers("aten.nanmean")
def nanmean(self: Tensor, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    total = nansum(self, dim, keepdim, dtype)
    return total / sum(~op.IsNaN(self), dim, keepdim).to(total.dtype)


@lowers("aten.prod.dim_int")
def prod(self: Tensor, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    factors, dtype = summands(self, dtype)
    axes = axes_of(dim, self.ndim)
    if factors.is_float:
        return reduce("ReduceProd", factors, axes, keepdim).to(dtype)
    # onnxruntime's integer ReduceProd goes through float64. The extra 1 is the product of an empty lane.
    rows = as_rows(factors, axes)
    last = rows.ndim - 1
    rows = pad(rows, [0] * last + [1], [0] * rows.ndim, 1)
    (running,) = scan(lambda earlier, later: [earlier[0] * later[0]], [rows], last)
    return running.take(last, rows.shape[last] - 1).reshape(reduced_shape(self, axes, keepdim)).to(dtype)


@lowers("aten.prod")
def prod_whole(self: Tensor, dtype: DType | None = None) -> Tensor:
    return prod(self, dtype=dtype)


@lowers("aten.amax", "aten.max")
def amax(self: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _extreme("ReduceMax", self, dim, keepdim)


@lowers("aten.amin", "aten.min")
def amin(self: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _extreme("ReduceMin", self, dim, keepdim)


@lowers("aten.aminmax", "aten._aminmax", "aten._aminmax.dim")
def aminmax(self: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return amin(self, dim, keepdim), amax(self, dim, keepdim)


@lowers("aten.any", "aten.any.dim", "aten.any.dims", "aten._is_any_true")
def any(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _any_or_all("ReduceMax", self, dim, keepdim)


@lowers("aten.all", "aten.all.dim", "aten.all.dims", "aten._is_all_true")
def all(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _any_or_all("ReduceMin", self, dim, keepdim)


@lowers("aten.count_nonzero", "aten.count_nonzero.dim_IntList")
def count_nonzero(self: Tensor, dim: Dims = None) -> Tensor:
    return sum(self.to(BOOL), dim)


@lowers("aten.logsumexp", "aten.special_logsumexp", promote=floating("self"))
def logsumexp(self: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    peak = reduce("ReduceMax", self, axes_of(dim, self.ndim), True)
    shift = where(op.IsInf(peak), 0, peak)
    total = sum(op.Exp(self - shift), dim, keepdim)
    return op.Log(total) + shift.reshape(total.shape)


def _precise(terms: Tensor, axes: Sequence[int]) -> Tensor:
    """The terms in float64 if lanes are long, or may be."""
    long = bounds(lane_length(terms, axes))[1] > _LONG_LANE
    return terms.to(FLOAT64) if long and terms.dtype == FLOAT32 else terms


def _extreme(name: str, tensor: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    if tensor.dtype == BOOL:
        return _extreme(name, tensor.to(UINT8), dim, keepdim).to(BOOL)
    axes = axes_of(dim, tensor.ndim)
    require_elements(tensor, axes)
    result = reduce(name, tensor, axes, keepdim)
    # onnxruntime skips most NaNs.
    return where(any(op.IsNaN(tensor), axes, keepdim), math.nan, result) if tensor.is_float else result


def _any_or_all(name: str, tensor: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """`any` or `all`. Unlike other reductions, they take an empty list for no dimensions, and keep uint8 as uint8."""
    axes = axes_of(dim, tensor.ndim) if dim is None or isinstance(dim, int) or dim else []
    # onnxruntime's bool kernels are ten times slower than its uint8 ones, and reject empty lanes.
    result = reduce(name, tensor.to(BOOL).to(UINT8), axes, keepdim) > 0
    return result.to(UINT8) if tensor.dtype == UINT8 else result
