import torch
from torch.export import Dim

from conformance.case import Case, bools, floats, ints

ROWS = [{0: Dim.AUTO}]

CASES = [
    Case("split", lambda x: (x.split(2), x.split([1, 0, 2], -1), x.split(9), x.unbind(1)), floats(5, 3), pte=True),
    Case("chunk-gives-fewer", lambda x: (x.chunk(4), x.chunk(9, 1)), floats(5, 3)),
    Case("empty", lambda x: (x.chunk(3), x.split(2), x.split(0), x.sum()), floats(0, 3)),
    Case(
        "varying",
        lambda x: (x.chunk(2), x.split([1, x.shape[0] - 1]), x.tensor_split(3), x.unbind(1), x.chunk(2, 1)),
        floats(12, 4),
        dynamic=ROWS,
        also=[(floats(18, 4),)],
    ),
    Case("varying-last-piece", lambda x: x.split(4), floats(10, 2), dynamic=ROWS, also=[(floats(11, 2),)]),
    Case("at-indices", lambda x: (x.tensor_split([1, -1, 2, 9]), x.tensor_split(7)), ints(5, 2)),
    Case("at-data", torch.tensor_split, ints(5, 2), torch.tensor([1, 3]), also=[(ints(5, 2), torch.tensor([4, -3]))]),
    Case("by-direction", lambda x: (x.hsplit(2), x.vsplit([1]), x.dsplit([1, 3]), x[0, 0].hsplit(2)), bools(2, 2, 4)),
]
