"""Signs of eigenvectors and singular vectors are LAPACK's own choice, so those are compared by what they rebuild."""

import torch
from torch import linalg
from torch.export import Dim

from conformance.case import Case, floats, ints
from conformance.cases.complex import numbers

ANY = Dim.DYNAMIC
aten = torch.ops.aten


def regular(*shape, make=floats):
    """Well conditioned, and with its large elements off the diagonal, so that it needs pivoting."""
    return make(*shape) + 4 * torch.eye(shape[-1]).flip(0)


def definite(*shape, make=floats):
    matrix = make(*shape)
    return matrix @ matrix.mH + torch.eye(shape[-1])


def with_both(name, function, *shapes, first=regular):
    """A row for real numbers and one for complex ones. The first input is made by `first`."""
    return [
        Case(f"{name}-{make.__name__}", function, first(*shapes[0], make=make), *(make(*shape) for shape in shapes[1:]))
        for make in (floats, numbers)
    ]


def anything(*shape, make):
    return make(*shape)


def lu(a, b):
    packed, pivots = linalg.lu_factor(a)
    solutions = linalg.lu_solve(packed, pivots, b, adjoint=True), torch.lu_solve(b, packed, pivots)
    others = tuple(linalg.lu_factor_ex(a)), aten._lu_with_info(a), tuple(linalg.lu(a))
    return solutions, others, tuple(torch.lu_unpack(packed, pivots))


def qr(a, b):
    reflectors, factors = torch.geqrf(a)
    products = linalg.householder_product(reflectors, factors), torch.orgqr(reflectors, factors)
    return tuple(linalg.qr(a, "complete")), tuple(torch.qr(a)), products, torch.ormqr(reflectors, factors, b)


def cholesky(a, b):
    lower = linalg.cholesky(a)
    solutions = torch.cholesky_solve(b, lower), aten._cholesky_solve_helper(b, lower, False)
    return tuple(linalg.cholesky_ex(a, upper=True)), aten.cholesky(a), torch.cholesky_inverse(lower), solutions


def svd(a):
    left, values, right = linalg.svd(a, full_matrices=False)
    whole = aten._linalg_svd(a, True)[0]
    return values, left * values[..., None, :] @ right, whole @ whole.mH, linalg.svdvals(a), torch.svd(a)[1]


def eigh(a):
    values, vectors = linalg.eigh(a)
    return values, vectors * values[..., None, :] @ vectors.mH, linalg.eigvalsh(a, "U"), aten._linalg_eigh(a)[0]


def ranks(a):
    cut = torch.tensor(1e-3)
    inverses = linalg.pinv(a), linalg.pinv(a, rtol=1e-3), linalg.pinv(a, rtol=cut), linalg.pinv(a, cut)
    counts = linalg.matrix_rank(a, atol=1e-3), linalg.matrix_rank(a, atol=cut), linalg.matrix_rank(a, cut)
    return inverses, counts, aten.linalg_pinv(a, 1e-3), torch.pinverse(a, 1e-3), aten.linalg_matrix_rank(a, 1e-3)


def norms(a):
    by_order = [linalg.matrix_norm(a, order) for order in ("fro", "nuc", 1, -2, torch.inf)]
    nuclear = aten.nuclear_norm(a), aten.nuclear_norm.dim(a, [1, 0])
    return by_order, nuclear, linalg.norm(a, 2), linalg.norm(a, "nuc"), linalg.cond(a), linalg.cond(a, "fro")


def checked_inverse(a):
    inverse, info = linalg.inv_ex(a)
    aten._linalg_check_errors(info, "inv", is_matrix=True)
    return inverse


SINGULAR = torch.tensor([[1.0, 2.0], [2.0, 4.0]])

CASES = [
    *with_both("inverse", lambda a: (linalg.inv(a), aten.inverse(a), tuple(linalg.inv_ex(a))), (2, 4, 4)),
    *with_both(
        "solve",
        lambda a, b: (linalg.solve(a, b), linalg.solve_ex(a, b.mT, left=False)[0], aten._linalg_solve_ex(a, b)[0]),
        (2, 3, 3),
        (3, 5),
    ),
    *with_both(
        "determinant",
        lambda a: (linalg.det(a), aten.det(a), aten._linalg_det(a)[0], tuple(linalg.slogdet(a)), aten.slogdet(a)),
        (2, 4, 4),
    ),
    *with_both("logdet", lambda a: (a.logdet(), aten._linalg_slogdet(a)[:2]), (3, 3), first=definite),
    *with_both("lu", lu, (2, 4, 4), (2, 4, 2)),
    *with_both("qr", qr, (2, 5, 3), (2, 5, 2), first=anything),
    *with_both("cholesky", cholesky, (2, 4, 4), (2, 4, 2), first=definite),
    *with_both("svd-tall", svd, (2, 5, 3), first=anything),
    *with_both("svd-wide", svd, (2, 4), first=anything),
    *with_both("eigh", eigh, (2, 4, 4), first=definite),
    *with_both("norms", norms, (3, 3)),
    *with_both(
        "triangular",
        lambda a, b: (linalg.solve_triangular(a, b, upper=True), torch.triangular_solve(b, a, False, True)[0]),
        (3, 3),
        (2, 3, 2),
        first=definite,
    ),
    *with_both(
        "powers",
        lambda a: (
            linalg.matrix_exp(a / 4),
            aten.matrix_exp(a / 9),
            linalg.matrix_power(a, -3),
            aten.matrix_power(a, 2),
        ),
        (2, 3, 3),
    ),
    Case("short-of-rank", ranks, (ints(4, 2) @ ints(2, 3)).float()),
    Case(
        "tensors",
        lambda a, b: (linalg.tensorinv(a, 1), linalg.tensorsolve(a, b)),
        regular(6, 6).reshape(6, 2, 3),
        floats(6),
    ),
    Case("any-size", linalg.inv, regular(2, 3, 3), dynamic=[{0: ANY, 1: ANY, 2: ANY}], also=[(regular(4, 6, 6),)]),
    Case("singular-inverse", linalg.inv, regular(2, 2), invalid=[(SINGULAR,)]),
    Case("singular-checked", checked_inverse, regular(2, 2), invalid=[(SINGULAR,)]),
    Case("singular-solve", linalg.solve, regular(2, 2), floats(2), invalid=[(SINGULAR, floats(2))]),
    Case("singular-determinant", linalg.det, SINGULAR),
    Case("not-definite", linalg.cholesky, definite(2, 2), invalid=[(-definite(2, 2),)]),
]
