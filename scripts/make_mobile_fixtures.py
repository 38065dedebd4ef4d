"""Saves the mobile programs under tests/fixtures/mobile, with the answers of PyTorch's lite interpreter.

`optimize_for_mobile` needs a PyTorch built with XNNPACK, which the current wheel is not:

    micromamba create -p build/mobile -c conda-forge python=3.11 'pytorch=2.4.1=cpu_generic*' 'numpy<2'
    build/mobile/bin/python scripts/make_mobile_fixtures.py
"""

import io
import json
import struct
import zipfile
from pathlib import Path
from typing import Optional

import torch
from torch import Tensor, nn
from torch.jit.mobile import _load_for_lite_interpreter
from torch.utils import _pytree as pytree
from torch.utils import bundled_inputs
from torch.utils.mobile_optimizer import optimize_for_mobile

FOLDER = Path(__file__).parents[1] / "tests/fixtures/mobile"
HISTORY_METHODS = ("forward", "accumulate", "optional")
TAGS = {type(None): "None", bool: "Bool", int: "Int", float: "Double", str: "String"}


class Methods(nn.Module):
    def forward(self, x: Tensor, gain: float = 2.0, shift: Optional[Tensor] = None) -> tuple[Tensor, int]:  # noqa: UP045
        return x * gain if shift is None else x * gain + shift, x.dim()

    @torch.jit.export
    def halves(self, x: Tensor) -> list[Tensor]:
        return x.chunk(2)

    @torch.jit.export
    def total(self, numbers: list[int]) -> int:
        return sum(numbers)

    @torch.jit.export
    def name(self) -> str:
        return "methods"

    @torch.jit.export
    def invert(self, x: Tensor, exactly: bool) -> Tensor:
        return torch.linalg.eigvals(x) if exactly else 1 / x

    @torch.jit.export
    def spin(self, x: Tensor, rounds: int) -> Tensor:
        while rounds != 0:
            rounds -= 1
        return x

    @torch.jit.export
    def double(self, x: Tensor, times: int) -> int:
        text = str(x.size(0))
        for _ in range(times):
            text = text + text
        return len(text)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x: Tensor) -> tuple[Tensor, int]:
        self.total.add_(x)
        self.calls += 1
        if bool(self.total.sum() < 0):
            raise ValueError("the total is negative")
        return self.total, self.calls


class History(nn.Module):
    """Only a call shows how many outputs it has, whether one is None, and that `accumulate` writes to state."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x: Tensor) -> list[Tensor]:
        self.calls += 1
        self.total.add_(x)
        return [self.total.clone(), x * self.calls]

    @torch.jit.export
    def accumulate(self, x: Tensor) -> list[Tensor]:
        self.total.add_(x)
        return [self.total.clone(), x]

    @torch.jit.export
    def optional(self, x: Tensor) -> tuple[Tensor, Optional[Tensor]]:  # noqa: UP045
        self.total.add_(x)
        return self.total.clone(), None


def network():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2, stride=2), nn.ReLU6(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(128, 3)).eval()


def quantized(image):
    torch.backends.quantized.engine = "qnnpack"
    quantization = torch.ao.quantization
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig("qnnpack")
    model = quantization.prepare(quantization.fuse_modules(model, ["1", "2"]))
    model(image)
    return torch.jit.script(quantization.convert(model))


def tagged(value):
    if not torch.is_tensor(value):
        return {"tag": TAGS[type(value)], "value": value}
    dtype = str(value.dtype).removeprefix("torch.")
    return {"tag": "Tensor", "dtype": dtype, "shape": list(value.shape), "data": value.flatten().tolist()}


def write(name, archive, change=lambda data: data):
    """Leaves out the source and the debug records, which name this machine's folders."""
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(FOLDER / name, "w") as target:
        for entry in source.namelist():
            if "debug" not in entry and "serialization_id" not in entry:
                target.writestr(zipfile.ZipInfo(entry), b"" if "/code/" in entry else change(source.read(entry)))


def save(name, script, calls):
    archive = script._save_to_buffer_for_lite_interpreter()
    write(f"{name}.ptl", archive)
    module, answers = _load_for_lite_interpreter(io.BytesIO(archive)), []
    for method, *inputs in calls:
        outputs = pytree.tree_leaves(module.run_method(method, *inputs))
        answers.append({"method": method, "inputs": [*map(tagged, inputs)], "outputs": [*map(tagged, outputs)]})
    return answers


def pickled(text):
    return struct.pack("<I", len(text)) + text


def main():
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    image, row = torch.randn(2, 2, 4, 4), torch.tensor([1.0, 2.0])
    traced = torch.jit.trace(network(), image)
    bundled_inputs.augment_model_with_bundled_inputs(
        traced, [(bundled_inputs.bundle_large_tensor(image),), (bundled_inputs.bundle_randn(1, 2, 4, 4),)]
    )
    prepacked = optimize_for_mobile(traced)
    calls = [("forward", row), ("forward", row, 0.5, row), ("halves", row), ("name",), ("invert", row, False)]
    answers = {
        "prepacked": save("prepacked", prepacked, [("forward", image), ("forward", image[:1])]),
        "quantized": save("quantized", quantized(image), [("forward", image)]),
        "methods": save("methods", torch.jit.script(Methods()), calls),
        "counter": save("counter", torch.jit.script(Counter()), [("forward", row), ("forward", row * 3)]),
        "history": save("history", torch.jit.script(History()), [(name, row) for name in HISTORY_METHODS]),
    }
    (FOLDER / "answers.json").write_text(json.dumps(answers) + "\n")
    renamed = pickled(b"prepacked::conv2d_clamp_run"), pickled(b"metal_prepack::conv2d_run")
    write("metal.ptl", prepacked._save_to_buffer_for_lite_interpreter(), lambda data: data.replace(*renamed))
    torch.jit.script(Counter())._save_for_lite_interpreter(str(FOLDER / "counter-flatbuffer.ptl"), _use_flatbuffer=True)


if __name__ == "__main__":
    main()
