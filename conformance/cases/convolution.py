from functools import partial

import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, bools, floats, ints

IMAGES = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
WEIGHT, BIAS = floats(4, 2, 3, 2), floats(4)
DOUBLE = {"dtype": torch.float64}


def both_ways(x, weight, bias):
    settings = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
    return F.conv2d(x, weight, bias, **settings), F.conv_transpose2d(x, weight, bias, output_padding=(1, 0), **settings)


def unfold_and_fold(x):
    settings = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}
    columns = F.unfold(x, **settings)
    return columns, F.fold(columns, x.shape[-2:], **settings)


CASES = [
    Case("conv2d", both_ways, floats(2, 4, 6, 7), WEIGHT, BIAS, pte=True),
    Case("conv2d-unbatched", both_ways, floats(4, 6, 7), WEIGHT, BIAS),
    Case("conv2d-half", both_ways, floats(2, 4, 6, 7).half(), WEIGHT.half(), BIAS.half()),
    Case("conv2d-int64-is-exact", both_ways, ints(2, 4, 6, 7) + 2**55, ints(4, 2, 3, 2), ints(4)),
    Case(
        "conv2d-dynamic",
        lambda x: (both_ways(x, WEIGHT, BIAS), both_ways(x.double(), WEIGHT.double(), BIAS.double())),
        floats(2, 4, 6, 7),
        dynamic=[IMAGES],
        also=[(floats(3, 4, 9, 8),)],
    ),
    Case("conv1d-same-is-lopsided", partial(F.conv1d, padding="same", dilation=2), floats(2, 3, 9), floats(2, 3, 4)),
    Case("conv3d-valid", partial(F.conv3d, padding="valid", stride=2), floats(1, 2, 5, 4, 6), floats(3, 2, 2, 3, 1)),
    Case("conv3d-float64", partial(F.conv3d, padding=1), floats(2, 4, 3, 5, **DOUBLE), floats(3, 2, 2, 3, 1, **DOUBLE)),
    Case("conv-uint8-wraps", F.conv1d, ints(1, 2, 5, dtype=torch.uint8), ints(3, 2, 2, dtype=torch.uint8)),
    Case(
        "conv_transpose-output-padding-past-stride",
        partial(F.conv_transpose1d, stride=2, padding=1, output_padding=3, dilation=4),
        floats(2, 3, 4),
        floats(3, 2, 3),
        floats(2),
    ),
    Case("conv_transpose3d", partial(F.conv_transpose3d, stride=2), floats(1, 2, 2, 3, 2), floats(2, 3, 2, 1, 3)),
    Case("conv_tbc", partial(torch.conv_tbc, pad=1), floats(5, 2, 3), floats(3, 3, 4), floats(4)),
    Case("unfold-fold", unfold_and_fold, floats(2, 3, 5, 6), dynamic=[IMAGES], also=[(floats(3, 3, 7, 9),)]),
    Case("unfold-fold-unbatched-bool", unfold_and_fold, bools(3, 5, 6)),
]
