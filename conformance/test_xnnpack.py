"""Programs delegated to XNNPACK, in floating point."""

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn
from torch.export import Dim

from conformance.case import floats
from conformance.exporting import export, save_pte
from conformance.runtime import Model, assert_runs_like, each, on_executorch

torch.manual_seed(0)


def unary(x):
    functions = torch.sigmoid, torch.floor, torch.ceil, torch.neg, torch.abs, torch.tanh, torch.exp, torch.sin
    functions += torch.cos, F.hardswish, F.gelu, F.relu, F.relu6, torch.square
    positive = x.abs() + 1
    limited = x.clamp(min=-0.5), x.clamp(max=0.5), F.leaky_relu(x, 0.3), F.elu(x, 0.7), x.softmax(-1)
    return *(function(x) for function in functions), *limited, positive.sqrt(), positive.rsqrt(), positive.log()


def binary(x, row, scalar):
    functions = torch.add, torch.sub, torch.mul, torch.div, torch.minimum, torch.maximum
    scalars = scalar * scalar, scalar - x, x * 2, (x + row).relu(), scalar.sigmoid()
    return *(function(row, x) for function in functions), *scalars


def rearranged(x):
    parts = [x, x.abs(), x.neg(), x.sin(), x.cos(), x.tanh()]
    joined = [torch.cat(parts[:count], count - 3) for count in range(2, 7)]
    return (
        *joined,
        x[:, 1:, :-1, 2:4],
        x.permute(3, 0, 2, 1).abs(),
        F.pad(x, (1, 0, 2, 1), value=3.0),
        x.view(6, -1) + 1,
    )


def after_convolution(self, x, row):
    y = self.conv(x)
    joined = torch.cat([y, y.sigmoid()], 1), torch.cat([y, y], -1)
    moved = y[:, 1:3, 1:], F.pad(y, (1, 2, 0, 1, 1, 0)), y.flatten(1) + 1, y.permute(0, 2, 3, 1).softmax(-1)
    return *joined, *moved, y * self.scale, y + row, y.softmax(-1), self.prelu(y), y * y.mean((2, 3), keepdim=True)


def pooled(x):
    maxima = F.max_pool2d(x, 2, 2), F.max_pool2d(x, (3, 2), (2, 1), (1, 0)), F.max_pool2d(x, 2, 1, dilation=2)
    ceiled = F.max_pool2d(x, 3, 2, ceil_mode=True), F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
    averages = F.avg_pool2d(x, 2, 2, count_include_pad=False), F.avg_pool2d(x, (3, 2), 2, 1, count_include_pad=False)
    resized = [F.interpolate(x, (5, 11), mode="bilinear", align_corners=corners) for corners in (False, True)]
    return *maxima, *ceiled, *averages, *resized, x.mean((-1, -2), keepdim=True), F.adaptive_avg_pool2d(x, 1)


def products(self, x, y):
    return x @ y, x @ y.transpose(1, 2), self.linear(x).relu(), x[0] @ self.weight, self.linear(x[0, 0])


def convolutions():
    return each(
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2)),
        nn.Conv2d(4, 6, 3, groups=2, bias=False),
        nn.Conv2d(4, 4, 3, padding=1, groups=4),
        nn.Conv2d(4, 12, (2, 3), groups=4),
        nn.Sequential(nn.Conv2d(4, 4, 2, padding="same"), nn.BatchNorm2d(4), nn.ReLU6()),
        nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 0)),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, groups=2, dilation=2),
        nn.ConvTranspose2d(4, 4, 2, 2, groups=4, bias=False),
    )


def convolved():
    return Model(after_convolution, conv=nn.Conv2d(3, 4, 2), scale=floats(4, 1, 1), prelu=nn.PReLU(4))


def channels_last(tensor):
    return tensor.to(memory_format=torch.channels_last)


IMAGES = {0: Dim.AUTO(max=2), 2: Dim.AUTO(max=8), 3: Dim.AUTO(max=9)}
# A model, the calls to compare, and what varies between them.
CASES = {
    "unary": (unary, [(floats(2, 3, 4),)], None),
    "binary": (binary, [(floats(2, 3, 4), floats(3, 1), floats())], None),
    "rearranged": (rearranged, [(floats(2, 3, 4, 5),)], None),
    "convolutions": (convolutions(), [(floats(2, 4, 8, 9),), (floats(1, 4, 5, 6),)], [IMAGES]),
    "conv1d": (
        each(nn.Conv1d(4, 6, 3, 2, 1), nn.Conv1d(4, 8, 3, dilation=2, groups=4), nn.Conv1d(4, 2, 1, groups=2)),
        [(floats(2, 4, 9),), (floats(2, 4, 6),)],
        [{2: Dim.AUTO(max=9)}],
    ),
    "after-convolution": (convolved(), [(floats(2, 3, 5, 6), floats(5))], None),
    "pooled": (pooled, [(floats(2, 3, 8, 9),), (floats(1, 3, 7, 6),)], [IMAGES]),
    "products": (
        Model(products, linear=nn.Linear(4, 5), weight=floats(4, 2)),
        [(floats(2, 3, 4), floats(2, 4, 4)), (floats(2, 1, 4), floats(2, 4, 4))],
        [{1: Dim.AUTO(max=3)}, None],
    ),
    "indices": (lambda x: torch.max(x.abs(), 2, keepdim=True), [(floats(2, 3, 4, 5),)], None),
    "channels-last": (
        each(nn.Conv2d(3, 4, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Sequential(nn.Conv2d(3, 2, 1), nn.Flatten())),
        [(channels_last(floats(2, 3, 5, 6)),)],
        None,
    ),
    "to-channels-last": (
        Model(lambda self, x: self.conv(channels_last(x + 1)).contiguous() * 2, conv=nn.Conv2d(3, 4, 2)),
        [(floats(2, 3, 5, 6),)],
        None,
    ),
    "float16": (
        each(nn.Conv2d(3, 4, 2), nn.Linear(6, 2), nn.Sigmoid(), nn.MaxPool2d(2), nn.Hardswish()).half(),
        [(floats(2, 3, 5, 6).half(),)],
        None,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_executorch(name, tmp_path):
    model, calls, dynamic = CASES[name]
    path = save_pte(export(model, calls[0], dynamic), tmp_path / "model.pte", XnnpackPartitioner())
    module = assert_runs_like(on_executorch(path), path, calls)
    assert "XnnpackBackend" in module.method_meta("forward")["backends"]
