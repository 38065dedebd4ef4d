from functools import partial

import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, bools, floats, ints

ANY = Dim.DYNAMIC
WEIGHT = floats(4, 30, 12)


def einsum(equation, *shapes, make=floats):
    return Case(f"einsum-{equation}", partial(torch.einsum, equation), *(make(*shape) for shape in shapes))


def attend(query, key):
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key)
    return torch.einsum("bqhd,hed->bqe", torch.einsum("bhqk,bkhd->bqhd", scores, key), WEIGHT) / 100


CASES = [
    einsum("ij,jk->ki", (2, 3), (3, 4)),
    einsum("bA,Ca", (2, 3), (4, 5)),
    einsum("ii", (3, 3)),
    einsum("ijii->ji", (3, 2, 3, 3)),
    einsum("...ij, ...jk", (5, 1, 2, 3), (4, 3, 2)),
    einsum("i...j->j", (2, 3, 4, 5)),
    einsum("i...,i...->...i", (2, 3, 1), (1, 4)),
    einsum("ij,jk->ik", (2, 1), (3, 4)),
    einsum("ij,kl->li", (2, 3), (4, 5)),
    einsum("bn,anm,bm->ba", (2, 5), (3, 5, 4), (2, 4)),
    einsum("i,i,i,->", (3,), (3,), (3,), ()),
    einsum("ab,bc->ac", (2, 0), (0, 3)),
    einsum("ij->i", (2, 3), make=partial(ints, dtype=torch.int32)),
    einsum("ij,kj", (2, 3), (4, 3), make=partial(ints, low=2**28, high=2**29)),
    Case(
        "einsum-path",
        lambda *operands: torch.ops.aten.einsum("ab,bc,cd,de->ea", operands, path=[1, 2, 0, 2, 0, 1]),
        *(floats(n, n + 1) for n in range(2, 6)),
    ),
    Case(
        "einsum-dynamic",
        attend,
        floats(2, 3, 4, 12),
        floats(2, 5, 4, 12),
        dynamic=[{0: ANY, 1: ANY}] * 2,
        also=[(floats(1, 1, 4, 12), floats(1, 7, 4, 12)), (floats(0, 2, 4, 12), floats(0, 2, 4, 12))],
    ),
    Case(
        "batched-sums",
        lambda x, a, b: (torch.baddbmm(x, a, b), torch.baddbmm(x, a, b, beta=0.5, alpha=2), torch.addbmm(x, a, b)),
        floats(4),
        floats(2, 3, 5),
        floats(2, 5, 4),
        pte=True,
    ),
    Case(
        "beta-0-ignores-nan",
        lambda x, a: (x.baddbmm(a, a, beta=0), x.addmv(a[0], a[0, 0], beta=0), x.addr(a[0, 0], a[0, 1], beta=0)),
        torch.full((3,), torch.nan),
        floats(2, 3, 3),
    ),
    Case("addr-bool", torch.addr, bools(3, 4), bools(3), bools(4)),
    Case("outer-promotes", torch.outer, ints(3), floats(4).half()),
    Case(
        "vectors",
        lambda m, v: (m.mv(v), v.dot(v), v.vdot(v), m.inner(m), m.inner(v[0]), torch.linalg.vecdot(m, v)),
        floats(2, 3),
        floats(3),
    ),
    Case("kron", torch.kron, ints(2, 3), ints(2, 2, 2)),
    Case("tensordot", partial(torch.tensordot, dims=([2, 0], [0, -1])), floats(2, 3, 4), floats(4, 5, 2)),
    Case("cross", lambda a, b: (torch.cross(a, b), torch.linalg.cross(a, b[:1])), floats(2, 3, 3), floats(2, 3, 3)),
    Case("multi-dot", lambda *chain: torch.linalg.multi_dot(chain), floats(2), floats(2, 3), floats(3, 4), floats(4)),
    Case("matrix-power", lambda x: [torch.linalg.matrix_power(x, n) for n in (0, 1, 2, 7)], ints(2, 3, 3)),
    Case("matrix-power-negative", partial(torch.matrix_power, n=-1), floats(3, 3)),
    Case("bilinear", F.bilinear, floats(2, 6, 3), floats(2, 6, 4), floats(5, 3, 4), floats(5), pte=True),
    Case("vander", lambda x: (torch.vander(x), torch.linalg.vander(x, N=20)), ints(4, dtype=torch.int8)),
]
