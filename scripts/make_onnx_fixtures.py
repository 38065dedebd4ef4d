"""Exports the `.onnx` programs that onnxruntime would get wrong, with PyTorch's answers, to tests/fixtures/onnx.

Each is `NAME.onnx`, with `NAME.npz` for its calls, whose arrays are named `CALL.in.INDEX` and `CALL.out.INDEX`.
"""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.case import floats, ints, uniform
from conformance.exporting import Function, eager, to_values

FOLDER = Path(__file__).parents[1] / "tests/fixtures/onnx"

WEIGHT = floats(4)
BIAS = floats(4)
KERNEL = floats(4, 4, 1, 1, scale=0.1)
UNEVEN_KERNEL = KERNEL * torch.tensor([300.0, 1, 1, 1]).reshape(4, 1, 1, 1)


@dataclass(frozen=True)
class Export:
    name: str
    function: Callable[..., Any]
    calls: Sequence[Sequence[Tensor]]
    """The first is the export's example. A size varies if a later call has another."""
    opset: int = 17
    dynamo: bool = False


def rounded(x: Tensor, step: float, zero_point: int = 0) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x, step, zero_point, -128, 127)


def rounded_by_channel(x: Tensor) -> Tensor:
    steps = torch.tensor([0.02, 0.03, 0.05])
    return torch.fake_quantize_per_channel_affine(x, steps, torch.zeros(3, dtype=torch.int32), 1, -128, 127)


def rms(x: Tensor, dim: int = -1, power: int = 2, keepdim: bool = True) -> Tensor:
    return x / torch.sqrt(x.pow(power).mean(dim, keepdim=keepdim) + 1e-5)


def centred(x: Tensor, dim: int = -1) -> Tensor:
    return x - x.mean(dim, keepdim=True)


def true_norms(x: Tensor) -> list[Tensor]:
    llama = WEIGHT * (x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6))
    return [rms(x) * WEIGHT, llama, F.layer_norm(x, [4], WEIGHT, BIAS), rms(centred(x)) * WEIGHT]


def false_norms(x: Tensor) -> list[Tensor]:
    """Each has an input of its own, since a node that two of them shared would stop a fusion."""
    return [
        rms(x, keepdim=False) * WEIGHT,
        rms(x + 1, dim=0) * WEIGHT,
        rms(centred(x + 2), power=4) * WEIGHT + BIAS,
        rms(centred(x + 3, 0)) * WEIGHT + BIAS,
        rms(x + 4) * WEIGHT[:, None],
    ]


def resized_channels_last(x: Tensor) -> list[Tensor]:
    image = x.permute(0, 3, 1, 2)
    modes = ("nearest", "bilinear", "bicubic")
    return [F.interpolate(image, size=(7, 9), mode=mode).permute(0, 2, 3, 1) for mode in modes]


def by_ranges(x: Tensor) -> list[Tensor]:
    length = x.shape[1]
    return [x[:, torch.arange(length - 1, -1, -1)], x[:, torch.arange(-2, length - 2)]]


def accumulated(x: Tensor, index: Tensor) -> Tensor:
    repeated = index.repeat(2000)
    return x.index_put((repeated,), torch.ones(repeated.shape[0], *x.shape[1:]), accumulate=True)


def accumulated_by_pairs(x: Tensor, rows: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    return x.index_put((rows, columns), values, accumulate=True)


def flat_image(side: int) -> Tensor:
    """A patch of detail on a plain background."""
    image = torch.full((1, 4, side, side), 0.1)
    image[..., :8, :8] = uniform(1, 4, 8, 8, low=-3, high=3)
    return image


def long_sums(x: Tensor) -> list[Tensor]:
    norms = [F.instance_norm(x, weight=WEIGHT, bias=BIAS), F.group_norm(x, 2, WEIGHT, BIAS)]
    columns = x.reshape(-1, 4)
    corners = [norm[..., 6:10, 6:10] for norm in norms]
    return [*corners, F.adaptive_avg_pool2d(x, 1), x.mean((2, 3)), columns.sum(0), columns.cumsum(0)[-1]]


class QuantizedLayer(torch.nn.Module):
    """A convolution between roundings. With no `weight_step`, its weight stays in float."""

    def __init__(self, weight: Tensor, bias: Tensor, input_step: float, weight_step: float | None, step: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight)
        self.bias = torch.nn.Parameter(bias)
        self.steps = input_step, weight_step, step

    def forward(self, x: Tensor) -> Tensor:
        input_step, weight_step, step = self.steps
        weight = self.weight if weight_step is None else rounded(self.weight, weight_step)
        return rounded(F.conv2d(rounded(x, input_step), weight, self.bias), step)


class WeightOnly(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(floats(32, 4))

    def forward(self, x: Tensor) -> Tensor:
        return x @ rounded(self.weight, 0.02)


class Dequantize(torch.autograd.Function):
    """Exports a constant of integers as DequantizeLinear, which PyTorch's own operators do only for 8 bits."""

    @staticmethod
    def forward(context: Any, levels: Tensor, scale: float) -> Tensor:
        return levels * scale

    @staticmethod
    def symbolic(graph: Any, levels: Any, scale: float) -> Any:
        return graph.op("DequantizeLinear", levels, graph.op("Constant", value_t=torch.tensor(scale)))


class BiasAtAnotherScale(WeightOnly):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("levels", ints(4, low=-9000, high=9000, dtype=torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        return rounded(super().forward(rounded(x, 0.025)) + Dequantize.apply(self.levels, 0.0013), 0.25)


def returned_then_transposed(x: Tensor) -> list[Tensor]:
    returned = x.sin() * 5
    return [returned, rounded(returned.t(), 0.018)]


def product_of_activations(x: Tensor, y: Tensor) -> list[Tensor]:
    returned = rounded(y.t() * 2, 0.02)
    return [returned, rounded(x, 0.01) @ returned]


def pooled_past_the_edge(x: Tensor) -> list[Tensor]:
    """`ceil_mode` would start a last window in the padding, which PyTorch leaves out."""
    averaged = F.avg_pool2d(x, 2, 2, 1, ceil_mode=True)
    twice = F.max_pool2d(averaged, (2, 1), 2, ceil_mode=True)
    return [averaged @ WEIGHT, twice.flatten(1) @ WEIGHT]


EXPORTS = [
    Export("transposed-times-vector", lambda x, v: x.t() @ v, [(floats(5, 3), floats(5)), (floats(3, 3), floats(3))]),
    Export("vector-times-transposed", lambda v, x: v @ x.transpose(1, 2), [(floats(4), floats(2, 4, 4))]),
    Export(
        "transpose-cast-product",
        lambda x, y: x.permute(1, 2, 3, 0).float() @ y,
        [(floats(1, 3, 2, 2).half(), floats(1, 2))],
    ),
    Export(
        "same-padding-dilated",
        lambda x, w: F.conv2d(x, w, padding="same", dilation=(2, 3)),
        [(floats(1, 2, 6, 7), floats(3, 2, 3, 2))],
    ),
    Export("bias-at-another-scale", BiasAtAnotherScale(), [(floats(2, 3, 32),)]),
    Export("coarse-then-fine", lambda x: rounded(rounded(x, 1.0), 0.05) + 1, [(floats(3, 8, scale=2),)]),
    Export(
        "quantized-pool-with-ceil-mode",
        lambda x: rounded(F.avg_pool2d(rounded(x, 0.05), 3, 2, 1, ceil_mode=True), 0.0113),
        [(uniform(1, 2, 6, 6),)],
        opset=19,
    ),
    Export("quantized-layer", QuantizedLayer(KERNEL, BIAS / 4, 0.02, 0.002, 0.01), [(floats(1, 4, 3, 3),)]),
    Export("bias-past-int32", QuantizedLayer(KERNEL, BIAS * 400, 1e-5, 0.002, 10.0), [(floats(1, 4, 3, 3) / 3000,)]),
    Export("float-weight", QuantizedLayer(UNEVEN_KERNEL, BIAS / 4, 0.02, None, 0.01), [(floats(1, 4, 3, 3),)]),
    Export(
        "largest-int8-products",
        QuantizedLayer(torch.full((4, 64, 1, 1), 1.27), BIAS, 0.01, 0.01, 1.0),
        [(uniform(1, 64, 3, 3, low=1.1, high=1.25),)],
    ),
    Export("quantized-softmax", lambda x: rounded(rounded(x, 0.05).softmax(-1), 0.0071), [(floats(8, 3),)]),
    Export("scales-by-channel", lambda x: rounded_by_channel(rounded_by_channel(x).sigmoid()), [(floats(2, 3),)]),
    Export("returned-then-transposed", returned_then_transposed, [(floats(3, 4),)]),
    Export("product-of-signed-activations", product_of_activations, [tuple(uniform(2, 3, 8, low=1.1, high=1.25))]),
    Export("scaled-float64-product", lambda x: (x @ x / 3) % 1, [(floats(3, 3, dtype=torch.float64, scale=1000),)]),
    Export("float-times-int8-weight", WeightOnly(), [(floats(5, 32),)]),
    Export("windows-in-padding", pooled_past_the_edge, [(floats(2, 1, 5, 7),)]),
    Export("ranges-as-indices", by_ranges, [(floats(2, 5),), (floats(2, 3),)]),
    Export("true-norms", true_norms, [(floats(2, 3, 4),), (floats(1, 5, 4),)], opset=14),
    Export(
        "norms-of-a-vector", lambda x: [rms(x) * WEIGHT, WEIGHT * rms(centred(x + 1)) + BIAS], [(floats(4),)], opset=14
    ),
    Export("false-norms", false_norms, [(floats(4, 4),)], opset=14),
    Export("resize-between-permutes", resized_channels_last, [(floats(1, 5, 6, 3),), (floats(2, 12, 17, 3),)]),
    Export(
        "accumulating-scatter",
        accumulated,
        [(floats(4, 16).round(), ints(50, low=-4, high=4)), (floats(4, 16).round(), ints(7, low=0, high=1))],
        opset=20,
        dynamo=True,
    ),
    Export(
        "scatter-by-pairs",
        accumulated_by_pairs,
        [(floats(3, 4, 2), ints(n, low=-3, high=3), ints(n, low=-4, high=4), floats(n, 2)) for n in (30, 0)],
        opset=20,
        dynamo=True,
    ),
    Export("long-sums-opset-11", long_sums, [(flat_image(16),), (flat_image(512),)], opset=11),
    Export("long-sums-opset-21", long_sums, [(flat_image(16),), (flat_image(512),)], opset=21, dynamo=True),
]


def save(export: Export) -> None:
    path = FOLDER / f"{export.name}.onnx"
    example = tuple(export.calls[0])
    names = [f"x{index}" for index in range(len(example))]
    varying = [
        [
            axis
            for axis, size in enumerate(tensor.shape)
            if any(call[index].shape[axis] != size for call in export.calls)
        ]
        for index, tensor in enumerate(example)
    ]
    if export.dynamo:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in varying)
        sizes = {"dynamic_shapes": (shapes,), "external_data": False, "verbose": False}
    else:
        sizes = {"dynamic_axes": dict(zip(names, varying, strict=True)), "input_names": names}
    model = Function(export.function).eval()
    torch.onnx.export(model, example, path, opset_version=export.opset, dynamo=export.dynamo, **sizes)
    _forget_this_machine(path)

    arrays = {}
    for number, inputs in enumerate(export.calls):
        for kind, values in (("in", to_values(inputs)), ("out", eager(export.function, inputs))):
            arrays |= {f"{number}.{kind}.{index}": value for index, value in enumerate(values)}
    np.savez_compressed(path.with_suffix(".npz"), **arrays)


def _forget_this_machine(path: Path) -> None:
    """The exporter notes each node's stack trace."""
    model = onnx.load(path)
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input, *model.graph.output):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    onnx.save(model, path)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for item in EXPORTS:
        save(item)
