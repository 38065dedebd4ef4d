import torch
from torch.export import Dim

from conformance.case import Case, extremes, floats, ints

BOTH = [{0: Dim.AUTO, 1: Dim.AUTO}]

CASES = [
    Case(
        "diagonal",
        lambda x: (x.diagonal(), x.diagonal(1, -1, 0), x.diagonal(-1), torch.linalg.diagonal(x), x.diagonal(9, 2, 1)),
        floats(4, 5, 3),
        dynamic=BOTH,
        also=[(floats(4, 6, 3),)],
    ),
    Case("diagonal-scatter", lambda x, y: x.diagonal_scatter(y, -1, 2, 0), floats(3, 2, 4), floats(2, 3)),
    Case("embed", lambda x: (x.diag_embed(1, 2, 0), x.diagflat(-1), x[0].diag(2), x.diag(-1)), floats(2, 3)),
    Case("embed-keeps-nan-on-the-diagonal", torch.diag_embed, extremes()),
    Case("fill", lambda x: [x.clone().fill_diagonal_(2, wrap) for wrap in (False, True)], floats(7, 3)),
    Case(
        "fill-wide-and-cube",
        lambda x: (x.clone().fill_diagonal_(2), x[0, :2].clone().fill_diagonal_(1, True)),
        ints(3, 3, 3),
    ),
    Case("trace", lambda x, y: (x.trace(), y.trace()), ints(3, 4, dtype=torch.int8) * 14, ints(2, 2) + 2**60),
    Case(
        "triangles",
        lambda x: (x.tril(), x.triu(1), (x > 0).tril(-1), x.triu(x.shape[1] - x.shape[0])),
        floats(3, 4),
        dynamic=BOTH,
        also=[(floats(5, 2),), (floats(0, 2),)],
    ),
    Case("indices", lambda x: (torch.tril_indices(3, 4, -1) + x, torch.triu_indices(4, 3, dtype=torch.int32)), ints()),
]
