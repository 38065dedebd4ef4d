from functools import partial

import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, floats, ints

ANY = Dim.DYNAMIC
ORDERS = (0, 0.5, 1, 2, 3, torch.inf)

CASES = [
    Case("cdist", lambda a, b: [torch.cdist(a, b, p) for p in ORDERS], floats(2, 1, 3, 4), floats(3, 5, 4), pte=True),
    Case("cdist-many-rows", torch.cdist, floats(30, 4), floats(2, 5, 4)),
    Case("cdist-no-features", lambda a, b: [torch.cdist(a, b, p) for p in ORDERS], floats(3, 0), floats(2, 0)),
    Case(
        "cdist-dynamic",
        torch.cdist,
        floats(3, 4),
        floats(5, 4),
        dynamic=[{0: ANY}, None],
        also=[(floats(20, 4), floats(5, 4))],
    ),
    Case("cdist-of-itself", lambda x: torch.cdist(x, x), floats(6, 4, scale=100)),
    Case("pdist", lambda x: [F.pdist(x, p) for p in ORDERS], floats(5, 3)),
    Case("pdist-no-features", partial(F.pdist, p=torch.inf), floats(3, 0)),
    Case("dist", lambda a, b: [torch.dist(a, b, p) for p in (*ORDERS, -torch.inf)], floats(2, 3), floats(3)),
    Case("pairwise", partial(F.pairwise_distance, p=1, eps=0.1, keepdim=True), ints(2, 3), ints(3)),
    Case("cosine", F.cosine_similarity, floats(3, 4) * torch.tensor([[1], [0], [1e-10]]), floats(4)),
    Case("cosine-broadcast-along-dim", partial(F.cosine_similarity, dim=0), floats(3, 4), floats(4)),
]
