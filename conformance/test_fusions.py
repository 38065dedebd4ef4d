"""Each spelling reaches its kernel and gives PyTorch's answers. What only looks like one is left alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch.export import Dim
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import torchless
from conformance.case import floats, reseed
from conformance.exporting import assert_same, eager, export, save_pt2, save_pte, to_values
from tests.compiled import operator_counts

reseed()
WEIGHT, BIAS, ANGLES, MATRIX = floats(8), floats(8), floats(9, 4), floats(8, 8)
COS, SIN, UNEVEN = ANGLES.cos(), ANGLES.sin(), floats(9, 8)
FULL_COS, FULL_SIN = COS.repeat(1, 2), SIN.repeat(1, 2)
PROJECTION = floats(32, 32, scale=0.2)
ROOT = math.sqrt(2 / math.pi)
KERNELS = "Attention RotaryEmbedding LayerNormalization RMSNormalization Gelu".split()
"""Every function takes `[batch, tokens, heads, 8]`."""


def by_halves(x, cos, sin, sign=-1):
    return x * cos + torch.cat([-x[..., 4:] if sign < 0 else x[..., 4:], x[..., :4]], -1) * sin


def computed_angles(x):
    angles = torch.arange(x.shape[1])[:, None] * ANGLES[0]
    angles = torch.cat([angles, angles], -1)[None]
    return by_halves(x.transpose(1, 2), (angles.cos() * 1.5)[:, None], (angles.sin() * 1.5)[:, None])


def per_token(x, *tables):
    return [table[: x.shape[1], None] for table in tables]


def turned(a, b, cos, sin):
    return [a * cos - b * sin, a * sin + b * cos]


def interleaved(x):
    return torch.stack(turned(*x.unflatten(-1, (4, 2)).unbind(-1), *per_token(x, COS, SIN)), -1).flatten(3)


def spelled_attention(x, mask=None, dim=-1):
    query, key, value = (tensor.transpose(1, 2) for tensor in (x, x.sin(), x.cos()))
    scores = query @ key.transpose(2, 3) / math.sqrt(8)
    return (scores if mask is None else scores + mask).softmax(dim) @ value


def hiding(x, fill):
    """The first query sees no key."""
    positions = torch.arange(x.shape[1])
    return torch.where(positions[:, None] > positions, 0.0, fill)


def repeated_heads(x):
    query, shared = x.transpose(1, 2), x[:, :, :2].transpose(1, 2).sin()
    shared = shared[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
    return F.scaled_dot_product_attention(query, shared, shared)


def spelled_layer_norm(x):
    mean = x.mean(-1, keepdim=True)
    return WEIGHT * ((x - mean) / torch.sqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-5)) + BIAS


SPELLINGS = {
    "Gelu": {
        "erf": lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
        "tanh": lambda x: 0.5 * x * (1.0 + torch.tanh(ROOT * (x + 0.044715 * torch.pow(x, 3.0)))),
        "factored": lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
    },
    "RMSNormalization": {
        "weight-first": lambda x: WEIGHT * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
        "offset-weight": lambda x: torch.rsqrt((x * x).mean(-1, keepdim=True) + 0.1) * x * (1 + WEIGHT),
    },
    "LayerNormalization": {"spelled": spelled_layer_norm},
    "RotaryEmbedding": {
        "halves": lambda x: by_halves(x, *per_token(x, FULL_COS, FULL_SIN)),
        "computed-angles": computed_angles,
        "interleaved": interleaved,
        "strided": lambda x: torch.stack(turned(x[..., ::2], x[..., 1::2], *per_token(x, COS, SIN)), -1),
        "parts": lambda x: torch.cat(turned(*x.chunk(2, -1), *per_token(x, COS, SIN)), -1),
    },
    "Attention": {
        "spelled": spelled_attention,
        "lowest-mask": lambda x: spelled_attention(x, hiding(x, torch.finfo(torch.float32).min)),
        "infinite-mask": lambda x: spelled_attention(x, hiding(x, -torch.inf)),
        "repeated-heads": repeated_heads,
    },
    None: {
        "gelu-of-another-curve": lambda x: 0.5 * x * (1.0 + torch.tanh(ROOT * (x + 0.05 * x**3))),
        "norm-over-heads": lambda x: x * torch.rsqrt(x.pow(2).mean(2, keepdim=True) + 1e-6),
        "rotary-uneven-angles": lambda x: by_halves(x, *per_token(x, UNEVEN, FULL_SIN)),
        "rotary-no-negation": lambda x: by_halves(x, *per_token(x, FULL_COS, FULL_SIN), sign=1),
        "rotary-backwards": lambda x: torch.cat(turned(*x.chunk(2, -1)[::-1], *per_token(x, COS, SIN)), -1),
        "softmax-over-queries": lambda x: spelled_attention(x, dim=2),
    },
}


@pytest.fixture(params=["pt2", "xnnpack"])
def compiled(request, tmp_path):
    def run(inner):
        def function(x):  # a .pte lets every size of a dynamic input vary, so heads and width come from a weight
            return inner(F.linear(x.flatten(2), PROJECTION).unflatten(-1, (4, 8)))

        # XNNPACK's exporter fails on a reshape with two dynamic sizes.
        batches = (2, 1, 3) if request.param == "pt2" else (2, 2, 2)
        sizes = [{1: Dim("tokens", max=8)} | ({0: Dim("batch", max=3)} if request.param == "pt2" else {})]
        program = export(function, (floats(2, 5, 4, 8),), sizes)
        if request.param == "pt2":
            module = torchless.load(save_pt2(program, tmp_path / "model.pt2"), threads=1)
        else:
            module = torchless.load(save_pte(program, tmp_path / "model.pte", XnnpackPartitioner()), threads=1)
        for batch, tokens, scale in zip(batches, (5, 1, 4), (1, 1, 5), strict=True):
            x = floats(batch, tokens, 4, 8, scale=scale)
            assert_same(module.forward(*to_values(x)), eager(function, (x,)))
        return module

    return run


@pytest.mark.parametrize(
    ("function", "kernel"),
    [pytest.param(f, kernel, id=f"{kernel}-{name}") for kernel, rows in SPELLINGS.items() for name, f in rows.items()],
)
def test_a_spelling_becomes_one_kernel(compiled, function, kernel):
    counts = operator_counts(compiled(function))
    assert {name: counts[name] for name in KERNELS if counts[name]} == ({kernel: 1} if kernel else {})


@pytest.mark.parametrize(
    ("pick", "selections"),
    [
        pytest.param(lambda x: x[:, 0], 2, id="first"),
        pytest.param(lambda x: x[:, -1:], 2, id="last"),
        pytest.param(lambda x: (x[:, 0], x), 1, id="all-are-needed"),
    ],
)
def test_a_token_is_picked_before_the_work_on_it(compiled, pick, selections):
    def function(x):
        x = x.sum(2)
        return pick(F.layer_norm(x + F.linear(x.cumsum(1), MATRIX, BIAS).relu(), [8], WEIGHT))

    counts = operator_counts(compiled(function))
    assert counts["Gather"] + counts["Slice"] == selections


FILTERS, SHIFT, SPREAD = floats(4, 4, 3, 3, scale=0.1), floats(4), floats(4).abs()


def frozen_batch_norm():
    layer = DetrFrozenBatchNorm2d(4)
    layer.load_state_dict({"weight": WEIGHT[:4], "bias": BIAS[:4], "running_mean": SHIFT, "running_var": SPREAD})
    return layer.forward


def normalized(y):
    return F.batch_norm(y, SHIFT, SPREAD, WEIGHT[:4], BIAS[:4])


@pytest.mark.parametrize(
    ("after", "left"),
    [
        pytest.param(normalized, 0, id="batch-norm"),
        pytest.param(lambda y: SHIFT[:, None, None] + y * SPREAD[None, :, None, None], 0, id="scale-and-shift"),
        pytest.param(frozen_batch_norm(), 0, id="frozen-batch-norm"),
        pytest.param(lambda y: normalized(y * 3 + 0.5) * -2, 0, id="chain"),
        pytest.param(lambda y: y * WEIGHT, 1, id="along-the-width"),
        pytest.param(lambda y: y * SHIFT[:, None, None, None, None], 1, id="broadcasts"),
        pytest.param(lambda y: y * torch.inf, 1, id="infinite"),
        pytest.param(lambda y: (y * 2, y), 1, id="read-twice"),
    ],
)
@pytest.mark.parametrize("bias", [None, SHIFT], ids=["plain", "biased"])
def test_constant_scales_and_shifts_go_into_a_convolution(compiled, after, left, bias):
    counts = operator_counts(
        compiled(lambda x: after(F.conv2d(x.transpose(1, 2), FILTERS, bias, padding=1))), on_sizes=False
    )
    assert counts["BatchNormalization"] + counts["Mul"] + counts["Add"] == left
