import torch
from torch.export import Dim

from conformance.case import Case, bools, floats

aten = torch.ops.aten

TABLE = floats(40, 30)
BOTH = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]


def write_through_views(x, y):
    x = x.clone()
    x.view(-1)[1::5] = 7
    x[:, 1] += y
    x.T[2:].mul_(2)
    x.diagonal().zero_()
    return x


CASES = [
    Case(
        "reshapes",
        lambda x: (
            x.view(-1, 2),
            x.reshape(x.shape[0], x.shape[1], 1, 4),
            x.flatten(1),
            x.ravel(),
            x.unflatten(2, (-1, 2)),
        ),
        floats(2, 3, 4),
        dynamic=BOTH,
        also=[(floats(5, 1, 4),), (floats(0, 2, 4),)],
    ),
    Case(
        "reshape-varying-beside-empty",
        lambda x: x.reshape(x.shape[0], 0, 2),
        floats(3, 0),
        dynamic=[{0: Dim.DYNAMIC}],
        also=[(floats(5, 0),)],
    ),
    Case("0d", lambda x: (x.flatten(), x.squeeze(0), x.transpose(0, -1), x.t(), x.movedim(0, 0)), floats()),
    Case(
        "squeeze",
        lambda x: (x.squeeze(), x.squeeze(1), x.squeeze((0, -1)), x.squeeze(()), x.unsqueeze(-2)),
        floats(1, 3, 1, 1),
    ),
    Case(
        "squeeze-slices-of-varying-size",
        lambda x: (x.squeeze(0), x[:, :1].squeeze(1), x[:, -1:].squeeze(1), x[:, -2:-1].squeeze()),
        floats(2, 3),
        dynamic=BOTH,
        also=[(floats(4, 7),)],
    ),
    Case(
        "atleast",
        lambda *xs: (torch.atleast_1d(xs), torch.atleast_2d(xs), torch.atleast_3d(xs)),
        floats(),
        floats(2),
        floats(2, 3),
    ),
    Case(
        "permutations",
        lambda x: (x.permute(-1, 0, 1), x.mT, x.swapaxes(0, 2), x.movedim((0, -1), (1, 0)), aten.numpy_T(x)),
        floats(2, 3, 4).bfloat16(),
    ),
    Case(
        "expand",
        lambda x, y: (x.expand(2, y.shape[0], -1), x.expand_as(y), *torch.broadcast_tensors(x, y[:, :1])),
        bools(1, 3),
        floats(4, 3),
        dynamic=[None, {0: Dim.DYNAMIC}],
        also=[(bools(1, 3), floats(1, 3)), (bools(1, 3), floats(0, 3))],
    ),
    Case(
        "meshgrid",
        lambda *xs: (torch.meshgrid(*xs, indexing="ij"), torch.meshgrid(*xs, indexing="xy")),
        floats(2),
        floats(3),
        floats(),
    ),
    Case("constants", lambda x: (x @ TABLE.T[:, 1::2], x + TABLE.view(4, 10, 30)[-1].unbind()[2]), floats(2, 30)),
    Case(
        "writes-through-views",
        write_through_views,
        floats(3, 4),
        floats(3),
        dynamic=[{0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}],
        also=[(floats(6, 4), floats(6))],
    ),
]
