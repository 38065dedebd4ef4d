import torch
from torch.export import Dim

from conformance.case import Case, bools, extremes, floats, ints

CASES = [
    Case(
        "nonzero",
        lambda x: (x.nonzero(), torch.where(x), x.argwhere()),
        ints(3, 4, high=-7) + 8,
        also=[(ints(3, 4) * 0,)],
    ),
    Case("nonzero-nan-and-tiny", lambda x: (x.nonzero(), (x * 1e-300).nonzero()), extremes(torch.float64)),
    Case("nonzero-0d", lambda x: (x.nonzero(), x.nonzero(as_tuple=True)), floats(), also=[(torch.tensor(0.0),)]),
    Case(
        "nonzero-static",
        lambda x: (torch.nonzero_static(x, size=2), torch.nonzero_static(x, size=9, fill_value=7)),
        bools(2, 4),
    ),
    Case(
        "masked-select",
        torch.masked_select,
        floats(3, 4),
        bools(4),
        dynamic=[{0: Dim.DYNAMIC}, None],
        also=[(floats(0, 4), bools(4)), (floats(2, 4), torch.zeros(4).bool())],
    ),
    Case(
        "masked-scatter",
        torch.masked_scatter,
        floats(3, 2),
        torch.tensor([[True], [False], [True]]),
        floats(5),
        also=[(floats(3, 2), torch.zeros(3, 1).bool(), floats(5))],
        invalid=[(floats(3, 2), torch.ones(3, 1).bool(), floats(5))],
    ),
]
