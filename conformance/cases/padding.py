import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, floats, ints

MODES = ("constant", "reflect", "replicate", "circular")
IMAGE = [{0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}]

CASES = [
    Case(
        "modes",
        lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in MODES],
        floats(2, 2, 5, 6),
        dynamic=IMAGE,
        also=[(floats(1, 2, 7, 4),)],
    ),
    Case("negative", lambda x: [F.pad(x, (-1, 2, 3, -2), mode) for mode in MODES], floats(1, 2, 5, 4)),
    Case("3d-int16", lambda x: [F.pad(x, (1, 2) * 3, mode) for mode in MODES], ints(1, 1, 3, 3, 3, dtype=torch.int16)),
    Case("values", lambda x: (F.pad(x, (1, 1), value=-torch.inf), F.pad(x > 0, (0, 1), value=1)), floats(2, 3)),
    Case("large-integer", lambda x: torch.constant_pad_nd(x, (1, 0), 2**60 + 1), ints(2)),
    Case("empty", lambda x: (F.pad(x, (1, 1, 1, 0), value=2), F.pad(x, (-3, 1, 1, 0))), floats(0, 3)),
    Case(
        "to-a-multiple",
        lambda x: F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4), value=1),
        floats(2, 2, 5, 6),
        dynamic=IMAGE,
        also=[(floats(1, 2, 7, 9),)],
    ),
    Case(
        "amount-of-either-sign",
        lambda x, n: F.pad(x, (0, n.shape[0] - 5, 1, 0), value=1),
        floats(2, 3),
        floats(7),
        dynamic=[None, {0: Dim.AUTO}],
        also=[(floats(2, 3), floats(9)), (floats(2, 3), floats(4))],
    ),
    Case("zeros-then-max-pool", lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 2), -floats(1, 2, 4, 4).abs()),
    Case(
        "zeros-then-avg-pool", lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 1, 1, False, False), floats(1, 2, 4, 4)
    ),
]
