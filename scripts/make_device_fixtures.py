"""Writes tests/fixtures/devices: programs as a machine with a GPU exports them. `make fixtures`.

No GPU is needed, because export traces with fake tensors, which can claim any device. The answers are eager PyTorch's
on the CPU, with the copies and the casts that the device would make written out.
"""

import contextlib
import copy
import json
import shutil
import warnings
import zipfile
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn, randn
from torch._export.serde.schema import Device
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.pt2_archive import _package as packaging
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.exporting import Function, eager, save_pt2, to_values
from torchless_service._wire.responses import dump_json
from torchless_service._wire.values import encode

FOLDER = Path(__file__).parents[1] / "tests/fixtures/devices"


def exported_on(device: str, model: nn.Module, inputs: tuple[Tensor, ...], decompose: bool) -> ExportedProgram:
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: Tensor) -> Tensor:
        with mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    moved = copy.deepcopy(model)
    for module in moved.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(fake(parameter), requires_grad=False))
    program = torch.export.export(moved, tuple(map(fake, inputs)))
    if decompose:
        program = program.run_decompositions()
    for node in program.graph.nodes:
        node.meta.pop("from_node", None)  # it holds the addresses of Python objects, which differ from run to run
    program.state_dict.update(model.state_dict(keep_vars=True))
    program.example_inputs = (inputs, {})
    return program


@contextlib.contextmanager
def saving_from(device: str) -> Iterator[None]:
    """Has torch save CPU tensors as it saves those of `device`: labelled so, and by way of a dense copy."""
    describe = packaging.serialize_tensor_meta
    to_bytes = packaging._get_raw_tensor_bytes

    def labelled(tensor: Tensor) -> Any:
        meta = describe(tensor)
        meta.device = Device(device, 0)
        return meta

    with (
        mock.patch.object(packaging, "serialize_tensor_meta", labelled),
        mock.patch.object(packaging, "_get_raw_tensor_bytes", lambda tensor: to_bytes(tensor.clone())),
        mock.patch("torch.serialization.location_tag", return_value=f"{device}:0"),
    ):
        yield


def store(
    name: str,
    device: str,
    model: Callable[..., Any],
    reference: Callable[..., Any],
    *inputs: Tensor,
    around: contextlib.AbstractContextManager[Any] | None = None,
    decompose: bool = False,
) -> None:
    """`around` is open while the model is exported."""
    with around or contextlib.nullcontext():
        program = exported_on(device, Function(model), inputs, decompose)
    with contextlib.nullcontext() if device == "cpu" else saving_from(device):
        saved = zipfile.ZipFile(save_pt2(program, BytesIO()))
    with zipfile.ZipFile(FOLDER / f"{name}.pt2", "w") as small:
        for entry in saved.infolist():
            small.writestr(zipfile.ZipInfo(entry.filename), saved.read(entry), zipfile.ZIP_DEFLATED)
    with sdpa_kernel(SDPBackend.MATH):  # which rounds to half precision only once, unlike the fused kernels
        outputs = eager(reference, inputs)
    answers = {"inputs": [*map(encode, to_values(inputs))], "outputs": [*map(encode, outputs)]}
    (FOLDER / f"{name}.json").write_text(json.dumps(json.loads(dump_json(answers))) + "\n")


def writes_after(*moves: Callable[[Tensor], Tensor]) -> Callable[[Tensor], list[Tensor]]:
    """Writes to a tensor and to what each move makes of it, which shows whether the two share memory."""

    def function(x: Tensor) -> list[Tensor]:
        results = []
        for move in moves:
            source = x * 2
            moved = move(source)
            moved.add_(100)
            source.mul_(3)
            results += [source, moved]
        return results

    return function


def moves() -> None:
    to = torch.ops.aten.to  # `Tensor.to` asks the device's driver about some of these
    away = [
        lambda x: x.cpu(),
        lambda x: x.to("cpu", torch.float32, non_blocking=True),
        lambda x: x.to(torch.ones(1)),
        lambda x: to.other(x, torch.ones(1)),
        lambda x: x.type_as(torch.ones(1)),
        lambda x: x.to("cuda:1"),
        lambda x: x.cpu().to(x),
        lambda x: to.dtype_layout(x, device="mps:0"),
        lambda x: to.dtype_layout(x, device="xpu:0"),
    ]
    nowhere = [lambda x: x.to("cuda:0"), lambda x: x.to(x), lambda x: x.type_as(x), lambda x: x.float()]
    store("moves", "cuda", writes_after(*away), writes_after(*[torch.clone] * len(away)), randn(2, 3))
    store("moves-in-place", "cuda", writes_after(*nowhere), writes_after(*[lambda x: x] * len(nowhere)), randn(2, 3))
    store("move-from-mps", "mps", writes_after(away[0]), writes_after(torch.clone), randn(2, 3))
    store("move-to-cuda", "cpu", writes_after(nowhere[0]), writes_after(torch.clone), randn(2, 3))


class Views(nn.Module):
    """Its weights are views of larger tensors. The last two share one, as the weights of a cuDNN layer do."""

    def __init__(self) -> None:
        super().__init__()
        flat = randn(20)
        views = [randn(3, 2).t(), randn(2, 6)[:, 3:], randn(6, 2)[3:].t(), randn(2, 1).expand(2, 3)]
        views += [flat[2:8].view(2, 3), flat[8:14].view(2, 3)]
        self.weights = nn.ParameterList(nn.Parameter(view, requires_grad=False) for view in views)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x * weight for weight in self.weights]


def block(x: Tensor, weight: Tensor, mask: Tensor) -> list[Tensor]:
    hidden = F.linear(x, weight)
    attended = F.scaled_dot_product_attention(hidden, hidden, hidden, mask)
    return [hidden, attended, hidden.softmax(-1), hidden.exp(), F.layer_norm(hidden, [8]), F.mse_loss(hidden, attended)]


def block_under_cuda_autocast(x: Tensor, weight: Tensor, mask: Tensor) -> list[Tensor]:
    hidden = F.linear(x.half(), weight.half())
    attended = F.scaled_dot_product_attention(hidden, hidden, hidden, mask.half())
    wide = hidden.float()
    return [hidden, attended, wide.softmax(-1), wide.exp(), F.layer_norm(wide, [8]), F.mse_loss(wide, attended.float())]


def under(device: str, function: Callable[..., Any], enabled: bool = True) -> Callable[..., Any]:
    def wrapped(*inputs: Tensor) -> Any:
        with torch.autocast(device, enabled=enabled):
            return function(*inputs)

    return wrapped


def half_attention(x: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(x.half(), x.half(), x.half(), mask)


def autocasts() -> None:
    # Small integers add up exactly in any dtype. Rounded to half precision, the mask's first row hides every key.
    mask = torch.zeros(4, 4)
    mask[0] = torch.finfo(torch.float32).min
    inputs = (torch.randint(-2, 3, (1, 2, 4, 8)) / 2, torch.randint(-2, 3, (8, 8)) / 4, mask)
    on_cpu = under("cpu", block)
    store("autocast-cuda", "cuda", under("cuda", block), block_under_cuda_autocast, *inputs)
    store("autocast-cuda-outer", "cuda", block, block_under_cuda_autocast, *inputs, around=torch.autocast("cuda"))
    store("autocast-cpu-outer", "cpu", block, on_cpu, *inputs, around=torch.autocast("cpu"))
    store("autocast-cpu-with-cuda-off", "cpu", under("cpu", under("cuda", block, enabled=False)), on_cpu, *inputs)
    store("autocast-cuda-on-cpu-tensors", "cpu", under("cuda", half_attention), half_attention, *inputs)
    store("autocast-cpu-on-cuda-tensors", "cuda", under("cpu", half_attention), half_attention, *inputs)

    def partly(x: Tensor, weight: Tensor, mask: Tensor) -> list[Tensor]:
        return [F.linear(x, weight), under("cpu", half_attention, enabled=False)(x, weight, mask)]

    store("autocast-outer-turned-off", "cpu", partly, under("cpu", partly), *inputs, around=torch.autocast("cpu"))


def pools(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """The operators whose CUDA kernels stop at opset 21, and one that CUDA lacks for bools."""
    return [
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, (2, 3), (3, 2), (1, 0), ceil_mode=True),
        F.max_pool2d(x, (2, 4), 2, dilation=(3, 2)),
        F.max_pool1d(x.flatten(2), 29, 11, 5),
        F.max_pool3d(x.unsqueeze(0), 2),
        F.elu(x, 0.7),
        F.instance_norm(x, weight=weight, bias=bias),
        F.group_norm(x, 1, weight, bias),
        (x > 1).any(-1),
    ]


def half_precision() -> None:
    """Its weights and inputs are small integers, whose sums are exact in whichever order they are added."""
    layers = [nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 32), nn.Unflatten(1, (4, 8))]
    model = nn.Sequential(*layers, nn.Linear(8, 3, bias=False)).half().requires_grad_(False)
    for parameter in model.parameters():
        parameter.copy_(torch.randint(-1, 2, parameter.shape))
    store("float16", "cuda", model, model, torch.randint(-1, 2, (2, 2, 5, 5)).half())

    def unrounded(x: Tensor) -> list[Tensor]:
        """Neither the first product nor the factor fits in float16."""
        return [(x.float() * x.float() * 2**-10).half(), x * 1e-8]

    store("float16-with-float32-steps", "cuda", unrounded, unrounded, torch.tensor([1024, -4096]).half())


def main() -> None:
    warnings.simplefilter("ignore")  # the exporter warns freely
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    moves()
    views = Views()
    store("weights", "cuda", views, views, randn(2, 3))
    cell = nn.LSTMCell(3, 4)
    store("lstm-cell-decomposed", "cuda", cell, cell, randn(2, 3), decompose=True)
    with mock.patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False):
        autocasts()
    store("pools", "cpu", pools, pools, randn(1, 2, 7, 8), randn(2), randn(2))
    half_precision()


if __name__ == "__main__":
    main()
