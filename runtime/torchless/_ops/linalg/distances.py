"""Distances and similarities between vectors."""

from torchless._core.dtypes import FLOAT32
from torchless._ops.linalg.matmul import matmul
from torchless._ops.pointwise.arithmetic import sub
from torchless._ops.reduction.reductions import sum as total
from torchless._ops.reduction.vector_norms import vector_norm
from torchless._ops.support.promotion import common
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, arange, branch, broadcast_shapes, larger, op

_MOST_ROWS_COMPARED_DIRECTLY = 25
_ALWAYS_MULTIPLY = 1
_NEVER_MULTIPLY = 2


def as_float(tensor: Tensor) -> Tensor:
    """What an integer tensor becomes when it meets a Python float."""
    return tensor if tensor.is_float else tensor.to(FLOAT32)


@lowers("aten.dist", promote=common("self", "other"))
def dist(self: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return vector_norm(self - other, p)


@lowers("aten.pairwise_distance")
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return vector_norm(as_float(sub(x1, x2)) + eps, p, [-1], keepdim)


@lowers("aten.pdist", "aten._pdist_forward", promote=common("self"))
def pdist(self: Tensor, p: float = 2.0) -> Tensor:
    rows = self.shape[0]
    pairs = op.NonZero(arange(rows).unsqueeze(1) < arange(rows), shape=[2, rows * (rows - 1) // 2])
    return _lengths(self.take(0, pairs.take(0, 0)) - self.take(0, pairs.take(0, 1)), p)


@lowers("aten.cdist", "aten._cdist_forward", promote=common("x1", "x2"))
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    def directly() -> Tensor:
        return _lengths(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)

    if p != 2 or compute_mode == _NEVER_MULTIPLY:
        return directly()
    use_product = compute_mode == _ALWAYS_MULTIPLY or larger(x1.shape[-2], x2.shape[-2]) > _MOST_ROWS_COMPARED_DIRECTLY
    if isinstance(use_product, Tensor):
        return branch(use_product, lambda: [euclidean_dist(x1, x2)], lambda: [directly()])[0]
    return euclidean_dist(x1, x2) if use_product else directly()


@lowers("aten._euclidean_dist", promote=common("x1", "x2"))
def euclidean_dist(x1: Tensor, x2: Tensor) -> Tensor:
    """Computes the distances by a matrix product, which is fast but loses precision between close points."""
    squares = total(x1 * x1, [-1]).unsqueeze(-1) + total(x2 * x2, [-1]).unsqueeze(-2)
    return op.Sqrt(op.Max(matmul(x1 * -2, x2.transpose(-1, -2)) + squares, 0))


@lowers("aten.cosine_similarity", promote=common("x1", "x2"))
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = broadcast_shapes(x1.shape, x2.shape)

    def unit(x: Tensor) -> Tensor:
        sizes = [*[1] * (len(shape) - x.ndim), *x.shape]
        if shape:  # broadcasting along `dim` changes the norm; along the others it can wait
            sizes[dim] = shape[dim]
        x = x.expand(sizes)
        return x / op.Max(vector_norm(x, 2, [dim], True), eps)

    return total(unit(x1) * unit(x2), [dim])


def _lengths(vectors: Tensor, p: float) -> Tensor:
    """The norm of each vector. An empty vector gives 0, even for the infinity norm, which would reject it."""
    return total(vectors, [-1]) if vectors.shape[-1] == 0 else vector_norm(vectors, p, [-1])
