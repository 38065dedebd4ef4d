"""Covariance and correlation between the rows of a matrix."""

from torchless._core.dtypes import FLOAT32
from torchless._ops.linalg.matmul import matmul
from torchless._ops.reduction import reductions
from torchless._ops.shape.diagonals import diagonal
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, check, full, op, same_size, static


@lowers("aten.cov")
def cov(self: Tensor, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None) -> Tensor:
    rows = self if self.ndim == 2 else self.reshape([1, self.numel])
    rows = rows if rows.is_float else rows.to(FLOAT32)
    weights = full(rows.shape[1:], 1, rows.dtype)
    for given in (fweights, aweights):
        if given is not None:
            check(same_size(given.numel, rows.shape[1]), "there must be one weight for each observation")
            check(given >= 0, "a weight is negative")
            weights = weights * given.to(rows.dtype)
    total = reductions.sum(weights)
    if fweights is not None or aweights is not None:
        check(~total.eq(0), "the weights add up to zero")
    deviations = rows - reductions.sum(rows * weights, [1], True) / total
    lost = correction if aweights is None else correction * reductions.sum(weights * aweights.to(rows.dtype)) / total
    result = matmul(deviations, (deviations * weights).transpose(0, 1)) / op.Max(total - lost, 0.0)
    return result.reshape([]) if static(rows.shape[0]) == 1 else result


@lowers("aten.corrcoef")
def corrcoef(self: Tensor) -> Tensor:
    covariance = cov(self)
    if not covariance.ndim:
        return covariance / covariance
    deviations = op.Sqrt(diagonal(covariance))
    return op.Max(op.Min(covariance / deviations.unsqueeze(1) / deviations, 1.0), -1.0)
