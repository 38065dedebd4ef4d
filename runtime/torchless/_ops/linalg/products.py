"""Products of vectors, matrices and tensors, beyond plain matrix multiplication."""

import functools
from collections.abc import Hashable, Sequence

from torchless._core.dtypes import INT64
from torchless._ops.linalg.einsum import Term, contract
from torchless._ops.linalg.matmul import matmul, scaled_sum
from torchless._ops.reduction.cumulative import cumprod
from torchless._ops.reduction.reductions import sum as total
from torchless._ops.support.arguments import axis_of
from torchless._ops.support.promotion import common
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, Tensor, arange, as_tensor, where


@lowers("aten.baddbmm", promote=common("self", "batch1", "batch2"))
def baddbmm(self: Tensor, batch1: Tensor, batch2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return scaled_sum(self, matmul(batch1, batch2), beta, alpha)


@lowers("aten.addbmm", promote=common("self", "batch1", "batch2"))
def addbmm(self: Tensor, batch1: Tensor, batch2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return scaled_sum(self, contract([Term(batch1, "bik"), Term(batch2, "bkj")], "ij"), beta, alpha)


@lowers("aten.addmv", promote=common("self", "mat", "vec"))
def addmv(self: Tensor, mat: Tensor, vec: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return scaled_sum(self, matmul(mat, vec), beta, alpha)


@lowers("aten.addr", promote=common("self", "vec1", "vec2"))
def addr(self: Tensor, vec1: Tensor, vec2: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return scaled_sum(self, outer(vec1, vec2), beta, alpha)


@lowers("aten.mv")
def mv(self: Tensor, vec: Tensor) -> Tensor:
    return matmul(self, vec)


@lowers("aten.dot")
def dot(self: Tensor, tensor: Tensor) -> Tensor:
    return matmul(self, tensor)


@lowers("aten.inner", "aten.vdot", promote=common("self", "other"))
def inner(self: Tensor, other: Tensor) -> Tensor:
    return tensordot(self, other, [-1], [-1]) if self.ndim and other.ndim else self * other


@lowers("aten.outer", "aten.ger", promote=common("self", "vec2"))
def outer(self: Tensor, vec2: Tensor) -> Tensor:
    return self.unsqueeze(1) * vec2


@lowers("aten.kron", promote=common("self", "other"))
def kron(self: Tensor, other: Tensor) -> Tensor:
    rank = max(self.ndim, other.ndim)
    left, right = ([*[1] * (rank - tensor.ndim), *tensor.shape] for tensor in (self, other))
    blocks = self.reshape([n for size in left for n in (size, 1)])
    within = other.reshape([n for size in right for n in (1, size)])
    return (blocks * within).reshape([m * n for m, n in zip(left, right, strict=True)])


@lowers("aten.tensordot", promote=common("self", "other"))
def tensordot(self: Tensor, other: Tensor, dims_self: Sequence[int], dims_other: Sequence[int]) -> Tensor:
    paired = {axis_of(b, other.ndim): axis_of(a, self.ndim) for a, b in zip(dims_self, dims_other, strict=True)}
    left = range(self.ndim)
    right = [paired.get(axis, self.ndim + axis) for axis in range(other.ndim)]
    output = [label for label in (*left, *right) if label not in paired.values()]
    return contract([Term(self, left), Term(other, right)], output).to(self.dtype)


@lowers("aten.linalg_vecdot", promote=common("x", "y"))
def vecdot(x: Tensor, y: Tensor, dim: int = -1) -> Tensor:
    return total(x * y, [dim], dtype=x.dtype)


@lowers("aten.linalg_cross", promote=common("self", "other"))
def linalg_cross(self: Tensor, other: Tensor, dim: int = -1) -> Tensor:
    ahead = as_tensor([1, 2, 0], INT64)
    behind = as_tensor([2, 0, 1], INT64)
    return self.take(dim, ahead) * other.take(dim, behind) - self.take(dim, behind) * other.take(dim, ahead)


@lowers("aten.cross")
def cross(self: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:  # PyTorch takes the first dimension of size 3. Export ensures that no varying size is 3.
        dim = self.shape.index(3)
    return linalg_cross(self, other, dim)


@lowers("aten.linalg_multi_dot", promote=common("tensors"))
def multi_dot(tensors: list[Tensor]) -> Tensor:
    return functools.reduce(matmul, tensors)


@lowers("aten.chain_matmul")
def chain_matmul(matrices: list[Tensor]) -> Tensor:
    return multi_dot(matrices)


@lowers("aten.bilinear", promote=common("input1", "input2", "weight", "bias"))
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    batch: list[Hashable] = [*range(input1.ndim - 1)]
    product = contract([Term(input1, [*batch, "i"]), Term(weight, "oij"), Term(input2, [*batch, "j"])], [*batch, "o"])
    return product if bias is None else product + bias


@lowers("aten._trilinear", promote=common("i1", "i2", "i3"))
def trilinear(
    i1: Tensor,
    i2: Tensor,
    i3: Tensor,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
    unroll_dim: int = 1,
) -> Tensor:
    rank = i1.ndim + len(expand1)

    def other_than(dims: Sequence[int]) -> list[int]:
        return sorted(set(range(rank)) - {axis_of(dim, rank) for dim in dims})

    terms = [Term(i1, other_than(expand1)), Term(i2, other_than(expand2)), Term(i3, other_than(expand3))]
    return contract(terms, other_than(sumdim))


@lowers("aten.linalg_vander")
def linalg_vander(x: Tensor, N: Size | None = None) -> Tensor:
    return vander(x if x.ndim else x.unsqueeze(0), N, increasing=True)


@lowers("aten.vander")
def vander(x: Tensor, N: Size | None = None, increasing: bool = False) -> Tensor:
    count = x.shape[-1] if N is None else N
    powers = cumprod(where(arange(count).eq(0), 1, x.unsqueeze(-1)), -1)
    return powers if increasing else powers.take(-1, arange(count, count - 1, -1))
