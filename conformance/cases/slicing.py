import torch
from torch.export import Dim

from conformance.case import Case, floats

ROWS = [{0: Dim.AUTO}]
TABLE = floats(16, 2)


def window(position):
    start = position.item()
    torch._check(start >= 0)
    torch._check(start + 3 <= 16)
    return TABLE[start : start + 3], TABLE.narrow(0, start, 3), TABLE[start]


CASES = [
    Case("slice-clamps", lambda x: (x[-9:9], x[3:1], x[7:], x[:-9], x[1::3], x[-4:-1:2]), floats(5, 2), pte=True),
    Case(
        "slice-varying",
        lambda x: [part.flatten() for part in (x[1:], x[:-1], x[-2:], x[:2], x[1::2], x[x.shape[0] // 2 :], x[-2:-1])],
        floats(6, 2),
        dynamic=ROWS,
        also=[(floats(9, 2),), (floats(5, 2),)],
    ),
    Case(
        "slice-shorter-than-export-assumes",
        lambda x: (x[:2].flip(0), x[1:].flip(0), torch.cat([x[-2:], x[:-1]])),
        floats(6, 2),
        dynamic=ROWS,
        also=[(floats(1, 2),), (floats(0, 2),)],
    ),
    Case("slice-to-a-size", lambda x: x + TABLE[: x.shape[0]], floats(4, 2), dynamic=ROWS, also=[(floats(16, 2),)]),
    Case("slice-from-data", window, torch.tensor(2), also=[(torch.tensor(13),)], invalid=[(torch.tensor(14),)]),
    Case(
        "unchecked-position-from-data",
        lambda x, i: (x[i.item()], x[:, i.item() :], x[: i.item()], x[i.item() : i.item() + 2]),
        floats(5, 4),
        torch.tensor(1),
        also=[(floats(5, 4), torch.tensor(position)) for position in (-5, -2, 0, 4)],
        invalid=[(floats(5, 4), torch.tensor(position)) for position in (-6, 5)],
    ),
    Case(
        "select",
        lambda x: (x[0], x[-1], x[:, -2], x[x.shape[0] // 2]),
        floats(4, 2),
        dynamic=ROWS,
        also=[(floats(1, 2),)],
        invalid=[(floats(0, 2),)],
    ),
    Case("narrow", lambda x: (x.narrow(0, -3, 2), x.narrow_copy(1, 2, 0)), floats(4, 2), dynamic=ROWS),
    Case(
        "unfold",
        lambda x: (x.unfold(0, 3, 2), x.unfold(0, 2, 2), x.unfold(-1, 1, 3), x[0, 0].unfold(0, 1, 1)),
        floats(9, 2),
        dynamic=ROWS,
        also=[(floats(12, 2),)],
    ),
    Case(
        "as-strided",
        lambda x: (x.as_strided((2, 3), (1, 2), 1), x[1:].as_strided((2, 2), (2, 1)), x.T.as_strided((3,), (0,), 5)),
        floats(3, 4),
    ),
]
