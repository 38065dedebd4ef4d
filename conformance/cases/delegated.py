"""Layers that XNNPACK takes over in a `.pte`. `test_xnnpack.py` has the rest of its nodes."""

import torch
import torch.nn.functional as F

from conformance.case import Case, floats

KERNEL, BIAS, MATRIX = floats(4, 4, 3, 2), floats(4), floats(4, 6)

LAYERS = {
    "convolution": lambda x: F.conv2d(x, KERNEL, BIAS, (2, 1), 1).relu(),
    "deconvolution": lambda x: F.conv_transpose2d(x, KERNEL, BIAS, 2),
    "max-pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "average-pool": lambda x: F.avg_pool2d(x, 2, 2, count_include_pad=False),
    "mean": lambda x: x.mean((-1, -2), keepdim=True),
    "linear": lambda x: torch.softmax(F.linear(x, MATRIX, BIAS), -1),
}

CASES = [Case(name, layer, floats(2, 4, 5, 6), xnnpack=True) for name, layer in LAYERS.items()]
