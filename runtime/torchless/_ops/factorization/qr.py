"""Householder's QR factorisation. The signs are LAPACK's, so the factors are PyTorch's."""

from torchless._core.dtypes import FLOAT64
from torchless._core.errors import InvalidProgramError
from torchless._ops.factorization.matrices import (
    column,
    column_numbers,
    identity,
    iterate,
    largest,
    require_same,
    row,
    row_numbers,
    upper_triangle,
    widened,
)
from torchless._ops.support.numbers import (
    N,
    adjoint,
    choose,
    conj,
    in_precision,
    like,
    magnitude,
    masked,
    product,
    real,
    squared_magnitude,
    total,
)
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, arange, full, op, smaller, where


def reflectors(matrix: N) -> tuple[N, N]:
    """R with the reflectors' vectors below its diagonal, and their factors."""
    steps = smaller(*matrix.shape[-2:])
    rows = row_numbers(matrix)
    columns = column_numbers(matrix)

    def reflect(index: Tensor, packed: N, factors: N) -> list[N]:
        values = column(packed, index)
        head = row(values, index)
        length = _length(masked(values, rows >= index))
        new_head = where(real(head) < 0, length, -length)
        left_over = values - like(masked(real(values), rows.eq(index)), values)
        is_needed = _length(masked(left_over, rows >= index)).ne(0)
        factor = masked((-head + new_head) / new_head, is_needed)
        tail = masked(values / (head - new_head), (rows > index) & is_needed)
        vector = tail + rows.eq(index).to(FLOAT64)
        packed = packed - vector * conj(factor) * masked(product(adjoint(vector), packed), columns > index)
        stored = choose(rows.eq(index), like(new_head, tail), tail)
        packed = choose(columns.eq(index) & (rows >= index) & is_needed, stored, packed)
        return [packed, choose(arange(steps).eq(index), factor.squeeze(-1), factors)]

    packed, factors = iterate(steps, [matrix, like(full([*matrix.shape[:-2], steps], 0, FLOAT64), matrix)], reflect)
    return packed, factors


def _length(values: N) -> Tensor:
    """The norm of a column, which is scaled first so that no square overflows or vanishes."""
    peak = largest(magnitude(values), [-2])
    return peak * op.Sqrt(total(squared_magnitude(values / where(peak.eq(0), 1, peak)), -2, keepdim=True))


def reflected(packed: N, factors: N, other: N, is_adjoint: bool = False) -> N:
    """Q, or its adjoint, times `other`."""
    steps = factors.shape[-1]
    rows = row_numbers(packed)

    def reflect(step: Tensor, result: N) -> list[N]:
        index = step if is_adjoint else (steps - 1) - step
        vector = masked(column(packed, index), rows > index) + rows.eq(index).to(FLOAT64)
        factor = column(factors.unsqueeze(-2), index)
        return [result - vector * (conj(factor) if is_adjoint else factor) * product(adjoint(vector), result)]

    result: N = iterate(steps, [other], reflect)[0]
    return result


def orthonormal(packed: N, factors: N, count: Size) -> N:
    """The first `count` columns of Q."""
    return reflected(packed, factors, identity(packed.shape[-2], count, packed))


@lowers("aten.geqrf", takes_complex=True)
def geqrf(self: N) -> list[N]:
    return [in_precision(result, self.dtype) for result in reflectors(widened(self))]


@lowers("aten.linalg_qr", takes_complex=True)
def linalg_qr(A: N, mode: str = "reduced") -> list[N]:
    if mode not in ("reduced", "complete", "r"):
        raise InvalidProgramError(f"there is no mode {mode!r}")
    packed, factors = reflectors(widened(A))
    count = A.shape[-2] if mode == "complete" else factors.shape[-1]
    q = like(full([0], 0, FLOAT64), packed) if mode == "r" else orthonormal(packed, factors, count)
    return [in_precision(result, A.dtype) for result in (q, upper_triangle(packed.narrow(-2, 0, count)))]


@lowers("aten.qr", takes_complex=True)
def qr(self: N, some: bool = True) -> list[N]:
    return linalg_qr(self, "reduced" if some else "complete")


@lowers("aten.linalg_householder_product", takes_complex=True)
def householder_product(input: N, tau: N) -> N:
    return in_precision(orthonormal(widened(input), in_precision(tau, FLOAT64), input.shape[-1]), input.dtype)


@lowers("aten.orgqr", takes_complex=True)
def orgqr(self: N, input2: N) -> N:
    return householder_product(self, input2)


@lowers("aten.ormqr", takes_complex=True)
def ormqr(self: N, input2: N, input3: N, left: bool = True, transpose: bool = False) -> N:
    if not left:
        return adjoint(ormqr(self, input2, adjoint(input3), True, not transpose))
    require_same(self.shape[-2], input3.shape[-2], "the reflectors and the matrix do not fit")
    return in_precision(reflected(widened(self), in_precision(input2, FLOAT64), widened(input3), transpose), self.dtype)
