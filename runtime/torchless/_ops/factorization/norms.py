"""Matrix norms, and condition numbers."""

import math
from collections.abc import Sequence

from torchless._core.dtypes import DType, real_dtype
from torchless._core.errors import InvalidProgramError
from torchless._ops.factorization.solving import inv_ex
from torchless._ops.factorization.spectra import svdvals
from torchless._ops.reduction import reductions
from torchless._ops.reduction.vector_norms import norm, vector_norm
from torchless._ops.support.arguments import axes_of, axis_of
from torchless._ops.support.lanes import reduced_shape
from torchless._ops.support.numbers import N, in_precision, magnitude, real
from torchless._ops.support.registry import lowers
from torchless._trace import Complex, Tensor, full, op, where


@lowers("aten.linalg_matrix_norm", "aten.linalg_matrix_norm.str_ord", takes_complex=True)
def matrix_norm(
    self: N,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    matrix = in_precision(self, dtype or self.dtype)
    shape = reduced_shape(real(self), axes_of(dim, self.ndim), keepdim)
    if ord == "fro":
        return vector_norm(_lengths(matrix), 2, dim, keepdim)
    if ord not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise InvalidProgramError(f"there is no matrix norm of order {ord!r}")
    if isinstance(ord, str) or abs(ord) == 2:
        axes: list[int] = [axis_of(each, self.ndim) for each in dim]
        values = svdvals(matrix.permute([*(axis for axis in range(self.ndim) if axis not in axes), *axes]))
        compared = -1
    else:
        summed, compared = dim if abs(ord) == 1 else reversed(dim)
        values = vector_norm(_lengths(matrix), 1, summed, True)
    if isinstance(ord, str):
        return reductions.sum(values, compared).reshape(shape)
    if ord > 0 and values.shape[compared] == 0:
        return full(shape, 0, values.dtype)
    extreme = reductions.amax if ord > 0 else reductions.amin
    return extreme(values, compared, True).reshape(shape)


@lowers("aten.linalg_norm", "aten.linalg_norm.ord_str", takes_complex=True)
def linalg_norm(
    self: N,
    ord: float | str | None = None,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    if isinstance(ord, str) or (ord is not None and len(dim or self.shape) == 2):
        return matrix_norm(self, ord, dim or (0, 1), keepdim, dtype)
    return norm(_lengths(self), ord, dim, keepdim, None if dtype is None else real_dtype(dtype))


@lowers("aten.nuclear_norm.dim", takes_complex=True)
def nuclear_norm(self: N, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    return matrix_norm(self, "nuc", dim, keepdim)


@lowers("aten.nuclear_norm", takes_complex=True)
def whole_nuclear_norm(self: N, keepdim: bool = False) -> Tensor:
    return nuclear_norm(self, (-2, -1), keepdim)


@lowers("aten.linalg_cond", "aten.linalg_cond.p_str", takes_complex=True)
def cond(self: N, p: float | str | None = None) -> Tensor:
    if 0 in self.shape[-2:]:
        return full(self.shape[:-2], 0, real_dtype(self.dtype))
    if p in (None, 2, -2, "nuc"):
        values = svdvals(self)
        if p == "nuc":
            return reductions.sum(values, -1) * reductions.sum(1.0 / values, -1)
        greatest = reductions.amax(values, -1)
        least = reductions.amin(values, -1)
        return least / greatest if p == -2 else greatest / least
    assert p is not None
    inverse, info = inv_ex(self)
    result = matrix_norm(self, p) * matrix_norm(inverse, p)
    return where((info > 0) | op.IsNaN(result), math.inf, result)


def _lengths(values: N) -> Tensor:
    """Real numbers with the same norms."""
    return magnitude(values) if isinstance(values, Complex) else values
