"""Variance, standard deviation and covariance."""

from collections.abc import Callable

from torchless._dtypes import FLOAT32, FLOAT64
from torchless._ops import reduction
from torchless._ops.arguments import axes_of
from torchless._ops.lanes import Dims, lane_length
from torchless._ops.promotion import floating
from torchless._ops.registry import lowers
from torchless._trace import Scalar, Tensor, arange, as_tensor, check, matmul, op


@lowers("aten.var_mean.correction", promote=floating("self"))
def var_mean(
    self: Tensor, dim: Dims = None, correction: Scalar | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    centre = reduction.mean(self, dim, True)
    deviations = self - centre
    if correction == 0:
        variance = reduction.mean(deviations * deviations, dim, keepdim)
    else:
        count = as_tensor(lane_length(self, axes_of(dim, self.ndim)), self.dtype)
        freedom = op.Max(count - as_tensor(1 if correction is None else correction, self.dtype), 0)
        variance = reduction.sum(deviations * deviations, dim, keepdim) / freedom
    return variance, centre.reshape(variance.shape)


@lowers("aten.std_mean.correction", promote=floating("self"))
def std_mean(
    self: Tensor, dim: Dims = None, correction: Scalar | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(self, dim, correction, keepdim)
    return op.Sqrt(variance), mean


@lowers("aten.var.correction")
def var(self: Tensor, dim: Dims = None, correction: Scalar | None = None, keepdim: bool = False) -> Tensor:
    return var_mean(self, dim, correction, keepdim)[0]


@lowers("aten.std.correction")
def std(self: Tensor, dim: Dims = None, correction: Scalar | None = None, keepdim: bool = False) -> Tensor:
    return std_mean(self, dim, correction, keepdim)[0]


def _register_unbiased(moment: Callable[[Tensor, Dims, int, bool], object]) -> None:
    """The older overloads take a flag for a correction of 1 or 0."""

    @lowers(f"aten.{moment.__name__}.dim")
    def along_dims(self: Tensor, dim: Dims, unbiased: bool = True, keepdim: bool = False) -> object:
        return moment(self, dim, int(unbiased), keepdim)

    @lowers(f"aten.{moment.__name__}")
    def whole(self: Tensor, unbiased: bool = True) -> object:
        return along_dims(self, None, unbiased)


for _moment in (var, std, var_mean, std_mean):
    _register_unbiased(_moment)


@lowers("aten.cov")
def cov(self: Tensor, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None) -> Tensor:
    dtype = self.dtype if self.is_float else FLOAT32
    samples = (self if self.ndim == 2 else self.reshape([1, self.numel])).to(FLOAT64)
    weights = as_tensor(1, FLOAT64).expand(samples.shape[1:])
    for given in (fweights, aweights):
        if given is not None:
            check(given >= 0, "weights cannot be negative")
            weights = weights * given.to(FLOAT64)
    total = reduction.sum(weights)
    if fweights is not None or aweights is not None:
        check(total.ne(0), "the weights sum to zero")
    lost = as_tensor(1, FLOAT64) if aweights is None else reduction.sum(weights * aweights.to(FLOAT64)) / total
    deviations = samples - reduction.sum(samples * weights, 1, True) / total
    result = matmul(deviations, (deviations * weights).transpose(0, 1)) / op.Max(total - lost * correction, 0)
    return (result.reshape([]) if samples.shape[0] == 1 else result).to(dtype)


@lowers("aten.corrcoef", promote=floating("self"))
def corrcoef(self: Tensor) -> Tensor:
    covariance = cov(self)
    if covariance.ndim == 0:
        return covariance / covariance
    count = covariance.shape[0]
    spread = op.Sqrt(covariance.flatten().take(0, arange(count) * (count + 1)))
    return op.Max(op.Min(covariance / spread.unsqueeze(1) / spread, 1), -1)
