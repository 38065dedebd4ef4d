import torch
from torch.export import Dim

from conformance.case import Case, bools, floats, ints

aten = torch.ops.aten


def with_indices(name, function, data, good, *bad):
    """A row whose second input is `good`, and which must fail on each of `bad`."""
    return Case(name, function, data, torch.tensor(good), invalid=[(data, torch.tensor(index)) for index in bad])


CASES = [
    Case(
        "index-placement",
        lambda x, i, j: (x[i], x[:, i, j], x[i, :, j], x[:, i, :, j], x[..., j.int()]),
        floats(3, 4, 3, 5),
        ints(2, 1, low=-3, high=3),
        ints(3, low=-3, high=3),
        pte=True,
    ),
    Case(
        "index-varying",
        lambda x, i: (x[torch.arange(x.shape[0]), i], x[:, i]),
        floats(2, 5, 3),
        torch.tensor([4, -1]),
        dynamic=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}],
        also=[(floats(3, 2, 3), torch.tensor([1, -2, 0]))],
        invalid=[(floats(2, 4, 3), torch.tensor([4, 0]))],
    ),
    Case(
        "index-masks",
        lambda x, m: (x[m], x[:, m[0]], x[m, torch.tensor([1])], x[m[:, 0], :, 1]),
        floats(3, 4, 2),
        bools(3, 4),
        also=[(floats(3, 4, 2), torch.zeros(3, 4).bool())],
    ),
    Case("index-constant-mask", lambda x: x[torch.tensor([True, False, True])], floats(3, 2)),
    with_indices("index-each-in-range", lambda x, i: x[i[:1], i[1:]], floats(3, 4), [-3, 3], [0, 4], [1, -5], [3, 0]),
    with_indices(
        "index-select", lambda x, i: (x.index_select(-1, i), x.index_select(0, i[0])), floats(3, 4), [2, 3], [0, -1]
    ),
    with_indices(
        "gather", lambda x, i: x.gather(1, i), bools(3, 4), [[3, 0], [1, 1]], [[4, 0], [1, 1]], [[-1, 0], [1, 1]]
    ),
    Case("gather-nothing", lambda x, i: x.gather(0, i), floats(5), ints(2, 0), dynamic=[None, {0: Dim.AUTO}]),
    with_indices("0d", lambda x, i: (x.gather(0, i), x.index_select(0, i), x.take(i)), floats(), 0, 1),
    with_indices("take", torch.take, floats(3, 4), [[-12, 11]], [[12, 0]], [[-13, 0]]),
    with_indices("take-along-dim", lambda x, i: x.take_along_dim(i, 1), floats(3, 4), [[3, -1, 0, 9, -5]]),
    with_indices("take-along-flat", torch.take_along_dim, floats(3, 4), [[11, 0]], [[12, 0]], [[-1, 0]]),
    Case(
        "masked-index",
        lambda x, i: aten._unsafe_masked_index(x, (i >= 0) & (i < 4), [None, i], 2.5),
        floats(3, 4),
        torch.tensor([-9, 0, 3, 4]),
    ),
]
