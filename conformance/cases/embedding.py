import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, extremes, floats, ints

aten = torch.ops.aten

TABLE = floats(6, 3)
INDICES, OFFSETS = torch.tensor([1, 4, 1, 0, 5, 5, 2]), torch.tensor([0, 3, 3, 4])


def every_mode(indices, table, offsets=None, **options):
    return [F.embedding_bag(indices, table, offsets, mode=mode, **options) for mode in ("sum", "mean", "max")]


CASES = [
    Case(
        "embedding",
        lambda i: F.embedding(i, TABLE, padding_idx=1),
        ints(2, 3, low=0, high=6, dtype=torch.int32),
        dynamic=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}],
        also=[(ints(0, 4, dtype=torch.int32),)],
        invalid=[(torch.tensor([[index]], dtype=torch.int32),) for index in (-1, 6)],
    ),
    Case("max-norm", lambda i, table: F.embedding(i, table.clone(), max_norm=1.5, norm_type=3.0), INDICES, TABLE),
    Case("one-hot", lambda i: F.one_hot(i, 7), INDICES, invalid=[(INDICES - 1,), (INDICES + 2,)]),
    Case(
        "bags",
        every_mode,
        INDICES,
        TABLE,
        OFFSETS,
        dynamic=[{0: Dim.DYNAMIC}, None, {0: Dim.DYNAMIC}],
        also=[(INDICES[:4], TABLE, torch.tensor([0, 4])), (INDICES[:0], TABLE, torch.tensor([0, 0]))],
        invalid=[(INDICES + 1, TABLE, OFFSETS), (INDICES, TABLE, OFFSETS + 1), (INDICES, TABLE, OFFSETS * 2)],
        pte=True,
    ),
    Case("bags-2d-padded", lambda i, table: every_mode(i, table, padding_idx=-1), INDICES[:6].view(3, 2), TABLE),
    Case(
        "bags-last-offset",
        lambda *xs: every_mode(*xs, include_last_offset=True),
        INDICES,
        TABLE,
        torch.tensor([0, 3, 7]),
    ),
    Case("bags-nan", every_mode, torch.tensor([[13, 0], [0, 13], [12, 12]]), extremes()[:, None]),
    Case(
        "bags-weighted",
        lambda i, table, offsets, scales: F.embedding_bag(i, table, offsets, mode="sum", per_sample_weights=scales),
        INDICES.int(),
        TABLE.half(),
        OFFSETS.int(),
        floats(7).half(),
    ),
    Case("bags-extra-results", lambda *xs: aten._embedding_bag(*xs, mode=2), TABLE, INDICES, OFFSETS),
]
