import torch
from torch.export import Dim

from conformance.case import Case, bools, floats, ints

aten = torch.ops.aten


def assign(x, i, j, values):
    adjacent, apart = x.clone(), x.clone()
    adjacent[:, i, j] = values[:, None]
    apart[i, :, j] = values
    return adjacent, apart


def assign_masked(x, mask, row):
    filled, rows, columns = x.clone(), x.clone(), x.clone()
    filled[mask] = 2.0
    rows[mask] = row
    columns[:, mask[0]] = -1.0
    return filled, rows, columns, x.index_put([mask], row, accumulate=True)


def update_cache(cache, positions, values):
    return cache.index_copy(2, positions, values), aten.index_put(cache, [None, None, positions], values)


def write_at(cache, position, values):
    start = position.item()
    torch._check(start >= 0)
    torch._check(start + 2 <= cache.shape[1])
    return cache.slice_scatter(values, 1, start, start + 2), cache.select_scatter(values[:, 0], 1, start)


CASES = [
    Case(
        "index-put-placement",
        assign,
        floats(3, 3, 4),
        torch.tensor([0, -1]),
        torch.tensor([-3]),
        floats(3),
    ),
    Case(
        "index-put-masks",
        assign_masked,
        floats(3, 4, 2),
        bools(3, 4),
        floats(2),
        also=[(floats(3, 4, 2), torch.zeros(3, 4).bool(), floats(2))],
    ),
    Case(
        "index-put-repeated",
        lambda x, i, v: (x.index_put([i], v), x.index_put([i], v, True), x.index_put([i, i], v[:, 0], True)),
        floats(3, 3),
        torch.tensor([1, -2, 0, 1]),
        floats(4, 3),
        invalid=[(floats(3, 3), torch.tensor([1, 3, 0, 1]), floats(4, 3))],
    ),
    Case("index-put-bool", lambda x, i, v: x.index_put([i], v, True), bools(4), ints(9, low=0, high=4), bools(9)),
    Case(
        "cache",
        update_cache,
        floats(2, 2, 6, 3),
        torch.tensor([4, 1]),
        floats(2, 2, 2, 3),
        dynamic=[None, {0: Dim("n", max=6)}, {2: Dim("n", max=6)}],
        also=[(floats(2, 2, 6, 3), torch.tensor([5]), floats(2, 2, 1, 3))],
        invalid=[(floats(2, 2, 6, 3), torch.tensor([6]), floats(2, 2, 1, 3))],
        pte=True,
    ),
    Case(
        "index-copy-last-dim",
        lambda x, i, v: x.index_copy(-1, i, v),
        floats(2, 4),
        torch.tensor([3, 0]),
        floats(2, 2),
        invalid=[(floats(2, 4), torch.tensor([-1, 0]), floats(2, 2))],
    ),
    Case(
        "write-at-position",
        write_at,
        floats(2, 6, 3),
        torch.tensor(4),
        floats(2, 2, 3),
        also=[(floats(2, 6, 3), torch.tensor(0), floats(2, 2, 3))],
        invalid=[(floats(2, 6, 3), torch.tensor(5), floats(2, 2, 3))],
    ),
    Case(
        "slice-and-select",
        lambda x: (
            x.slice_scatter(-x[1::2], 0, 1, None, 2),
            x.slice_scatter(-x[-2:], 0, -2),
            x.slice_scatter(-x[1:], 0, 0, -1),
            x.slice_scatter(x[:, :0], 1, 7, 9),
            x.select_scatter(-x[0], 0, -1),
            x.select_scatter(x[:, 0].double(), 1, 2),
        ),
        floats(6, 3),
        dynamic=[{0: Dim.AUTO}],
        also=[(floats(9, 3),)],
    ),
    Case("as-strided", lambda x, y: x.as_strided_scatter(y, (2, 2), (1, 5), 2), floats(3, 4), floats(2, 2)),
    Case(
        "as-strided-of-a-view",
        lambda x, y: x.T.as_strided_scatter(y, (2, 2), (1, 5), 2),
        floats(3, 4),
        floats(2, 2),
        refused="as_strided_scatter",
    ),
    Case(
        "index-fill",
        lambda x, i: (x.index_fill(1, i, 2.7), x.index_fill(0, i[0], x[0, 0])),
        ints(3, 4),
        torch.tensor([-1, 1, 1]),
    ),
    Case(
        "put",
        lambda x, i, v: (x.put(i, v), x.put(i, v, accumulate=True)),
        floats(2, 3),
        torch.tensor([[-1, 0], [2, 0]]),
        floats(4),
        invalid=[(floats(2, 3), torch.tensor([[6, 0], [2, 0]]), floats(4))],
    ),
    Case("0d", lambda x, i: (x.index_copy(0, i, -x), x.index_fill(0, i, 3), x.put(i, -x)), floats(), torch.tensor([0])),
]
