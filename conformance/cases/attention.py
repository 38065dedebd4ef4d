from functools import partial

import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attention

from conformance.case import Case, bools, floats

LOWEST = torch.finfo(torch.float32).min
BATCH, QUERIES, KEYS = Dim("batch", max=8), Dim("queries", max=32), Dim("keys", max=32)
causal, grouped = partial(attention, is_causal=True), partial(attention, enable_gqa=True)


def operands(*batch, queries=3, keys=5, dtype=torch.float32):
    return tuple(floats(*batch, length, 8, dtype=dtype) for length in (queries, keys, keys))


def with_blind_row(hidden=None):
    """A mask whose second query sees nothing."""
    mask = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 0, 0, 0, 1]]).bool()
    return mask if hidden is None else floats(3, 5).masked_fill(~mask, hidden)


def with_nan(index):
    """Narrower values keep PyTorch off its flash kernel, which turns a NaN query into zeros when keys are few."""
    tensors = floats(1, 2, 3, 8), floats(1, 2, 5, 8), floats(1, 2, 5, 4)
    tensors[index][0, 0, 1, 2] = torch.nan
    return tensors


def masked_cases(name, *batch, dtype=torch.float32):
    tensors = operands(*batch, dtype=dtype)
    lowest = [(*tensors, with_blind_row(LOWEST))] if dtype == torch.float32 else []
    yield Case(f"{name}-bool-mask", attention, *tensors, with_blind_row())
    yield Case(f"{name}-additive-mask", attention, *tensors, with_blind_row(-torch.inf).to(dtype), also=lowest)


def tokens_first(function):
    return lambda q, k, v, *mask: function(*(tensor.transpose(1, 2) for tensor in (q, k, v)), *mask).transpose(1, 2)


def spelled_out(dim=-1, filler=0.0):
    """Attention as export decomposes it, or with other arguments, something that only looks like it."""

    def function(q, k, v, mask):
        scores = torch.bmm((q * 0.5).flatten(0, 1), (k.mT * 0.7).flatten(0, 1)).view(2, 2, 5, 5) + mask
        blind = ~(~(scores == -torch.inf)).any(-1, keepdim=True)
        weights = torch.where(blind, torch.full_like(scores, filler), scores.softmax(dim))
        return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1))

    return function


ONE_BLIND_QUERY = torch.zeros(5, 5).index_fill(0, torch.tensor(1), -torch.inf)

CASES = [
    Case(
        "tokens-first",
        tokens_first(grouped),
        *(floats(2, 3, 4, 8), floats(2, 5, 2, 8), floats(2, 5, 2, 6), bools(2, 1, 3, 5)),
        dynamic=[{0: BATCH, 1: QUERIES}, {0: BATCH, 1: KEYS}, {0: BATCH, 1: KEYS}, {0: BATCH, 2: QUERIES, 3: KEYS}],
        also=[
            (floats(b, n, 4, 8), floats(b, 2, 2, 8), floats(b, 2, 2, 6), bools(b, 1, n, 2)) for b, n in [(1, 1), (3, 7)]
        ],
    ),
    Case("tokens-first-causal", tokens_first(causal), *(floats(2, 5, 2, 8) for _ in range(3)), pte=True),
    Case(
        "decomposed-and-near-misses",
        lambda *args: [function(*args) for function in (spelled_out(), spelled_out(dim=-2), spelled_out(filler=1.0))],
        *operands(2, 2, queries=5),
        ONE_BLIND_QUERY,
    ),
    Case("plain", attention, *operands(2, 2), pte=True),
    Case("scale", lambda *x: [attention(*x, scale=scale) for scale in (0.1, 2, 0.0, -0.5)], *operands(2, 2)),
    Case("narrow-values", attention, floats(2, 2, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 4)),
    Case("causal-fewer-queries", causal, *operands(2, 2)),
    Case("causal-fewer-keys", causal, *operands(2, 2, queries=5, keys=3)),
    Case("causal-one-query", causal, *operands(2, 2, queries=1)),
    Case("causal-3d", causal, *operands(2)),
    *masked_cases("2d"),
    *masked_cases("3d", 2),
    *masked_cases("4d", 2, 2),
    *masked_cases("5d", 2, 3, 2),
    *masked_cases("float64", 2, 2, dtype=torch.float64),
    *masked_cases("float16", 2, 2, dtype=torch.float16),
    *masked_cases("bfloat16", 2, 2, dtype=torch.bfloat16),
    Case(
        "broadcast-masks",
        lambda q, k, v, *masks: [attention(q, k, v, mask) for mask in masks],
        *operands(2, 4),
        *(bools(2, 1, 1, 5), bools(4, 3, 5), floats(1, 4, 3, 5), floats(2, 1, 3, 1), floats(1, 5), bools(2, 4, 3, 5)),
    ),
    Case("broadcast-batch", attention, floats(2, 2, 3, 8), floats(1, 2, 5, 8), floats(1, 2, 5, 8)),
    Case("broadcast-heads", attention, floats(2, 4, 3, 8), floats(2, 1, 5, 8), floats(2, 1, 5, 8)),
    Case("grouped", grouped, floats(2, 6, 3, 8), *operands(2, 2)[1:], floats(2, 6, 3, 5)),
    Case("grouped-3d", grouped, floats(6, 3, 8), *operands(2)[1:]),
    Case("grouped-unevenly", grouped, floats(2, 6, 3, 8), floats(2, 2, 5, 8), floats(2, 3, 5, 8)),
    Case("nan", attention, *with_nan(0), also=[with_nan(1), with_nan(2)]),
    Case("nan-3d", attention, *(tensor[0] for tensor in with_nan(1))),
    Case("large-scores-in-half", attention, *(tensor * 200 for tensor in operands(1, 2, dtype=torch.float16))),
    Case("no-keys", attention, *operands(2, 2, keys=0)),
    Case(
        "dynamic",
        lambda q, k, v, mask: (attention(q, k, v, mask), causal(q, k, v)),
        *operands(2, 2),
        bools(2, 1, 3, 5),
        dynamic=[{0: BATCH, 2: QUERIES}, {0: BATCH, 2: KEYS}, {0: BATCH, 2: KEYS}, {0: BATCH, 2: QUERIES, 3: KEYS}],
        also=[(*operands(3, 2, queries=9, keys=4), bools(3, 1, 9, 4)), (*operands(1, 2, queries=1), bools(1, 1, 1, 5))],
    ),
    Case("flash", torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, *operands(2, 2)),
    Case("dropout", partial(attention, dropout_p=0.5), *operands(2, 2), refused="dropout_p"),
]
