"""Writes tests/fixtures/torchscript and tests/fixtures/torchao, with PyTorch's answers. `make fixtures`."""

import io
import json
import shutil
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn, randint, randn
from torch.ao.quantization import quantize_dynamic
from torchao import quantization as ao

from conformance import script_models as models
from conformance.exporting import Function, eager, save_pt2, to_values
from torchless_service._wire.responses import dump_json
from torchless_service._wire.values import encode

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
SCRIPTS = FIXTURES / "torchscript"
TORCHAO = FIXTURES / "torchao"
PHOTOGRAPH = FIXTURES / "torchscript/waves.png"

Calls = Sequence[tuple[Any, ...]]


def store(path: Path, saved: bytes, model: Callable[..., Any], calls: Calls) -> None:
    """Debug records are left out, since they name paths of the machine that saved them."""
    with zipfile.ZipFile(io.BytesIO(saved)) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(("debug_pkl", "serialization_id")):
                target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    answers = [{"inputs": [*map(encode, to_values(x))], "outputs": [*map(encode, eager(model, x))]} for x in calls]
    path.with_suffix(".json").write_text(json.dumps(json.loads(dump_json(answers))) + "\n")


def store_script(name: str, script: torch.jit.ScriptModule, calls: Calls) -> None:
    store(SCRIPTS / f"{name}.pt", script.save_to_buffer(), script, calls)


def exported(model: nn.Module, inputs: tuple[Any, ...], decompose: bool = False) -> bytes:
    program = torch.export.export(model, inputs, dynamic_shapes=[{0: torch.export.Dim.AUTO}] * len(inputs))
    program = program.run_decompositions() if decompose else program
    for node in program.graph.nodes:
        node.meta.pop("from_node", None)  # it holds the addresses of Python objects
    return save_pt2(program, io.BytesIO()).getvalue()


def scripts() -> None:
    calls = [(randn(2, 3),), (randn(4, 3), 0.5, randn(3)), (randn(2, 3), 3.0)]
    store_script("language", torch.jit.script(models.Language()), calls)
    images = [(randn(2, 3, 8, 8),), (randn(1, 3, 9, 6),), (randn(3, 3, 5, 5),)]
    classifier = models.classifier()
    store_script("traced", torch.jit.trace(classifier, images[0]), images)
    store_script("frozen", torch.jit.freeze(torch.jit.script(classifier)), images)
    torchserve_answers(classifier)
    texts = [(randint(20, shape), torch.ones(shape).tril(3).long()) for shape in [(2, 5), (1, 9), (3, 3), (1, 1)]]
    store_script("encoder", torch.jit.trace(models.Encoder().eval(), texts[0]), texts)
    store_script("dynamic-int8", torch.jit.script(quantize_dynamic(models.Recurrent().eval())), [(randn(5, 2, 4),)])
    pairs = [(randn(2, 3), randn(2, 3)), (randn(4, 3), randn(4, 3))]
    store_script("blending", torch.jit.script(models.Blending()), pairs)
    store(SCRIPTS / "blending.pt2", exported(models.Blending(), pairs[0]), models.Blending(), pairs)


def torchserve_answers(classifier: nn.Module) -> None:
    """The steps of TorchServe's `image_classifier`, for an image of 90 by 60: Resize(256), CenterCrop(224)...."""
    rows, columns = np.mgrid[:60, :90]
    image = Image.fromarray(np.stack([rows * 4, columns * 2, (rows * columns) % 256], -1).astype(np.uint8))
    image.save(PHOTOGRAPH)
    cropped = image.resize((384, 256), Image.Resampling.BILINEAR).crop((80, 16, 304, 240))
    pixels = (torch.tensor(np.array(cropped)) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    scores, classes = classifier(pixels.permute(2, 0, 1)[None])[0].softmax(0).topk(5)
    PHOTOGRAPH.with_suffix(".top").write_text(
        json.dumps(dict(zip(classes.tolist(), scores.tolist(), strict=True))) + "\n"
    )


def torchao() -> None:
    configs = {
        "int8-weights": ao.Int8WeightOnlyConfig(),
        "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
        "int4-weights": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
        "int4-dynamic": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    }
    calls = [(randn(2, 2, 64),), (randn(3, 2, 64),)]
    for name, config in configs.items():
        model = nn.Sequential(nn.Linear(64, 24)).eval()
        ao.quantize_(model, config)
        store(TORCHAO / f"{name}.pt2", exported(model, calls[0]), model, calls)
        store(TORCHAO / f"{name}-decomposed.pt2", exported(model, calls[0], decompose=True), model, calls)


def main() -> None:
    warnings.simplefilter("ignore")  # the exporters warn freely
    torch.manual_seed(0)
    for folder in (SCRIPTS, TORCHAO):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    scripts()
    torchao()
    spectra = [(randn(2, dtype=torch.complex64),)]
    store_script("complex", torch.jit.trace(Function(lambda z: torch.fft.fft(z) * 1j), spectra[0]), spectra)


if __name__ == "__main__":
    main()
