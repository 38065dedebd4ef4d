import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, floats, uniform

aten = torch.ops.aten
IMAGES = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
WEIGHT, BIAS, MEAN, VARIANCE = floats(4), floats(4), floats(4), uniform(4, low=0.5, high=2)
KERNEL, MATRIX = floats(4, 4, 3, 3), floats(4, 4)


def by_channel(x, weight, bias, mean, variance):
    return (
        F.batch_norm(x, mean, variance, weight, bias),
        F.batch_norm(x, None, None, weight, None, training=True),
        F.instance_norm(x, weight=weight, bias=bias),
        F.instance_norm(x, mean, variance, use_input_stats=False),
        F.group_norm(x, 2, weight, bias),
        F.group_norm(x, 4, eps=0.5),
    )


def by_row(x, weight, bias):
    return (
        F.layer_norm(x, [4], weight, bias),
        F.layer_norm(x, x.shape[1:]),
        F.layer_norm(x, [4], None, bias, eps=0.5),
        F.rms_norm(x, [4], weight),
        F.rms_norm(x, x.shape[1:], eps=0.5),
    )


def tracked(normalize):
    def run(x, mean, variance):
        mean, variance = mean.clone(), variance.clone()
        return normalize(x, mean, variance), mean, variance

    return run


def statistics(x, weight, bias):
    return (
        aten.native_layer_norm(x, [4], weight, bias, 1e-5),
        aten.native_group_norm(x, weight, bias, 2, 4, 4, 2, 1e-5),
        aten._native_batch_norm_legit.no_stats(x, weight, bias, True, 0.1, 1e-5),
        aten._native_batch_norm_legit_no_training(x, weight, bias, bias, weight.abs(), 0.1, 1e-5),
    )


def after_products(x):
    def normalize(x):
        return F.batch_norm(x, MEAN, VARIANCE, WEIGHT, BIAS)

    rows = x.reshape(-1, 4) @ MATRIX
    products = F.conv2d(x, KERNEL), rows, rows.reshape(-1, 4, 4), x[0] @ MATRIX, (x[1] @ MATRIX).transpose(1, 2)
    return [normalize(product) for product in products]


def in_dtype(dtype, *tensors):
    return [tensor.to(dtype) for tensor in tensors]


PARAMETERS = WEIGHT, BIAS, MEAN, VARIANCE
TRAINING = tracked(lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True, momentum=0.3))

CASES = [
    Case("by-channel", by_channel, floats(2, 4, 3, 5), *PARAMETERS, pte=True),
    Case("by-channel-float64", by_channel, *in_dtype(torch.float64, floats(2, 4, 5, scale=1e-3), *PARAMETERS)),
    Case("by-channel-bfloat16", by_channel, *in_dtype(torch.bfloat16, floats(2, 4, 5), *PARAMETERS)),
    Case("by-channel-half-with-float32-parameters", by_channel, floats(2, 4, 5).half(), *PARAMETERS),
    Case(
        "by-channel-dynamic",
        lambda x: by_channel(x, *PARAMETERS),
        floats(2, 4, 3, 5),
        dynamic=[IMAGES],
        also=[(floats(1, 4, 6, 2),)],
    ),
    Case("batch_norm-after-products", after_products, floats(2, 4, 4, 4)),
    Case("batch_norm-tracks", TRAINING, floats(3, 4, 5), MEAN, VARIANCE),
    Case("batch_norm-tracks-rows", TRAINING, *in_dtype(torch.float64, floats(3, 4), MEAN, VARIANCE)),
    Case("instance_norm-tracks", tracked(F.instance_norm), floats(3, 4, 5), MEAN, VARIANCE),
    Case(
        "batch_norm_with_update",
        tracked(lambda x, mean, variance: aten._batch_norm_with_update(x, WEIGHT, BIAS, mean, variance, 0.1, 1e-5)),
        floats(3, 4, 5),
        MEAN,
        VARIANCE,
    ),
    Case("by-row", by_row, floats(2, 3, 4), WEIGHT, BIAS, pte=True),
    Case("by-row-float64", by_row, *in_dtype(torch.float64, floats(2, 3, 4, scale=1e-3), WEIGHT, BIAS)),
    Case("by-row-half-squares-overflow", by_row, *in_dtype(torch.float16, floats(2, 3, 4, scale=1e3), WEIGHT, BIAS)),
    Case("by-row-half-tiny", by_row, *in_dtype(torch.float16, floats(2, 3, 4, scale=1e-3), WEIGHT, BIAS)),
    Case("layer_norm-half-with-float32-parameters", lambda x: F.layer_norm(x, [4], WEIGHT, BIAS), floats(3, 4).half()),
    Case(
        "by-row-dynamic",
        lambda x: by_row(x, WEIGHT, BIAS),
        floats(2, 3, 4),
        dynamic=[{0: Dim.DYNAMIC, 1: Dim.AUTO}],
        also=[(floats(1, 5, 4),), (floats(0, 5, 4),)],
    ),
    Case("statistics", statistics, floats(2, 4, 4), WEIGHT, BIAS),
    Case("statistics-bfloat16", statistics, *in_dtype(torch.bfloat16, floats(2, 4, 4), WEIGHT, BIAS)),
    Case("fused_rms_norm", lambda x: aten._fused_rms_norm(x, [4], WEIGHT, None), floats(2, 3, 4)),
]
