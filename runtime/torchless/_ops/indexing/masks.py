"""Finding and moving the elements that a mask picks, whose number is known only at run time."""

import numpy as np

from torchless._core.dtypes import BOOL, INT64
from torchless._ops.shape.views import atleast_1d
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, as_tensor, broadcast, check, concat, full, op, smaller


@lowers("aten.nonzero", "aten.argwhere")
def nonzero(self: Tensor) -> Tensor:
    return _coordinates(atleast_1d(self)).narrow(0, 0, self.ndim).transpose(0, 1)


@lowers("aten.nonzero_numpy")
def nonzero_numpy(self: Tensor) -> list[Tensor]:
    coordinates = _coordinates(atleast_1d(self))
    return [coordinates.take(0, axis) for axis in range(max(self.ndim, 1))]


@lowers("aten.where")
def where_true(condition: Tensor) -> list[Tensor]:
    return nonzero_numpy(condition)


@lowers("aten.nonzero_static")
def nonzero_static(self: Tensor, size: Size, fill_value: int = -1) -> Tensor:
    return concat([nonzero(self), full([size, self.ndim], fill_value, INT64)], 0).narrow(0, 0, size)


@lowers("aten.masked_select")
def masked_select(self: Tensor, mask: Tensor) -> Tensor:
    self, mask = broadcast(self, mask)
    return self.flatten().take(0, true_positions(mask))


@lowers("aten.masked_scatter")
def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    self, mask = broadcast(self, mask)
    positions = true_positions(mask)
    check(positions.numel <= source.numel, "the mask picks more elements than the source has")
    count = smaller(positions.numel, source.numel)
    if count == 0:
        return self
    values = source.flatten().narrow(0, 0, count)
    return op.ScatterElements(self.flatten(), positions.narrow(0, 0, count), values).reshape(self.shape)


def true_positions(mask: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero."""
    return _coordinates(mask.flatten()).squeeze(0)


def _coordinates(mask: Tensor) -> Tensor:
    """A row for each dimension, and a column for each element that is not zero."""
    if mask.data is not None:
        return as_tensor(np.stack(mask.data.astype(BOOL).nonzero()), INT64)
    if mask.numel == 0:
        return full([mask.ndim, 0], 0, INT64)
    return op.NonZero(mask.to(BOOL), shape=[mask.ndim, None])
