"""The grouped matrix product of a mixture of experts."""

from torchless._core.dtypes import DType
from torchless._core.errors import UnsupportedError
from torchless._ops.linalg.matmul import matmul
from torchless._ops.support.promotion import common
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, check, concat, full, larger, smaller, static


@lowers("transformers.grouped_mm_fallback", promote=common("input", "weight"))
def by_expert(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """Multiplies each row by its expert's matrix.

    The rows are sorted by expert, and `offs` says where each expert's rows end. Any rows after those give zeros.
    """
    rows = input.shape[0]
    products = []
    start: Size = 0
    for expert in range(static(weight.shape[0])):
        offset = offs.take(0, expert).item()
        check(offset >= start, "the offsets of the groups decrease")
        end = smaller(larger(offset, start), rows)
        products.append(matmul(input.narrow(0, start, end - start), weight.take(0, expert)))
        start = end
    rest = full([rows - start, weight.shape[2]], 0, input.dtype)
    return concat([*products, rest], 0).with_shape([rows, weight.shape[2]])


@lowers("aten._grouped_mm")
def grouped_mm(
    self: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: DType | None = None
) -> Tensor:
    if offs is None or (self.ndim, mat2.ndim) != (2, 3) or bias is not None:
        raise UnsupportedError("only a matrix, a stack of matrices and offs are supported, with no bias")
    return by_expert(self, mat2, offs).to(out_dtype or self.dtype)
