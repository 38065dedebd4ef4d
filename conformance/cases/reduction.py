from functools import partial

import torch
import torch.nn.functional as F
from torch import inf, nan
from torch.export import Dim

from conformance.case import Case, bools, floats, ints

aten = torch.ops.aten
BOTH = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
SPECIAL = torch.tensor(
    [
        [1, 2, 3, -4, 0],
        [nan, 1, 2, 3, 4],
        [1, 2, nan, inf, nan],
        [-inf, -inf, -inf, -inf, -inf],
        [-inf, nan, -inf, -inf, -inf],
        [1, inf, -inf, 2, inf],
        [-inf, -200, -inf, -300, -inf],
    ]
)
LARGE = torch.tensor([[2**60 + 1, 3, 2**62 + 5], [2**63 - 1, 2**63 - 2, -7]])


def sums(x):
    return x.sum(), x.sum(1), x.sum(0, keepdim=True), x.prod(), x.prod(1), x.cumsum(1), x.cumprod(1)


def truths(x):
    return x.any(), x.all(), x.any(1), x.all(0, True), x.any(()), x.all((0, 1)), x.count_nonzero(1)


def extrema(x):
    return x.amax(1), x.amin(0, True), x.max(), x.min(), x.max(1), x.min(1, True), x.argmax(), x.argmin(0), x.aminmax()


def softmaxes(x):
    return x.softmax(1), x.softmax(0), x.log_softmax(-1), aten._safe_softmax(x, 1), x.logsumexp(1)


def moments(x):
    return x.mean(), x.mean(1), x.var(1), x.std(0, False, True), torch.var_mean(x, 1, correction=1.5), x.std()


def norms(x):
    return [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, 0.5, -1, inf, -inf)]


def of_scalar(x):
    along = (torch.sum, torch.prod, torch.amax, torch.max, torch.argmin, torch.softmax, torch.cumsum, torch.cummax)
    return [function(x, 0) for function in (*along, torch.any, torch.logsumexp, torch.mean, torch.norm)]


CASES = [
    Case("sums", sums, floats(3, 4), dynamic=BOTH, also=[(floats(1, 9),), (floats(2, 0),), (floats(0, 3),)]),
    Case(
        "sums-of-integers", sums, ints(3, 4), dynamic=BOTH, also=[(LARGE,), (ints(2, 0),), (ints(0, 3),), (ints(2, 1),)]
    ),
    Case("sums-are-exact", sums, LARGE),
    Case("sums-of-bools", sums, bools(3, 4)),
    Case("sums-of-halves", sums, floats(3, 4).bfloat16()),
    Case("sums-of-nothing", lambda x, n: (sums(x), sums(n), truths(x), x.logsumexp(1)), floats(2, 0), ints(2, 0)),
    Case(
        "sum-wraps", lambda x: (x.sum(dtype=torch.int32), x.sum(dtype=torch.int8)), torch.tensor([2**31 - 1, 5]).int()
    ),
    Case("sum-converts-first", lambda x: (x.sum(dtype=torch.int64), x.sum(0, dtype=torch.bool)), floats(4, 3, scale=3)),
    Case("sum-of-many", lambda x: (x.sum(), x.mean(), x.norm(1) > 0, x.cumsum(0)[-1]), torch.full((500_000,), 0.1)),
    Case("sum-to-size", lambda x: (x.sum_to_size(3, 1), x.sum_to_size(2, 3, 4)), ints(2, 3, 4, dtype=torch.int32)),
    Case("sums-skip-nan", lambda x: (x.nansum(1), x.nanmean(1), x.nanmean(0, True)), SPECIAL),
    Case("core", lambda x: (x.sum(1), x.mean((0, 2)), x.var(1), x.max(1), x.softmax(1)), floats(2, 3, 4), pte=True),
    Case("scalar", of_scalar, floats()),
    Case("truths", truths, bools(3, 4), dynamic=BOTH, also=[(bools(2, 0),), (bools(0, 2),)]),
    Case("truths-of-uint8", truths, ints(3, 4, low=0, high=3, dtype=torch.uint8)),
    Case("truths-of-nan", truths, SPECIAL),
    Case("extrema", extrema, floats(3, 4), dynamic=BOTH, also=[(SPECIAL,)], invalid=[(floats(2, 0),)]),
    Case("extrema-float64", extrema, SPECIAL.double()),
    Case("extrema-int64", extrema, LARGE),
    Case(
        "extrema-ties",
        lambda x, b: (extrema(x), b.amin(0), b.max(1), b.min(0)),
        ints(4, 9, low=0, high=3).short(),
        bools(3, 4),
    ),
    Case("amax-of-nothing", lambda x: x.amax(1), floats(2, 3), dynamic=BOTH, invalid=[(floats(2, 0),)]),
    Case("softmax", softmaxes, floats(3, 4), dynamic=BOTH, also=[(SPECIAL,), (floats(2, 0),)]),
    Case("softmax-float64", softmaxes, SPECIAL.double()),
    Case("softmax-dtype", lambda x: (x.softmax(0, torch.float32), x.log_softmax(0, torch.float64)), ints(5)),
    Case(
        "moments", moments, floats(3, 4), dynamic=BOTH, also=[(floats(5, 2) + 100,), (floats(3, 1),), (floats(2, 0),)]
    ),
    Case("moments-half", moments, floats(3, 40, scale=200).half()),
    Case(
        "running",
        lambda x: (x.cummax(1), x.cummin(1), x.logcumsumexp(1)),
        SPECIAL,
        dynamic=BOTH,
        also=[(floats(2, 1),)],
    ),
    Case("running-ties", lambda x: (x.cummax(0), x.cummin(1)), ints(9, 5, low=0, high=3)),
    Case(
        "diff",
        lambda x: (x.diff(2), x.diff(dim=0, prepend=x[:1] - 1), (x > 0).diff()),
        ints(3, 4),
        dynamic=BOTH,
        also=[(ints(2, 7),)],
    ),
    Case(
        "trapezoid",
        lambda y, x: (
            torch.trapezoid(y, x),
            torch.trapz(y, dx=0.5, dim=0),
            torch.cumulative_trapezoid(y, x),
            torch.cumulative_trapezoid(y, dx=3),
        ),
        ints(3, 4),
        ints(4),
    ),
    Case("gradient", lambda y: (torch.gradient(y), torch.gradient(y, spacing=0.5, dim=1, edge_order=2)), ints(3, 5)),
    Case(
        "gradient-at-coordinates",
        lambda y, x: [torch.gradient(y, spacing=[x], dim=0, edge_order=order) for order in (1, 2)],
        floats(4, 2),
        torch.tensor([0, 1, 1.5, 4]),
    ),
    Case("vector-norms", norms, floats(3, 4), dynamic=BOTH, also=[(SPECIAL,), (floats(2, 1),)]),
    Case(
        "matrix-norms",
        lambda x: [torch.linalg.matrix_norm(x, p, (2, 0)) for p in ("fro", 1, -1, inf, -inf)],
        floats(2, 3, 4),
    ),
    Case("spectral-norm", partial(torch.linalg.norm, ord=2), floats(3, 3)),
    Case("normalize", F.normalize, floats(3, 4), pte=True),
    Case("renorm", lambda x: x.renorm(2, 1, 2.0), floats(2, 5, 3)),
    Case(
        "weight-norm",
        lambda v, g: (torch._weight_norm(v, g), aten._weight_norm_interface(v, g)),
        floats(3, 4, 2),
        floats(3, 1, 1),
    ),
    Case("weight-norm-last", lambda v, g: torch._weight_norm(v, g, 2), floats(3, 4, 2), floats(1, 1, 2)),
]
