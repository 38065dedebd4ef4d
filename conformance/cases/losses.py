from functools import partial

import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, extremes, floats, ints, uniform

ANY = Dim.DYNAMIC


def each_reduction(loss, **options):
    return lambda *inputs: [loss(*inputs, reduction=reduction, **options) for reduction in ("none", "mean", "sum")]


def classes(*shape):
    return ints(*shape, low=0, high=4)


def signs(*shape):
    return ints(*shape, low=0, high=2).float() * 2 - 1


CASES = [
    Case(
        "mse",
        each_reduction(F.mse_loss),
        floats(3, 4),
        floats(4),
        dynamic=[{0: ANY}, None],
        also=[(floats(0, 4), floats(4))],
    ),
    Case("l1-half", each_reduction(F.l1_loss), floats(3, 4).half(), floats(3, 4).half()),
    Case("smooth-l1", lambda x, y: [F.smooth_l1_loss(x, y, beta=beta) for beta in (0, 0.7)], floats(9), floats(9)),
    Case("huber", each_reduction(F.huber_loss, delta=0.7), extremes(), floats(14)),
    Case(
        "bce",
        each_reduction(F.binary_cross_entropy),
        torch.tensor([0, 1, 0, 1, 1e-9, 0.3]),
        torch.tensor([0, 1, 1, 0, 0, 0.6]),
        uniform(6),
        invalid=[(uniform(6) + 1, uniform(6), uniform(6))],
    ),
    Case(
        "bce-with-logits",
        lambda x, y, weight, positive: F.binary_cross_entropy_with_logits(
            x, y, weight, reduction="none", pos_weight=positive
        ),
        extremes(),
        *uniform(3, 14),
    ),
    Case("soft-margin", each_reduction(F.soft_margin_loss), floats(6, scale=10), signs(6)),
    Case("kl-div", each_reduction(F.kl_div), floats(3), torch.tensor([0, 0.2, 0.8])),
    Case("kl-div-log", partial(F.kl_div, reduction="batchmean", log_target=True), floats(2, 3), floats(2, 3)),
    Case("poisson", each_reduction(F.poisson_nll_loss, full=True), floats(6), torch.arange(6.0)),
    Case("poisson-rates", partial(F.poisson_nll_loss, log_input=False), uniform(6), uniform(6)),
    Case(
        "nll",
        each_reduction(F.nll_loss, ignore_index=2),
        floats(5, 4),
        classes(5),
        uniform(4),
        dynamic=[{0: ANY}, {0: ANY}, None],
        also=[
            (torch.full((2, 4), -torch.inf), torch.tensor([2, 2]), uniform(4)),
            (floats(0, 4), classes(0), uniform(4)),
        ],
        invalid=[(floats(2, 4), torch.tensor([0, target]), uniform(4)) for target in (-1, 4)],
    ),
    Case("nll-unbatched", each_reduction(F.nll_loss), floats(4), classes()),
    Case("nll-forward", lambda x, y: torch.ops.aten.nll_loss_forward(x, y, None, 2, 1), floats(5, 4), classes(5)),
    Case(
        "cross-entropy",
        each_reduction(F.cross_entropy, ignore_index=1, label_smoothing=0.2),
        floats(2, 4, 3, 2),
        classes(2, 3, 2),
        uniform(4),
        pte=True,
    ),
    Case(
        "cross-entropy-probabilities",
        each_reduction(F.cross_entropy, label_smoothing=0.2),
        floats(2, 4, 3),
        uniform(2, 4, 3),
        uniform(4),
    ),
    Case(
        "multi-margin",
        lambda x, y, weight: [F.multi_margin_loss(x, y, p, 0.7, weight, reduction="none") for p in (1, 2)],
        floats(3, 4),
        classes(3),
        uniform(4),
        invalid=[(floats(3, 4), classes(3) + 4, uniform(4))],
    ),
    Case(
        "multilabel-margin",
        each_reduction(F.multilabel_margin_loss),
        floats(3, 4),
        torch.tensor([[3, 0, -1, 1], [-1, 2, 2, 2], [1, 1, 2, -1]]),
        invalid=[(floats(3, 4), classes(3, 4) + 4)],
    ),
    Case("margin-ranking", each_reduction(F.margin_ranking_loss, margin=0.3), floats(6), floats(6), signs(6)),
    Case("hinge-embedding", each_reduction(F.hinge_embedding_loss), floats(9), ints(9, low=-1, high=2)),
    Case("cosine-embedding", each_reduction(F.cosine_embedding_loss, margin=0.1), floats(6, 3), floats(1, 3), signs(6)),
    Case(
        "integers-wrap",
        lambda a, b, c: (
            F.margin_ranking_loss(a, b, c),
            F.cosine_embedding_loss(a, b, c[:, 0] * 0 + 1),
            F.triplet_margin_loss(a, b, c),
        ),
        *ints(3, 4, 5, dtype=torch.uint8),
    ),
    Case("soft-margin-overflows", F.soft_margin_loss, torch.tensor([-20.0]).half(), torch.ones(1).half()),
    Case("triplet-margin", each_reduction(F.triplet_margin_loss, p=3, swap=True), *floats(3, 6, 4)),
]
