import torch
from torch.export import Dim

from conformance.case import Case, bools, floats, ints

aten = torch.ops.aten

CASES = [
    Case("cat-promotes", lambda *xs: torch.cat(xs, -1), ints(2, 1), floats(2, 3).half(), bools(2, 2)),
    Case("cat-legacy-empty", lambda *xs: torch.cat(xs, -2), floats(0).double(), floats(2, 3), floats(0, 3)),
    Case(
        "cat-varying",
        lambda x, y: (torch.cat([x, y]), torch.stack([x, x], -1)),
        floats(2, 3),
        floats(4, 3),
        dynamic=[{0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}],
        also=[(floats(0, 3), floats(1, 3))],
    ),
    Case(
        "stacks",
        lambda *xs: [join(xs) for join in (torch.stack, torch.hstack, torch.vstack, torch.dstack, torch.column_stack)],
        floats(3),
        ints(3),
    ),
    Case("chunk-cat", lambda *xs: torch._chunk_cat(xs, 1, 3), floats(2, 4, 2), floats(2, 3)),
    Case("block-diag", torch.block_diag, floats(2, 3), ints(2), floats(), floats(0, 2), floats(1, 0)),
    Case("cartesian-prod", lambda x, y: (torch.cartesian_prod(x, y, x), torch.cartesian_prod(x)), ints(2), ints(3)),
    Case("combinations", lambda x: (torch.combinations(x, 1), torch.combinations(x, 0)), floats(4)),
    Case(
        "pad-sequence",
        lambda *xs: (aten.pad_sequence(xs), aten.pad_sequence(xs, True, 2.0, "left")),
        floats(2, 3),
        floats(4, 3),
    ),
]
