from functools import partial

import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, floats, ints

WEIGHT, BIAS = floats(40, 30), floats(40)

CASES = [
    Case("linear", F.linear, floats(2, 3, 4), floats(5, 4), floats(5), pte=True),
    Case("linear-vector", F.linear, floats(4), floats(5, 4), floats(5)),
    Case("linear-1d-weight", F.linear, floats(2, 4), floats(4)),
    Case("linear-no-features", F.linear, floats(2, 0), floats(3, 0), floats(3)),
    Case("linear-half", F.linear, floats(2, 4).half(), floats(5, 4).half(), floats(5).half()),
    Case("linear-int", F.linear, ints(2, 4, dtype=torch.int8), ints(5, 4, dtype=torch.int8)),
    Case(
        "linear-constant-weight",
        lambda x: (F.linear(x, WEIGHT, BIAS), F.linear(x, WEIGHT), x @ WEIGHT.T),
        floats(2, 3, 30),
        dynamic=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}],
        also=[(floats(1, 5, 30),), (floats(0, 5, 30),)],
    ),
    Case("matmul-dot", torch.matmul, floats(4), floats(4)),
    Case("matmul-vector-batch", torch.matmul, floats(4), floats(2, 4, 3)),
    Case("matmul-broadcast", torch.matmul, floats(2, 1, 3, 4), floats(5, 4, 2), pte=True),
    Case("matmul-int64-is-exact", torch.matmul, torch.tensor([[2**60 + 1, 1]]), torch.tensor([[1], [2]])),
    Case("addmm-scaled", partial(torch.addmm, beta=0.5, alpha=2), floats(3), floats(2, 4), floats(4, 3), pte=True),
    Case("addmm-ignores-nan", partial(torch.addmm, beta=0), torch.full((2, 3), torch.nan), floats(2, 4), floats(4, 3)),
    Case("addmm-column-bias", torch.addmm, floats(3, 1), floats(3, 4), floats(4, 3)),
    Case(
        "grouped-by-expert",
        torch._grouped_mm,
        *(floats(7, 8).bfloat16(), floats(3, 8, 8).bfloat16(), torch.tensor([2, 2, 7], dtype=torch.int32)),
    ),
]
