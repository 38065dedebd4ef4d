import torch
from torch.export import Dim

from conformance.case import Case, bools, extremes, floats, ints

aten = torch.ops.aten

INDEX = torch.tensor([[0, 2, 0], [1, 1, 1]])
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def every_reduction(x, index, src, reductions=REDUCTIONS):
    return [x.scatter_reduce(-1, index, src, name, include_self=own) for name in reductions for own in (True, False)]


CASES = [
    Case(
        "scatter",
        lambda x, i, src: (
            x.scatter(1, i, src),
            x.scatter(1, i, 2.5),
            x.scatter(1, i, 3, reduce="multiply"),
            x.scatter_add(0, i, src),
        ),
        floats(3, 4),
        INDEX,
        floats(3, 5),
        invalid=[(floats(3, 4), INDEX - 1, floats(3, 5)), (floats(3, 4), INDEX + 1, floats(3, 5))],
        pte=True,
    ),
    Case("float", every_reduction, floats(3, 4), INDEX, floats(2, 3)),
    Case("half", every_reduction, floats(3, 4).half(), INDEX, floats(2, 3).half()),
    Case("int8", every_reduction, ints(3, 4, dtype=torch.int8), INDEX, ints(2, 3, dtype=torch.int8) * 13),
    Case("int64-is-exact", every_reduction, ints(3, 4) + 2**60, INDEX, ints(2, 3) - 2**60),
    Case("bool", lambda *xs: every_reduction(*xs, ("sum", "prod", "amax", "amin")), bools(3, 4), INDEX, bools(2, 3)),
    Case(
        "nan",
        every_reduction,
        extremes(),
        torch.tensor([13, 1, 1, 12, 4, 0, 0, 2, 2, 11, 3, 3, 5, 5]),
        extremes().flip(0),
    ),
    Case("0d", every_reduction, floats(), torch.tensor(0), floats()),
    Case(
        "slices",
        lambda x, i, src: (
            x.index_add(0, i, src, alpha=-2),
            aten.index_reduce(x, 0, i, src, "mean", include_self=False),
        ),
        floats(3, 2),
        torch.tensor([2, 0, 2]),
        floats(3, 2),
        dynamic=[{0: Dim.DYNAMIC}] * 3,
        also=[(floats(4, 2), torch.tensor([3]), floats(1, 2)), (floats(4, 2), ints(0), floats(0, 2))],
        invalid=[(floats(3, 2), torch.tensor([2, -1]), floats(2, 2))],
    ),
]
