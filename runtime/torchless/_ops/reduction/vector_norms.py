"""Vector norms."""

import math

from torchless._core.dtypes import BOOL, DType
from torchless._ops.reduction import reductions
from torchless._ops.support.arguments import axes_of, axis_of
from torchless._ops.support.lanes import Dims, lane_length, reduced_shape
from torchless._ops.support.promotion import compute_dtype, floating
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Tensor, as_tensor, op, where


@lowers("aten.linalg_vector_norm")
def vector_norm(
    self: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    values, dtype = reductions.summands(self, dtype)
    order = float(ord)
    if order == 0:
        return reductions.sum(values.to(BOOL), dim, keepdim).to(dtype)
    axes = axes_of(dim, self.ndim)
    if lane_length(self, axes) == 1:  # The norm of one element needs no power, which could overflow.
        return abs(values).reshape(reduced_shape(self, axes, keepdim)).to(dtype)
    if math.isinf(order):
        extreme = reductions.amax if order > 0 else reductions.amin
        return extreme(abs(values), dim, keepdim).to(dtype)
    total = power_sum(values, order, dim, keepdim)
    if order == 1:
        return total.to(dtype)
    root = op.Sqrt(total) if order == 2 else op.Pow(total, 1 / order)
    return root.to(dtype)


@lowers("aten.linalg__powsum")
def power_sum(
    self: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    values, dtype = reductions.summands(self, dtype)
    if ord == 2:
        powers = values * values
    elif ord == 1:
        powers = abs(values)
    else:
        powers = op.Pow(abs(values), ord)
    return reductions.sum(powers, dim, keepdim).to(dtype)


@lowers("aten.norm.Scalar", "aten.norm.ScalarOpt_dim", "aten.norm.ScalarOpt_dim_dtype")
def norm(
    self: Tensor, p: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    return vector_norm(self, 2 if p is None else p, dim, keepdim, dtype)


@lowers("aten.norm.ScalarOpt_dtype")
def norm_whole(self: Tensor, p: float | None, dtype: DType) -> Tensor:
    return norm(self, p, dtype=dtype)


@lowers("aten.frobenius_norm.dim")
def frobenius_norm(self: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    return vector_norm(self, 2, dim, keepdim)


@lowers("aten.norm_except_dim")
def norm_except_dim(v: Tensor, pow: float = 2, dim: int = 0) -> Tensor:
    """A `dim` of -1 means that no dimension is left out."""
    return vector_norm(v, pow) if dim == -1 else _slice_norms(v, pow, dim)


@lowers("aten.renorm", promote=floating("self"))
def renorm(self: Tensor, p: float, dim: int, maxnorm: Scalar) -> Tensor:
    return self * renorm_factors(self, p, dim, maxnorm)


def renorm_factors(tensor: Tensor, order: float, dim: int, maxnorm: Scalar) -> Tensor:
    norms = _slice_norms(tensor, order, dim)
    limit = as_tensor(maxnorm, tensor.dtype)
    return where(norms > limit, limit / (norms + 1e-7), 1)


@lowers("aten._weight_norm", promote=floating("v", "g"))
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / norm_except_dim(v, 2, dim))


@lowers("aten._weight_norm_interface")
def weight_norm_interface(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    return weight_norm(v, g, dim), norm_except_dim(v.to(compute_dtype(v.dtype)), 2, dim).reshape(g.shape)


def _slice_norms(tensor: Tensor, order: float, dim: int) -> Tensor:
    """The norm of each slice along `dim`, in a shape that broadcasts against the tensor."""
    others = [axis for axis in range(tensor.ndim) if axis != axis_of(dim, tensor.ndim)]
    return vector_norm(tensor, order, others, True) if others else abs(tensor)
