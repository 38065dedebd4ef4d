"""Variance and standard deviation."""

from collections.abc import Callable

from torchless._ops.reduction import reductions
from torchless._ops.support.arguments import axes_of
from torchless._ops.support.lanes import Dims, lane_length
from torchless._ops.support.promotion import floating
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Tensor, as_tensor, op


@lowers("aten.var_mean.correction", promote=floating("self"))
def var_mean(
    self: Tensor, dim: Dims = None, correction: Scalar | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    centre = reductions.mean(self, dim, True)
    deviations = self - centre
    if correction == 0:
        variance = reductions.mean(deviations * deviations, dim, keepdim)
    else:
        count = as_tensor(lane_length(self, axes_of(dim, self.ndim)), self.dtype)
        degrees_of_freedom = op.Max(count - as_tensor(1 if correction is None else correction, self.dtype), 0)
        variance = reductions.sum(deviations * deviations, dim, keepdim) / degrees_of_freedom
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
    """Registers the older overloads, which take the flag `unbiased` for a correction of 1 or 0."""

    @lowers(f"aten.{moment.__name__}.dim")
    def along_dims(self: Tensor, dim: Dims, unbiased: bool = True, keepdim: bool = False) -> object:
        return moment(self, dim, int(unbiased), keepdim)

    @lowers(f"aten.{moment.__name__}")
    def whole(self: Tensor, unbiased: bool = True) -> object:
        return along_dims(self, None, unbiased)


for _moment in (var, std, var_mean, std_mean):
    _register_unbiased(_moment)
