"""Empty and tiny inputs on which onnxruntime's kernels crash, hang or go wrong. `test_small_sizes.py` finds them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from conformance.case import Case, floats, ints

SEQUENCES = {0: Dim.AUTO(max=8), 1: Dim.AUTO(max=8)}
IMAGES = {0: Dim.AUTO(max=4), 2: Dim.AUTO(max=16), 3: Dim.AUTO(max=16)}
TABLE, WEIGHT, BIAS, MATRIX = floats(10, 8), floats(8), floats(8), floats(8, 8, scale=0.3)
WIDENING, VOLUME = floats(16, 3, 1, 1), floats(2, 3, 2, 2, 2)


def every_size(tensor):
    return dict.fromkeys(range(tensor.ndim), Dim.AUTO)


def on_tokens(name, layer):
    shapes = (1, 0), (2, 0), (2, 5)
    return Case(
        name,
        lambda tokens: layer(F.embedding(tokens, TABLE).transpose(1, 2)),
        ints(2, 4, low=0),
        dynamic=[SEQUENCES],
        also=[(ints(*shape, low=0),) for shape in shapes],
        pte=True,
    )


def on_images(name, layer, also=(), invalid=(), dtype=torch.float32):
    """The convolution puts the image in onnxruntime's blocked layout."""
    return Case(
        name,
        lambda x: layer(F.conv2d(x, WIDENING.to(dtype))),
        floats(2, 3, 9, 9, dtype=dtype),
        dynamic=[IMAGES],
        also=[(floats(n, 3, h, w, dtype=dtype),) for n, h, w in also],
        invalid=[(floats(n, 3, h, w, dtype=dtype),) for n, h, w in invalid],
        pte=dtype == torch.float32,
    )


def any_sizes(name, function, *inputs, also=(), invalid=()):
    def call(shapes):
        return tuple(floats(*shape, scale=3).to(x.dtype) for shape, x in zip(shapes, inputs, strict=True))

    dynamic = [every_size(x) for x in inputs]
    return Case(name, function, *inputs, dynamic=dynamic, also=[*map(call, also)], invalid=[*map(call, invalid)])


def selected(name, layer):
    """The number of rows depends on the data, and may be 0."""
    x = floats(5, 8)
    calls = [(x, torch.zeros(5, dtype=torch.bool)), (x, torch.ones(5, dtype=torch.bool))]

    def run(x, mask):
        rows = x[mask]
        return layer(rows)

    return Case(name, run, x, torch.arange(5) < 3, also=calls)


def tracked(x):
    mean = torch.ones(3)
    variance = torch.ones(3)
    return F.batch_norm(x, mean, variance, training=True), mean, variance


def two_pools(x):
    return F.max_pool2d(x, 3, 2), F.avg_pool2d(x, 3, 2)


def decoder_layer(tokens):
    """RMS norm, a rotary embedding and attention, spelled out so that the fusions find them."""
    x = F.embedding(tokens, TABLE)
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * WEIGHT
    heads = F.linear(x, MATRIX, BIAS).unflatten(2, (2, 4)).transpose(1, 2)
    angles = torch.arange(tokens.shape[1])[:, None] * torch.tensor([1.0, 0.1, 1.0, 0.1])
    turned = heads * angles.cos() + torch.cat([-heads[..., 2:], heads[..., :2]], -1) * angles.sin()
    attended = torch.softmax(turned @ turned.transpose(2, 3) * 0.5, -1) @ heads
    return F.gelu(F.layer_norm(attended.transpose(1, 2).flatten(2) + x, [8], WEIGHT, BIAS) @ MATRIX + BIAS)


def recurrent(kind):
    layer = kind(8, 2).requires_grad_(False)
    for weight in layer.parameters():
        weight.copy_(floats(*weight.shape))
    batches = [(floats(2, count, 8),) for count in (0, 1)]
    return Case(kind.__name__, lambda x: layer(x)[0], floats(2, 3, 8), dynamic=[{1: Dim.AUTO}], also=batches)


TINY = [(2, 1, 1), (1, 1, 9), (2, 2, 2), (0, 0, 0)]

CASES = [
    on_tokens("group_norm-of-no-tokens", lambda x: F.group_norm(x, 2, WEIGHT, BIAS)),
    on_tokens("instance_norm-of-no-tokens", lambda x: F.instance_norm(x, weight=WEIGHT, bias=BIAS)),
    selected("group_norm-of-no-rows", lambda rows: F.group_norm(rows.T[None], 2)),
    selected("products-of-no-rows", lambda rows: (F.linear(rows, MATRIX, BIAS), rows.T @ rows, rows.softmax(0))),
    on_images("pools-without-room", two_pools, [(0, 9, 9), (1, 5, 6)], TINY),
    on_images("pools-without-room-float64", two_pools, [(1, 5, 6)], TINY, torch.float64),
    on_images("global-pool-of-nothing", lambda x: F.adaptive_avg_pool2d(x, 1), [(0, 9, 9), (1, 1, 1)], [(0, 0, 0)]),
    on_images("strided-conv-without-room", lambda x: F.conv2d(x, x.new_ones(2, 16, 3, 3), stride=2), [(1, 5, 6)], TINY),
    on_images("resize-to-nothing", lambda x: F.interpolate(x, scale_factor=0.5), [(1, 4, 5)], [(1, 1, 9)]),
    any_sizes("conv-with-empty-filter", F.conv1d, floats(2, 3, 9), floats(4, 3, 2), invalid=[[(2, 3, 9), (4, 3, 0)]]),
    any_sizes(
        "conv_transpose3d-of-nothing",
        lambda x: F.conv_transpose3d(-x, VOLUME),
        floats(2, 2, 3, 4, 5),
        also=[[(0, 2, 3, 4, 5)], [(1, 2, 1, 1, 1)]],
        invalid=[[(2, 2, 0, 4, 5)]],
    ),
    any_sizes(
        "adaptive-pool-of-nothing",
        lambda x: F.adaptive_max_pool2d(x, 2),
        floats(2, 3, 5, 6),
        also=[[(0, 3, 5, 6)], [(2, 3, 1, 1)]],
        invalid=[[(2, 3, 0, 6)]],
    ),
    any_sizes(
        "int_mm-of-no-terms",
        torch._int_mm,
        ints(3, 4, dtype=torch.int8),
        ints(4, 5, dtype=torch.int8),
        also=[[(3, 0), (0, 5)]],
    ),
    any_sizes("batch_norm-tracks-nothing", tracked, floats(2, 3, 4), also=[[(0, 3, 4)], [(2, 3, 0)]]),
    Case(
        "index_put-of-too-many-values",
        lambda x, index, values: x.index_put([index], values),
        *(floats(4, 3), torch.tensor([2, 0]), floats(2, 3)),
        dynamic=[None, {0: Dim.AUTO(max=4)}, {0: Dim.AUTO(max=4)}],
        invalid=[(floats(4, 3), torch.tensor([2]), floats(2, 3))],
        pte=True,
    ),
    Case("max_pool-steps-over-all", lambda x: F.max_pool1d(x, 2, 1, 1, 2), floats(2, 3, 1)),
    Case(
        "cat-of-an-empty-mismatch",
        lambda x, y: torch.cat([x, y], 1),
        floats(2, 3),
        floats(2, 4),
        dynamic=[{0: Dim("rows", max=4)}] * 2,
        invalid=[(floats(0, 3), floats(2, 4))],
        pte=True,
    ),
    Case(
        "decoder-layer",
        decoder_layer,
        ints(2, 3, low=0),
        dynamic=[SEQUENCES],
        also=[(ints(1, 1, low=0),)],
        pte=True,
    ),
    *map(recurrent, (nn.LSTM, nn.GRU, nn.RNN)),
]
