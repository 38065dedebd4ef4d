"""Programs whose compiled graphs have to be steered around a fault of onnxruntime's kernels or optimisers."""

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, floats, ints, uniform

quantized = torch.ops.quantized_decomposed
WEIGHT = floats(4)
BIAS = floats(4)
LEVELS = ints(4, 8, low=-127, high=128, dtype=torch.int8)
UNEVEN_KERNEL = floats(4, 4, 1, 1, scale=0.1) * torch.tensor([300.0, 1, 1, 1]).reshape(4, 1, 1, 1)
SQUARE_LEVELS = LEVELS[:, :4].reshape(4, 4, 1, 1).clone()
UNEVEN_SCALES = torch.tensor([0.005, 0.01, 0.02, 0.001])
IMAGES = [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]


def rounded(x, step):
    settings = (step, 0, -128, 127, torch.int8)
    return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *settings), *settings)


def linear_with_large_bias(x):
    weight = quantized.dequantize_per_tensor(LEVELS, 0.002, 0, -128, 127, torch.int8)
    return rounded(F.linear(rounded(x, 1e-5), weight, BIAS * 400), 10.0)


def rounded_by_channel_then_sliced(x):
    settings = (torch.tensor([0.05]), torch.tensor([0]), 0, -128, 127, torch.int8)
    return quantized.dequantize_per_channel(quantized.quantize_per_channel(x, *settings), *settings)[..., ::2]


def convolution_with_scales_by_input_channel(x):
    weight = quantized.dequantize_per_channel(SQUARE_LEVELS, UNEVEN_SCALES, None, 1, -128, 127, torch.int8)
    return rounded(F.conv2d(rounded(x, 0.046), weight), 0.12)


def returned_in_one_layout_and_rounded_in_another(x):
    variance = x.permute(0, 3, 1, 2).var(1, keepdim=True)
    return variance.permute(0, 2, 3, 1), rounded(variance, 0.044)


def on_flat_background(patch):
    """A large image from a small input."""
    return F.pad(patch, (0, 504, 0, 504), value=0.1)


def norms_and_pools(patch):
    x = on_flat_background(patch)
    norms = [F.instance_norm(x, weight=WEIGHT, bias=BIAS), F.group_norm(x, 2, WEIGHT, BIAS)]
    corners = [norm[..., 4:10, 4:10] for norm in norms]
    return *corners, F.adaptive_avg_pool2d(x, 1), x.mean((2, 3))


def norms_of_whole_images(patch):
    x = F.pad(patch[:, :1], (0, 1016, 0, 1016), value=3.3)
    quarter = x[..., :256, :256]
    return F.layer_norm(quarter, quarter.shape[2:])[..., :12, :12], F.rms_norm(x, x.shape[2:])[..., :12, :12]


def batch_statistics(patch):
    return F.batch_norm(on_flat_background(patch), None, None, WEIGHT, BIAS, training=True)[..., 4:10, 4:10]


PATCH = uniform(1, 4, 8, 8, low=-3, high=3)

CASES = [
    Case("coarse-then-fine-rounding", lambda x: rounded(rounded(x, 1.0), 0.05) + 1, floats(3, 8, scale=2)),
    Case(
        "quantized-pool-with-ceil-mode",
        lambda x: rounded(F.avg_pool2d(rounded(x, 0.05), 3, 2, 1, ceil_mode=True), 0.0113),
        uniform(1, 2, 6, 6),
    ),
    Case("quantized-softmax", lambda x: rounded(rounded(x, 0.05).softmax(-1), 0.0071), floats(8, 3)),
    Case("bias-past-int32", linear_with_large_bias, floats(2, 8, scale=3e-4)),
    Case(
        "float-weight-between-roundings",
        lambda x: rounded(F.conv2d(rounded(x, 0.02), UNEVEN_KERNEL, BIAS), 0.02),
        floats(1, 4, 3, 3),
    ),
    Case("scales-by-input-channel", convolution_with_scales_by_input_channel, floats(1, 4, 3, 3)),
    Case("int8-pair-then-slice", rounded_by_channel_then_sliced, floats(1, 3, 6)),
    Case("rounded-permuted-pooled", lambda x: F.max_pool1d(rounded(x, 0.019).permute(0, 2, 1), 2, 1), floats(4, 8, 4)),
    Case("transposed-times-vector", lambda x, v: x.t() @ v, floats(5, 3), floats(5), pte=True),
    Case(
        "indices-from-ranges",
        lambda x: (x[:, torch.arange(x.shape[1] - 1, -1, -1)], x[:, torch.arange(-2, x.shape[1] - 2)]),
        floats(2, 5),
        dynamic=[{1: Dim.DYNAMIC}],
        also=[(floats(2, 3),)],
    ),
    Case("large-flat-image", norms_and_pools, PATCH, pte=True),
    Case("large-flat-image-of-any-size", norms_and_pools, PATCH, dynamic=IMAGES),
    Case("layer-norms-of-a-large-flat-image", norms_of_whole_images, PATCH),
    Case("returned-and-rounded", returned_in_one_layout_and_rounded_in_another, floats(3, 3, 8, 3)),
    Case("batch-norm-of-a-large-flat-image", batch_statistics, PATCH),
    Case("permuted-scalar", lambda x: x.permute([]), floats(), xnnpack=True),
    Case("clamped-upside-down", lambda x: x.clamp(0.5, -0.5), floats(3, 2), xnnpack=True),
]
