"""Finite differences and the trapezoidal rule."""

from torchless._dtypes import BOOL
from torchless._ops.lanes import neighbours
from torchless._ops.promotion import exact
from torchless._ops.registry import lowers
from torchless._trace import Tensor, concat, smaller


@lowers("aten.diff", promote=exact("self", "prepend", "append"))
def diff(
    self: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    if n == 0:
        return self
    result = concat([part for part in (prepend, self, append) if part is not None], dim)
    for _ in range(n):
        earlier, later = _pairs(result, dim)
        result = later ^ earlier if self.dtype == BOOL else later - earlier
    return result


def _pairs(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return neighbours(tensor, dim, smaller(tensor.shape[dim], 1))
