from functools import partial

import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, floats, ints

IMAGES = {0: Dim.DYNAMIC, 2: Dim.AUTO, 3: Dim.AUTO}
WEIGHT = floats(16, 3, 3, 3)
NAN, INF = torch.nan, torch.inf
NOT_FINITE = torch.tensor([[NAN, 1, 1, NAN, NAN, NAN, -INF, -INF, 1, INF], [2, 3, 2, 3, NAN, 0, -INF, -INF, INF, 3]])


def maxima(x):
    return (
        F.max_pool2d(x, 2),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool2d(x, (2, 3), 1, (1, 0), dilation=2, return_indices=True),
    )


def averages(x):
    return (
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, (2, 3), 2, ceil_mode=True, divisor_override=5),
    )


def adaptive(x):
    sizes = (1, (2, 3), (4, 11))
    return [(F.adaptive_avg_pool2d(x, size), F.adaptive_max_pool2d(x, size, return_indices=True)) for size in sizes]


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape[-2:])


CASES = [
    Case("max_pool2d", maxima, floats(2, 3, 6, 7), pte=True),
    Case("max_pool2d-dynamic", maxima, floats(2, 3, 8, 9), dynamic=[IMAGES], also=[(floats(1, 3, 11, 12),)]),
    Case("max_pool2d-first-of-equals", maxima, ints(3, 6, 7, low=0, high=2).float()),
    Case("max_pool2d-not-finite", maxima, NOT_FINITE.repeat(1, 16, 2, 1)),
    Case("max_pool2d-not-finite-float64", maxima, NOT_FINITE.repeat(1, 2, 1).double()),
    Case("max_pool2d-int64-is-exact", maxima, ints(2, 6, 7) + 2**60),
    Case("max_pool2d-narrow-dtypes", lambda x: (maxima(x.to(torch.int8)), maxima(x.bfloat16())), ints(2, 6, 7)),
    Case("max_pool2d-after-convolution", lambda x: maxima(F.conv2d(x, WEIGHT).relu()), floats(1, 3, 9, 8)),
    Case("max_pool2d-after-zero-padding", lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1)), 2), -floats(1, 2, 3, 3).abs()),
    Case(
        "max_pool1d-ceil-starts-inside", partial(F.max_pool1d, kernel_size=2, padding=1, ceil_mode=True), floats(2, 5)
    ),
    Case("max_pool3d", partial(F.max_pool3d, kernel_size=2, padding=1, return_indices=True), floats(2, 3, 4, 5)),
    Case("avg_pool2d", averages, floats(2, 3, 6, 7), pte=True),
    Case("avg_pool2d-dynamic", averages, floats(2, 16, 8, 9), dynamic=[IMAGES], also=[(floats(1, 16, 11, 12),)]),
    Case("avg_pool2d-float64", averages, floats(3, 6, 7, dtype=torch.float64)),
    Case("avg_pool2d-int64-truncates", averages, ints(3, 6, 7) - 2**55),
    Case("avg_pool1d", partial(F.avg_pool1d, kernel_size=3, padding=1), floats(2, 3, 8).half()),
    Case("avg_pool3d", partial(F.avg_pool3d, kernel_size=3, stride=2, padding=1, ceil_mode=True), floats(2, 4, 5, 6)),
    Case("adaptive", adaptive, floats(2, 3, 6, 9)),
    Case("adaptive-dynamic", adaptive, floats(2, 3, 7, 10), dynamic=[IMAGES], also=[(floats(1, 3, 9, 5),)]),
    Case("adaptive-not-finite", adaptive, NOT_FINITE.repeat(1, 2, 1)),
    Case("adaptive-float64", adaptive, floats(3, 5, 7, dtype=torch.float64)),
    Case("adaptive-1d", lambda x: (F.adaptive_avg_pool1d(x, 3), F.adaptive_max_pool1d(x, 3)), floats(2, 3, 7)),
    Case("adaptive-3d", lambda x: (F.adaptive_avg_pool3d(x, 2), F.adaptive_max_pool3d(x, 2)), floats(2, 3, 4, 5)),
    Case("max_unpool2d", unpooled, floats(2, 3, 7, 9), dynamic=[IMAGES], also=[(floats(1, 3, 9, 11),)]),
    Case(
        "max_unpool1d-checks-indices",
        partial(F.max_unpool1d, kernel_size=2),
        floats(1, 2),
        torch.tensor([[1, 2]]),
        invalid=[(floats(1, 2), torch.tensor([[1, 4]])), (floats(1, 2), torch.tensor([[-2, 2]]))],
    ),
]
