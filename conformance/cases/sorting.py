from functools import partial

import torch
from torch import inf, nan
from torch.export import Dim

from conformance.case import Case, bools, extremes, floats, ints

FIRST, BOTH = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
WITH_NAN = torch.tensor([[3, nan, 1, inf, -inf, 2], [nan, 5, 4, 0, 7, 6], [2, 1, 6, 4, 3, 5]])
EVERYTHING = {"return_inverse": True, "return_counts": True}
INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


def sorts(x):
    return x.sort(stable=True), x.sort(dim=0, descending=True, stable=True), x.argsort(stable=True), x.msort()


def medians(x):
    return x.median(1), x.nanmedian(1, True), x.median(), x.nanmedian()


def quantiles(x, q):
    return [f(x, q, 1, interpolation=way) for f in (torch.quantile, torch.nanquantile) for way in INTERPOLATIONS]


def searches(sequence, x):
    return torch.searchsorted(sequence, x), torch.bucketize(x, sequence, right=True, out_int32=True)


def segments(x, lengths):
    ways = ("sum", "mean", "prod", "max", "min")
    return [torch.segment_reduce(x, way, lengths=lengths, initial=first) for way in ways for first in (None, 2)]


CASES = [
    Case("sort", sorts, floats(3, 4), dynamic=[BOTH], also=[(extremes().repeat(2, 3),), (floats(2, 0),)]),
    Case("sort-is-stable", lambda x, b: (sorts(x), sorts(b)), ints(3, 40, low=0, high=3), bools(3, 5)),
    Case("sort-scalar", lambda x: (x.sort(), x.topk(1), x.kthvalue(1), x.median(0), x.mode()), floats()),
    Case("topk", lambda x: (x.topk(1), x.topk(3), x.topk(2, 0, False), x.kthvalue(2)), WITH_NAN),
    Case("topk-core", lambda x: x.topk(2, 0), floats(5, 3), pte=True),
    Case("topk-varying-k", lambda x: x.topk(x.shape[0] - 1), floats(5), dynamic=[FIRST], also=[(floats(9),)]),
    Case("topk-too-few", lambda x: x.topk(2), floats(5), dynamic=[FIRST], invalid=[(floats(1),)]),
    Case("median", medians, WITH_NAN, dynamic=[BOTH], also=[(floats(2, 5),)], invalid=[(floats(2, 0),)]),
    Case("median-ties", medians, ints(4, 8, low=0, high=3)),
    Case("median-of-nothing", torch.median, floats(3), dynamic=[FIRST], also=[(floats(0),)]),
    Case("quantile", quantiles, WITH_NAN, torch.tensor([0.3, 0.5]), invalid=[(WITH_NAN, torch.tensor([0.3, 1.5]))]),
    Case("quantile-whole", lambda x: (x.quantile(0.4), x.nanquantile(1.0, keepdim=True)), floats(3, 4).double()),
    Case(
        "mode", lambda x: (x.mode(), x.mode(0, True)), ints(5, 9, low=0, high=4), dynamic=[BOTH], also=[(ints(2, 1),)]
    ),
    Case(
        "search",
        searches,
        torch.tensor([-1, 0, 0, 1, 30.0]),
        extremes(),
        dynamic=[FIRST, FIRST],
        also=[(floats(0), floats(3)), (floats(1), floats(0))],
    ),
    Case("search-promotes", lambda s, x: (searches(s, x), torch.searchsorted(s, 1.5)), torch.arange(4), floats(2, 3)),
    Case(
        "search-with-sorter",
        lambda sequence, x, order: torch.searchsorted(sequence, x, side="right", sorter=order),
        torch.tensor([[3, 1, 2], [0, 9, 4]]),
        ints(2, 4),
        torch.tensor([[1, 2, 0], [0, 2, 1]]),
        invalid=[(ints(2, 3), ints(2, 4), torch.full((2, 3), 3))],
    ),
    Case("isin", lambda x, y: (torch.isin(x, y), torch.isin(x, 2, invert=True), torch.isin(2, y)), ints(3, 4), ints(6)),
    Case("isin-many", torch.isin, extremes(), extremes()[2:], dynamic=[None, FIRST], also=[(extremes(), floats(0))]),
    Case(
        "unique", partial(torch.unique, **EVERYTHING), ints(3, 5), dynamic=[BOTH], also=[(ints(1, 1),), (ints(0, 2),)]
    ),
    Case("unique-keeps-each-nan", partial(torch.unique, return_counts=True), WITH_NAN),
    Case("unique-slices", partial(torch.unique, dim=1, **EVERYTHING), ints(2, 12, low=0, high=2)),
    Case("unique-consecutive", partial(torch.unique_consecutive, **EVERYTHING), bools(3, 5)),
    Case("unique-consecutive-slices", partial(torch.unique_consecutive, dim=0, **EVERYTHING), bools(12, 2)),
    Case(
        "bincount",
        partial(torch.bincount, minlength=4),
        ints(9, low=0),
        dynamic=[FIRST],
        also=[(ints(0),)],
        invalid=[(torch.tensor([1, -1]),)],
    ),
    Case("unique-consecutive-columns", partial(torch.unique_consecutive, dim=-1), bools(2, 12)),
    Case("bincount-weighted", lambda x, w: (x.bincount(w), x.bincount(w.half())), ints(9, low=0).byte(), floats(9)),
    Case("histc", lambda x: x.histc(4), floats(20), also=[(torch.ones(20),)], invalid=[(floats(20) * inf,)]),
    Case("histc-in-range", lambda x: x.histc(4, -1, 1), extremes()),
    Case(
        "histogram",
        lambda x, w: (x.histogram(3), x.histogram(4, range=(-1, 1), weight=w, density=True)),
        floats(20),
        floats(20).abs(),
    ),
    Case("histogram-by-edges", torch.histogram, extremes(), torch.tensor([-2.5, 0, 1, 30])),
    Case("histogramdd", lambda x: torch.histogramdd(x, [2, 3], density=True), floats(20, 2)),
    Case(
        "segment-reduce",
        segments,
        WITH_NAN.T.contiguous(),
        torch.tensor([2, 0, 3, 1]),
        invalid=[(floats(6, 3), torch.tensor([2, 2, 2, 2])), (floats(6, 3), torch.tensor([7, -1, 0, 0]))],
    ),
    Case(
        "segment-offsets", lambda x, at: torch.segment_reduce(x, "sum", offsets=at), floats(6), torch.tensor([1, 3, 5])
    ),
]
