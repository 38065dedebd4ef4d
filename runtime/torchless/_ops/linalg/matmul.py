"""Matrix multiplication: `matmul`, `mm`, `addmm` and `linear`."""

from torchless._core.dtypes import FLOAT32, INT8, INT32, UINT8
from torchless._ops.support.promotion import common
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Tensor, as_tensor, op
from torchless._trace import matmul as batched_product


@lowers("aten.matmul", "aten.linalg_matmul", promote=common("self", "other"))
def matmul(self: Tensor, other: Tensor) -> Tensor:
    if other.ndim == 1:
        return matmul(self, other.unsqueeze(-1)).squeeze(-1)
    if self.ndim == 1:
        return matmul(self.unsqueeze(0), other).squeeze(-2)
    if _is_stored_transposed(other) and self.dtype == FLOAT32:
        return _gemm(self, other.transpose(0, 1), None)
    return batched_product(self, other)


@lowers("aten.mm", "aten.bmm")
def mm(self: Tensor, mat2: Tensor) -> Tensor:
    return matmul(self, mat2)


@lowers("aten.linear", promote=common("input", "weight", "bias"))
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        weight.ndim == 2
        and input.is_float
        and bias is not None
        and bias.shape == weight.shape[:1]
        and weight.numel != 0
    ):
        return _gemm(input, weight, bias)
    product = matmul(input, weight.transpose(0, -1))
    return product if bias is None else product + bias


@lowers("aten.addmm", promote=common("self", "mat1", "mat2"))
def addmm(self: Tensor, mat1: Tensor, mat2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    if beta == 1 and alpha == 1:
        return linear(mat1, mat2.transpose(0, 1), self)
    return scaled_sum(self, matmul(mat1, mat2), beta, alpha)


@lowers("aten._int_mm")
def int_mm(self: Tensor, mat2: Tensor) -> Tensor:
    return op.MatMulInteger(self, mat2) if self.dtype in (INT8, UINT8) else matmul(self.to(INT32), mat2.to(INT32))


def scaled_sum(self: Tensor, product: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    """`beta * self + alpha * product` as BLAS has it: with a `beta` of 0, even NaN in `self` is ignored."""
    dtype = product.dtype
    scaled = product if alpha == 1 else product * as_tensor(alpha, dtype)
    if beta == 0:
        return scaled
    return scaled + (self if beta == 1 else self * as_tensor(beta, dtype))


def _is_stored_transposed(matrix: Tensor) -> bool:
    return matrix.ndim == 2 and matrix.data is not None and matrix.data.size > 0 and not matrix.data.flags.c_contiguous


def _gemm(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`input @ weight.T + bias`, reading a constant weight in the order that its file has it."""
    rows = input.reshape([-1, weight.shape[1]]) if input.ndim != 2 else input
    if _is_stored_transposed(weight):
        product = op.Gemm(rows, weight.transpose(0, 1), bias)
    else:
        product = op.Gemm(rows, weight, bias, transB=True)
    return product.reshape([*input.shape[:-1], weight.shape[0]])
