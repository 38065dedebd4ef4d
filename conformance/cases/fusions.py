"""Combinations that onnxruntime's optimiser rewrites wrongly if it is let, and near misses of its patterns."""

import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, extremes, floats, ints, uniform

WEIGHT, MATRIX, KERNEL = floats(4), floats(4, 4), floats(4, 2, 1, 1)
ONE_FACTOR, HALF, DEEP_EPSILON = torch.tensor([1.702]), torch.tensor([0.5]), torch.full((1, 1, 1), 1e-3)
CHANNEL_FACTORS = torch.tensor([1.0, torch.inf, 2.0, -torch.inf]).reshape(4, 1, 1)
BLOCKS = {channels: floats(channels, channels, 1, 1) for channels in (12, 16)}


def rms(x, dim=-1, power=2, eps=1e-5, keepdim=True):
    return x / torch.sqrt(x.pow(power).mean(dim, keepdim=keepdim) + eps)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def norm(x, shape=(4,)):
    return F.layer_norm(x, shape, MATRIX if len(shape) == 2 else WEIGHT)


def blocked_layout(x):
    y = F.conv2d(x, BLOCKS[x.shape[1]])
    return (
        torch.cat([y, y.relu()], 1),
        y * F.adaptive_avg_pool2d(y, 1).sigmoid(),
        F.interpolate(y, scale_factor=(2, 3), mode="bilinear"),
        F.avg_pool2d(y, 3, 2, 1, ceil_mode=True),
    )


FAULTS = [
    Case("reciprocal-overflows", lambda a, b: 1 / a * b, floats(9, scale=1e-40), floats(9, scale=1e-40)),
    Case("nearly-no-op", lambda x: ((x + 1e-60) * 1e60, (x + 1) * (1 + 1e-8)), torch.zeros(3, dtype=torch.float64)),
    Case("layer-norm-of-fourth-powers", lambda x: rms(centred(x), power=4) * WEIGHT + WEIGHT, floats(4, 4)),
    Case("rms-norm-without-keepdim", lambda x: rms(x, keepdim=False) * WEIGHT, floats(4, 4)),
    Case("rms-norm-epsilon-adds-rank", lambda x: rms(x, eps=DEEP_EPSILON) * WEIGHT, floats(4, 4)),
    Case("silu-factor-adds-rank", lambda x: x * torch.sigmoid(x * ONE_FACTOR), floats()),
    Case("gelu-half-adds-rank", lambda x: x * HALF * (1 + torch.erf(x / 2**0.5)), floats()),
    Case("relu-clamp-float64", lambda x: x.relu().clamp(-1, 0.1), floats(9, dtype=torch.float64)),
    Case("relu-clamp-int32", lambda x: x.relu().clamp(-3, 4), ints(9, dtype=torch.int32)),
    Case("conv-padded-constant-weight", lambda x: F.conv2d(x, F.pad(KERNEL, (1, 1, 1, 1))), floats(1, 2, 5, 5)),
    Case("conv-padded-weight", lambda x, w: F.conv2d(x, F.pad(w, (1, 0, 0, 1))), floats(1, 2, 5, 5), KERNEL),
    Case("conv-times-infinity", lambda x: F.conv2d(x, KERNEL) * torch.inf, floats(1, 2, 4, 4)),
    Case("conv-times-some-infinities", lambda x: F.conv2d(x, KERNEL) * CHANNEL_FACTORS, floats(1, 2, 4, 4)),
    Case("matmul-divided-by-zero", lambda x, y: (x / 0) @ y, floats(3, 4), floats(4, 5)),
    Case("matmul-of-infinities", lambda x, y: (x * torch.inf) @ y, floats(3, 4), floats(4, 5)),
    Case(
        "matmul-factors-underflow",
        lambda x, y: (x / 1e20) @ (y / 1e25),
        floats(3, 4, scale=1e20),
        floats(4, 5, scale=1e25),
    ),
]

NEAR_MISSES = [
    Case("log-of-a-small-sigmoid", lambda x: (x.sigmoid().log(), x * (1.7 * x).sigmoid()), torch.linspace(-40, 9, 50)),
    Case("pad-max-pool", lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 1), uniform(1, 2, 5, 5, low=-2, high=-1)),
    Case("pad-avg-pool", lambda x: F.avg_pool2d(F.pad(x, (0, 2, 0, 2)), 2, ceil_mode=True), floats(1, 2, 5, 5)),
    Case("conv-plus-columns", lambda x: F.conv2d(x, KERNEL) + WEIGHT, floats(1, 2, 4, 4)),
    Case("conv-relu-keeps-nan", lambda x: F.conv2d(x.reshape(1, 2, 7, 1), KERNEL).relu(), extremes()),
    Case("matmul-times-zero", lambda x: (x.reshape(7, 2) @ x.reshape(2, 7)) * 0, extremes()),
    Case("matmul-thirds-float64", lambda x: x @ x.T / 3, floats(3, 4, dtype=torch.float64)),
    Case("matmul-batch-transposes", lambda x: x.permute(1, 2, 0) @ x.permute(1, 0, 2), floats(3, 3, 3)),
    Case("rms-norm-first-axis", lambda x: rms(x, 0) * WEIGHT, floats(4, 4)),
    Case("residual-norm-two-axes", lambda x, y: norm(x + y, (4, 4)), floats(2, 4, 4), floats(2, 4, 4)),
    Case(
        "residual-norm-broadcast",
        lambda x: norm(x + MATRIX[None]),
        floats(3, 4, 4),
        dynamic=[{0: Dim.DYNAMIC}],
        also=[(floats(1, 4, 4),), (floats(0, 4, 4),)],
    ),
    Case("gelu-other-constant", lambda x: x * 0.5 * (1 + torch.erf(x / 1.5)), floats(9)),
    Case("casts-round", lambda x: (x.half().float() - x, x.long().float(), x.bool().float()), floats(9, scale=1000)),
    *(Case(f"blocked-layout-{channels}", blocked_layout, floats(2, channels, 4, 4)) for channels in BLOCKS),
]

CASES = FAULTS + NEAR_MISSES
