import torch
from torch.export import Dim

from conformance.case import Case, floats, ints

ANY = Dim.DYNAMIC


def filled(x):
    rows, columns = x.shape
    return (
        torch.zeros(rows, 2),
        torch.ones(rows + 1, columns, dtype=torch.bool),
        torch.full((columns,), rows),
        torch.full((rows,), columns / 2),
        torch.full_like(x, 2.7, dtype=torch.int8),
        torch.ones_like(x),
        x.new_zeros(columns * 2),
        x.new_full((rows,), -torch.inf),
        torch.eye(rows, columns),
        torch.scalar_tensor(rows),
    )


def ranges(x):
    n = x.shape[0]
    return (
        torch.arange(n),
        torch.arange(n, 3 * n + 1, 2, dtype=torch.int32),
        torch.arange(n, -1, -3),
        torch.arange(0, 20, n),
        torch.arange(0, n, 0.5),
        torch.arange(n, dtype=torch.bfloat16),
    )


def windows(x):
    kinds = (torch.hann_window, torch.hamming_window, torch.bartlett_window, torch.blackman_window, torch.kaiser_window)
    return (
        *(window for kind in kinds for window in (kind(8), kind(7, False), kind(1), kind(0))),
        torch.hamming_window(6, True, 0.6),
        torch.hamming_window(6, False, 0.6, 0.3, dtype=torch.float64),
        torch.kaiser_window(6, True, 3.5),
    )


CASES = [
    Case("filled", filled, floats(3, 4), dynamic=[{0: ANY, 1: ANY}], also=[(floats(5, 2),), (floats(0, 1),)]),
    Case(
        "filled-dtypes",
        lambda x: (
            torch.full((2,), True),
            torch.full((), 2**60 + 1),
            torch.full((2,), 0.1, dtype=torch.float64),
            torch.full_like(x, 0.1, dtype=torch.float64),
            torch.scalar_tensor(0.1, dtype=torch.float64),
            torch.zeros(2, dtype=torch.bfloat16),
            torch.eye(3, dtype=torch.bool),
            torch.arange(0.1, 1, 0.3, dtype=torch.float64),
            x.new_ones(0, 2),
        ),
        ints(2),
        pte=True,
    ),
    Case(
        "empty-then-written",
        lambda x: (
            torch.empty(2, 3).copy_(x),
            torch.empty_like(x).fill_(2),
            torch.empty_strided((2, 3), (1, 2)).copy_(x),
            torch.empty_permuted((2, 3), (1, 0)).copy_(x),
            x.new_empty(4).zero_(),
        ),
        floats(2, 3),
    ),
    Case("arange-dynamic", ranges, floats(4), dynamic=[{0: ANY}], also=[(floats(7),), (floats(3),)]),
    Case(
        "arange-lengths",
        lambda x: (
            torch.arange(0, 1, 0.1),
            torch.arange(1, 1.3, 0.1),
            torch.arange(2.5, -1, -0.7, dtype=torch.float16),
            torch.arange(2**60, 2**60 + 3),
            torch.arange(0, 4.5, 1.5, dtype=torch.int32),
            torch.arange(0.5, 4.2, 1.5, dtype=torch.int64),
            torch.arange(3, 3),
            torch.range(1, 3, 0.5),
        ),
        floats(1),
    ),
    Case("arange-does-not-drift", lambda x: torch.arange(-5000, 5000, 0.1)[49990:50010], floats(1)),
    Case(
        "arange-to-a-value",
        lambda x: torch.arange(x.item()),
        torch.tensor(3),
        also=[(torch.tensor(0),)],
        invalid=[(torch.tensor(-1),)],
    ),
    Case(
        "linspace",
        lambda start, end: (
            torch.linspace(-1, 1, 7),
            torch.linspace(0.5, 9, 1),
            torch.linspace(-4.3, 9.9, 6, dtype=torch.int32),
            torch.linspace(start, end, 5, dtype=torch.float64),
            torch.logspace(start, 2, 5),
            torch.logspace(0, 5, 6, base=2, dtype=torch.int64),
        ),
        floats(),
        floats(),
    ),
    Case(
        "linspace-truncates-alike",
        lambda x: [torch.linspace(0, end, steps).long() for end in (30, 63, 122, 300) for steps in (15, 22, 50, 91)],
        floats(1),
    ),
    Case("windows", windows, floats(1)),
]
