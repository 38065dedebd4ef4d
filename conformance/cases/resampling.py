from functools import partial

import torch
import torch.nn.functional as F
from torch.export import Dim

from conformance.case import Case, floats, ints

IMAGES = {0: Dim.DYNAMIC, 2: Dim.AUTO, 3: Dim.AUTO}
WEIGHT = floats(16, 3, 1, 1)
SCALES = 2, 3, 0.5, 0.6, 1.1, 1.5, 2.1


def resized(x, **settings):
    """Scales of 1.1 and 2.1 keep or double a short axis, for which some of PyTorch's kernels ignore the scale."""
    sizes = 3, 13, [size + 1 for size in x.shape[2:]]
    scaled = [F.interpolate(x, scale_factor=scale, **settings) for scale in SCALES]
    return scaled, [F.interpolate(x, size, **settings) for size in sizes]


def image_cases(name, **settings):
    function = partial(resized, **settings)
    return [
        Case(name, function, floats(2, 2, 5, 7)),
        Case(f"{name}-float64", function, floats(1, 2, 5, 7, dtype=torch.float64)),
        Case(f"{name}-uint8", function, ints(1, 3, 5, 7, low=0, high=256, dtype=torch.uint8)),
        Case(f"{name}-dynamic", function, floats(2, 2, 15, 17), dynamic=[IMAGES], also=[(floats(1, 2, 14, 21),)]),
    ]


def sampled(x, grid, modes=("bilinear", "nearest", "bicubic"), paddings=("zeros", "border", "reflection")):
    return [
        F.grid_sample(x, grid, mode, padding, align)
        for mode in modes
        for padding in paddings
        for align in (False, True)
    ]


def transformed(x, theta):
    grids = [torch.ops.aten.affine_grid_generator(theta, x.shape, align) for align in (False, True)]
    return grids, F.grid_sample(x, grids[0], align_corners=False)


BLOCKED = {"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}
FAR = torch.tensor([[[[x, 0.3] for x in (torch.nan, torch.inf, -torch.inf, 1e30, -1e10)]]])

CASES = [
    *image_cases("nearest", mode="nearest"),
    *image_cases("nearest-exact", mode="nearest-exact"),
    *image_cases("bilinear", mode="bilinear"),
    *image_cases("bilinear-aligned", mode="bilinear", align_corners=True),
    *image_cases("bicubic", mode="bicubic"),
    *image_cases("bilinear-antialias", mode="bilinear", antialias=True),
    *image_cases("bicubic-antialias", mode="bicubic", antialias=True),
    Case("lanczos", partial(resized, mode="lanczos", antialias=True), floats(1, 2, 5, 7)),
    Case("nearest-1d", partial(resized, mode="nearest"), floats(2, 2, 7)),
    Case("nearest-3d", partial(resized, mode="nearest"), floats(1, 2, 3, 4, 5).half()),
    Case("nearest-large", partial(F.interpolate, scale_factor=(1.1, 2.1)), floats(1, 1, 5, 70)),
    Case("nearest-step-rounds-down", partial(F.interpolate, scale_factor=41), floats(1, 1, 4)),
    Case("linear", partial(resized, mode="linear"), floats(2, 2, 7)),
    Case("linear-aligned-to-one", partial(F.interpolate, size=1, mode="linear", align_corners=True), floats(2, 2, 7)),
    Case("trilinear", partial(resized, mode="trilinear"), floats(1, 2, 3, 4, 5).bfloat16()),
    Case(
        "doubled",
        lambda x: [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic")],
        floats(2, 3, 4, 5),
        dynamic=[IMAGES],
        also=[(floats(1, 3, 3, 4),)],
        pte=True,
    ),
    Case(
        "after-convolution",  # onnxruntime then has kernels of another layout
        lambda x: [resized(F.conv2d(x, WEIGHT), **settings) for settings in BLOCKED],
        floats(1, 3, 4, 6),
    ),
    Case("grid_sample", sampled, floats(2, 3, 4, 5), floats(2, 3, 6, 2, scale=2)),
    Case("grid_sample-ties", sampled, floats(1, 2, 4, 5).double(), ints(1, 9, 9, 2, low=-16, high=17).double() / 4),
    Case("grid_sample-far", partial(sampled, paddings=("zeros", "border")), floats(1, 1, 3, 4), FAR),
    Case(
        "grid_sample-3d", partial(sampled, modes=("bilinear", "nearest")), floats(1, 2, 3, 4, 5), floats(1, 2, 3, 4, 3)
    ),
    Case(
        "affine_grid",
        transformed,
        floats(2, 3, 4, 5),
        floats(2, 2, 3),
        dynamic=[{0: Dim.DYNAMIC}] * 2,
        also=[(floats(3, 3, 4, 5), floats(3, 2, 3))],
    ),
    Case("affine_grid-3d", transformed, floats(1, 1, 3, 4, 5), floats(1, 3, 4)),
]
