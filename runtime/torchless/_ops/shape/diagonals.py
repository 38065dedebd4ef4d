"""The diagonals and triangles of matrices."""

from torchless._core.dtypes import BOOL, INT64, DType
from torchless._ops.indexing.gather import Selection
from torchless._ops.indexing.masks import nonzero
from torchless._ops.indexing.scatter import put, replace_rows
from torchless._ops.reduction.reductions import sum_whole
from torchless._ops.shape.copies import convert
from torchless._ops.shape.views import movedim
from torchless._ops.support.arguments import axis_of
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, Tensor, arange, as_tensor, check, full, larger, op, same_size, smaller


@lowers("aten.diagonal", "aten.diagonal_copy")
def diagonal(self: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return _select_diagonal(self, offset, dim1, dim2).read()


@lowers("aten.linalg_diagonal")
def linalg_diagonal(A: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return diagonal(A, offset, dim1, dim2)


@lowers("aten.diagonal_scatter")
def diagonal_scatter(self: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    selection = _select_diagonal(self, offset, dim1, dim2)
    shape = selection.read().shape
    for found, wanted in zip(src.shape, shape, strict=False):
        check(same_size(found, wanted), "src must have the shape of the diagonal")
    return selection.unmerge(replace_rows(selection.merged, -1, selection.positions, src), self.shape)


@lowers("aten.diag_embed")
def diag_embed(self: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    side = self.shape[-1] + abs(offset)
    matrices = diagonal_scatter(full([*self.shape[:-1], side, side], 0, self.dtype), self, offset, -2, -1)
    return movedim(matrices, [-2, -1], [dim1, dim2])


@lowers("aten.diag")
def diag(self: Tensor, diagonal: int = 0) -> Tensor:
    return diag_embed(self, diagonal) if self.ndim == 1 else linalg_diagonal(self, diagonal)


@lowers("aten.diagflat")
def diagflat(self: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(self.flatten(), offset)


@lowers("aten.fill_diagonal")
def fill_diagonal(self: Tensor, fill_value: Scalar, wrap: bool = False) -> Tensor:
    rows, columns = self.shape[:2]
    step: Size = 1
    for size in self.shape[1:]:
        step = step * size + 1
    count = (self.numel + step - 1) // step if wrap and self.ndim == 2 else smaller(rows, columns)
    return put(self, arange(count) * step, convert(fill_value, self.dtype).expand([count]))


@lowers("aten.trace")
def trace(self: Tensor) -> Tensor:
    return sum_whole(diagonal(self))


@lowers("aten.tril")
def tril(self: Tensor, diagonal: Size = 0) -> Tensor:
    return op.Trilu(self, as_tensor(diagonal, INT64), upper=False)


@lowers("aten.triu")
def triu(self: Tensor, diagonal: Size = 0) -> Tensor:
    return op.Trilu(self, as_tensor(diagonal, INT64), upper=True)


@lowers("aten.tril_indices")
def tril_indices(row: Size, col: Size, offset: Size = 0, dtype: DType | None = INT64, *_placement: object) -> Tensor:
    return _coordinates(tril(full([row, col], True, BOOL), offset), dtype)


@lowers("aten.triu_indices")
def triu_indices(row: Size, col: Size, offset: Size = 0, dtype: DType | None = INT64, *_placement: object) -> Tensor:
    return _coordinates(triu(full([row, col], True, BOOL), offset), dtype)


def _coordinates(triangle: Tensor, dtype: DType | None) -> Tensor:
    return nonzero(triangle).transpose(0, 1).to(INT64 if dtype is None else dtype)


def _select_diagonal(tensor: Tensor, offset: int, dim1: int, dim2: int) -> Selection:
    pair = [axis_of(dim1, tensor.ndim), axis_of(dim2, tensor.ndim)]
    order = [*(axis for axis in range(tensor.ndim) if axis not in pair), *pair]
    *batch, rows, columns = (tensor.shape[axis] for axis in order)
    row = max(-offset, 0)
    column = max(offset, 0)
    length = larger(smaller(rows - row, columns - column), 0)
    positions = arange(length) * (columns + 1) + (row * columns + column)
    return Selection(tensor.permute(order).reshape([*batch, rows * columns]), len(batch), positions, order)
