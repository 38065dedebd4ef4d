"""Running sums, products and extremes."""

import math
from collections.abc import Callable, Sequence

from torchless._core.dtypes import FLOAT32, FLOAT64, INT64, DType
from torchless._ops.reduction.reductions import summands
from torchless._ops.support.lanes import positions, scan, with_axis
from torchless._ops.support.promotion import floating
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, as_tensor, op, where


@lowers("aten.cumsum")
def cumsum(self: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    terms, dtype = summands(self, dtype)
    lanes, axis = with_axis(_accumulator(terms, dtype), dim)
    return op.CumSum(lanes, as_tensor(axis, INT64)).to(dtype).reshape(self.shape)


@lowers("aten.cumprod")
def cumprod(self: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    factors, dtype = summands(self, dtype)
    return _running(Tensor.__mul__, _accumulator(factors, dtype), dim).to(dtype)


@lowers("aten.logcumsumexp", "aten._logcumsumexp", promote=floating("self"))
def logcumsumexp(self: Tensor, dim: int) -> Tensor:
    return _running(_log_add_exp, self.to(FLOAT64), dim).to(self.dtype)


@lowers("aten.cummax")
def cummax(self: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_best(Tensor.__ge__, self, dim)


@lowers("aten.cummin")
def cummin(self: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_best(Tensor.__le__, self, dim)


def _accumulator(tensor: Tensor, dtype: DType) -> Tensor:
    """The tensor in the dtype of the running value, which in PyTorch is float64 for a float32 result."""
    return tensor.to(FLOAT64) if dtype == FLOAT32 else tensor


def _running(combine: Callable[[Tensor, Tensor], Tensor], tensor: Tensor, dim: int) -> Tensor:
    lanes, axis = with_axis(tensor, dim)
    (result,) = scan(lambda earlier, later: [combine(earlier[0], later[0])], [lanes], axis)
    return result.reshape(tensor.shape)


def _log_add_exp(first: Tensor, second: Tensor) -> Tensor:
    # The difference of equal infinities is NaN, so equal operands are treated separately.
    excess = where(first.eq(second), math.log(2), op.Log(1 + op.Exp(-abs(first - second))))
    return op.Max(first, second) + excess


def _running_best(beats: Callable[[Tensor, Tensor], Tensor], tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The running maximum or minimum, and its indices. The last of equals wins, and only a later NaN beats a NaN."""

    def combine(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        wins = beats(later[0], earlier[0])
        if tensor.is_float:
            wins = wins | op.IsNaN(later[0])
        return [where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    lanes, axis = with_axis(tensor, dim)
    values, indices = scan(combine, [lanes, positions(lanes, axis).expand(lanes.shape)], axis)
    return values.reshape(tensor.shape), indices.reshape(tensor.shape)
