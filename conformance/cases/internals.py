"""The operators beneath PyTorch's functions, which decompositions and TorchScript leave in a program."""

import torch
from torch.export import Dim

from conformance.case import Case, bools, floats, ints, uniform

aten = torch.ops.aten


def resized(rank):
    """Each resize by sizes and scales, which is what the `vec` overloads turn into."""
    linear = {1: ["upsample_linear1d"], 3: ["upsample_trilinear3d"]}.get(rank) or [
        *("upsample_bilinear2d", "upsample_bicubic2d"),
        *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"),
    ]
    size = [5, 2, 4][:rank]
    exact = getattr(aten, f"_upsample_nearest_exact{rank}d")

    def run(x):
        nearest = getattr(aten, f"upsample_nearest{rank}d").default(x, size), exact.default(x, size)
        return [getattr(aten, name).default(x, size, False) for name in linear], nearest, exact.vec(x, size, None)

    return run


def padded(rank):
    amounts = [1, 2, 0, 1, 2, 1][: 2 * rank]
    names = [f"reflection_pad{rank}d", f"replication_pad{rank}d", "_pad_circular"]
    return lambda x: ([getattr(aten, name)(x, amounts) for name in names], aten._pad_enum(x, amounts, 0))


def pools(x):
    return (
        aten.max_pool1d_with_indices(x[0, 0], [2], [1]),
        aten.max_pool3d(x, [2, 2, 2], [1, 2, 1]),
        aten._adaptive_avg_pool2d(x[0], [2, 3]),
        aten._adaptive_avg_pool3d(x, [2, 3, 2]),
    )


def unpooled(x):
    values, indices = aten.max_pool3d_with_indices(x, [2, 2, 2])
    return aten.max_unpool3d(values, indices, x.shape[2:], [2, 2, 2], [0, 0, 0])


def convolutions(x, weight, bias):
    settings = [1, 2], [1, 0], [1, 1], False, [0, 0], 1, False, False, True
    return (
        aten._convolution(x, weight, bias, *settings, True),
        aten._convolution.deprecated(x, weight, bias, *settings),
        aten.conv2d.padding(x, weight, bias, [1, 1], "same"),
        aten._convolution_mode(x, weight, bias, [1, 1], "valid", [2, 1], 1),
    )


def batch_norms(x, weight, bias, mean, variance):
    parameters = weight, bias, mean, variance
    return (
        aten.native_batch_norm(x, *parameters, False, 0.1, 1e-5)[0],
        aten._native_batch_norm_legit(x, weight, bias, mean.clone(), variance.clone(), True, 0.1, 1e-5),
        aten._batch_norm_no_update(x, *parameters, 0.1, 1e-5)[0],
        aten._batch_norm_with_update_functional(x, *parameters, 0.1, 1e-5)[4:],
        aten._native_batch_norm_legit_functional(x, *parameters, True, 0.1, 1e-5),
    )


def activations(x, weight):
    return (
        aten._prelu_kernel(x, weight),
        aten.rrelu_with_noise(x, torch.zeros_like(x)),
        aten.rrelu_with_noise_functional(x, torch.zeros_like(x), 0.1, 0.4)[0],
        aten.log_sigmoid_forward(x)[0],
    )


def class_losses(x, target, weight):
    return (
        aten.nll_loss2d_forward(x, target, weight, 1, 2),
        aten.nll_loss2d(x, target, None, 0),
        aten.nll_loss(x[:, :, 0, 0], target[:, 0, 0], weight, 2),
    )


def indexed(x, index, values):
    return (
        aten._unsafe_index.Tensor(x, [index]),
        aten._unsafe_index_put(x, [index], values, True),
        aten._index_put_impl(x, [index], values, True),
    )


def grids(x, grid):
    return aten.grid_sampler_2d(x, grid, 0, 1, False), aten.grid_sampler_2d(x, grid, 2, 0, True)


def histograms(x, edges):
    limits = [-2.0, 2.0, -1.0, 1.5]
    return (
        aten.histogramdd.int_bins(x, 3, limits),
        aten.histogramdd.TensorList_bins(x, [edges, edges]),
        aten._histogramdd_from_bin_cts(x, [2, 3], range=limits),
        aten._histogramdd_bin_edges(x, [2, 3], range=limits),
        aten._histogramdd_from_bin_tensors(x, [edges, edges]),
    )


def attention_weights():
    return floats(24, 8, scale=0.3), floats(24), floats(8, 8, scale=0.3), floats(8)


def encoder_layer(x, *weights):
    return aten._transformer_encoder_layer_fwd(x, 8, 2, *weights[:4], True, False, 1e-5, *weights[4:])


def asserted(x):
    aten._assert_async(x[0] > 0)
    return x * aten._local_scalar_dense(x[1])


def on_sizes(x):
    n = x.shape[0]
    flags = [torch.full((), flag, dtype=torch.bool) for flag in (n != 4, torch.sym_not(n > 6))]
    return x * torch.sym_sqrt(n), flags


FEED_FORWARD = *floats(4, 8), floats(6, 8), floats(6), floats(8, 6), floats(8)

CASES = [
    *(Case(f"resize-{rank}d", resized(rank), floats(2, 2, *[3, 4, 3][:rank])) for rank in (1, 2, 3)),
    *(Case(f"pad-{rank}d", padded(rank), floats(2, 2, *[3, 4, 3][:rank])) for rank in (1, 2, 3)),
    Case("pools", pools, floats(2, 2, 3, 4, 5)),
    Case("max_unpool3d", unpooled, floats(2, 2, 2, 4, 4)),
    Case("convolutions", convolutions, floats(2, 3, 5, 6), floats(4, 3, 2, 3), floats(4)),
    Case("batch-norms", batch_norms, floats(3, 4, 5), *floats(3, 4), uniform(4, low=0.5, high=2)),
    Case("activations", activations, floats(3, 4), floats(4)),
    Case("class-losses", class_losses, floats(2, 4, 3, 2), ints(2, 3, 2, low=0, high=4), uniform(4)),
    Case(
        "multilabel-margin",
        lambda x, target: aten.multilabel_margin_loss_forward(x, target, 1),
        floats(2, 4),
        torch.tensor([[3, 0, -1, 1], [2, -1, 0, 0]]),
    ),
    Case("indexed", indexed, floats(4, 3), torch.tensor([3, 0, 3, -2, 1]), floats(5, 3)),
    Case(
        "masked-accumulation",
        lambda x, mask, index, values: aten._unsafe_masked_index_put_accumulate(x, mask, [index], values),
        *(floats(4), bools(6), ints(6, low=0, high=4), floats(6)),
    ),
    Case(
        "scatter-reduce",
        lambda x, index, source: [aten.scatter.reduce(x, 0, index, source, reduce=how) for how in ("add", "multiply")],
        *(floats(3, 2), ints(4, 2, low=0, high=3), floats(4, 2)),
    ),
    Case("grids", grids, floats(2, 2, 3, 4), floats(2, 3, 2, 2)),
    Case("grid-3d", lambda x, g: aten.grid_sampler_3d(x, g, 0, 2, True), floats(2, 2, 3, 4, 3), floats(2, 2, 3, 2, 3)),
    Case("histograms", histograms, floats(20, 2), torch.tensor([-2.0, -0.5, 0.0, 3.0])),
    Case("distances", lambda x, y: (aten._pdist_forward(x, 3), aten._euclidean_dist(x, y)), floats(4, 3), floats(2, 3)),
    Case("int-mm", aten._int_mm, ints(3, 8, dtype=torch.int8), ints(8, 5, dtype=torch.int8)),
    Case("channel-shuffle", lambda x: aten.native_channel_shuffle(x, 2), floats(2, 6, 3)),
    Case("zeros", lambda x: (x + aten._efficientzerotensor([3]), x.new_empty_strided([2], [1]).fill_(3)), floats(3)),
    Case(
        "embedding_bag",
        lambda weight, indices, offsets: aten.embedding_bag.default(weight, indices, offsets)[0],
        *(floats(5, 3), ints(6, low=0, high=5), torch.tensor([0, 2, 2])),
    ),
    Case("rnn_relu_cell", torch.rnn_relu_cell, floats(2, 3), floats(2, 4), floats(4, 3), floats(4, 4), *floats(2, 4)),
    Case("unique", lambda x: aten._unique(x, True, True), ints(9, 2) % 2),
    Case("bucketize-scalar", lambda edges: aten.bucketize.Scalar(0.5, edges), torch.tensor([-1.0, 0.5, 2.0])),
    Case(
        "native-attention",
        lambda x, *weights: aten._native_multi_head_attention(x, x, x, 8, 2, *weights),
        floats(2, 3, 8),
        *attention_weights(),
    ),
    Case("native-encoder-layer", encoder_layer, floats(2, 3, 8), *attention_weights(), *FEED_FORWARD),
    Case(
        "assertions",
        asserted,
        torch.tensor([1, 3]),
        invalid=[(torch.tensor([0, 3]),)],
    ),
    Case("arithmetic-on-sizes", on_sizes, floats(5), dynamic=[{0: Dim.DYNAMIC}], also=[(floats(4),), (floats(11),)]),
    Case(
        "divided-sizes",
        lambda x: (x * (x.shape[0] // 2), x * (x.shape[0] % 3)),
        floats(5),
        dynamic=[{0: Dim.DYNAMIC(max=8)}],
        also=[(floats(8),)],
        pte=True,
    ),
    Case("sym_numel", lambda x: x * x.numel(), floats(2, 3), dynamic=[{0: Dim.DYNAMIC}], also=[(floats(5, 3),)]),
]
