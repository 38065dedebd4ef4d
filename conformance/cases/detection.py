"""These rows need torchvision, and are left out where it is not installed."""

from functools import partial
from importlib.util import find_spec

import torch
from torch.export import Dim

from conformance.case import Case, floats, ints, uniform

COUNT = {0: Dim("count")}


def boxes(count):
    corners = uniform(count, 2, low=-3, high=9)
    return torch.cat([corners, corners + uniform(count, 2, low=-1, high=8)], 1)


def regions(*images):
    return torch.cat([torch.tensor(images).unsqueeze(1), boxes(len(images))], 1)


def table():
    from torchvision import ops

    def aligned(x, rois):
        return [ops.roi_align(x, rois, (2, 3), 0.7, ratio, align) for ratio in (-1, 2) for align in (False, True)]

    def deformed(x, offset, weight, bias, mask):
        convolve = partial(ops.deform_conv2d, x, offset, weight, stride=(2, 1), padding=(1, 0), dilation=(1, 2))
        return convolve(), convolve(bias=bias, mask=mask)

    nms = partial(ops.nms, iou_threshold=0.3)
    operands = floats(2, 4, 6, 7), floats(2, 24, 3, 5, scale=2), floats(6, 2, 3, 2), floats(6), floats(2, 12, 3, 5)
    return [
        Case("nms", nms, boxes(60), floats(60), dynamic=[COUNT, COUNT], also=[(boxes(n), floats(n)) for n in (9, 200)]),
        Case("nms-ties", nms, boxes(60).round(), torch.tensor([1, 0, torch.nan, -torch.inf])[ints(60, low=0, high=4)]),
        Case("nms-overlap-at-threshold", nms, torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1], [0, 5, 1, 6]]), floats(3)),
        Case("nms-float64", nms, boxes(4).double(), floats(4).double(), refused="NonMaxSuppression for float64"),
        Case(
            "roi_align",
            aligned,
            floats(2, 3, 6, 7),
            regions(0, 1, 1),
            dynamic=[None, COUNT],
            also=[(floats(2, 3, 6, 7), regions(*[0, 1] * n)) for n in (0, 30)],
        ),
        Case("roi_align-float64", aligned, floats(2, 3, 6, 7).double(), regions(1, 0).double()),
        Case("deform_conv2d", deformed, *operands),
        Case("deform_conv2d-float64", deformed, *(operand.double() for operand in operands)),
    ]


CASES = table() if find_spec("torchvision") else []
