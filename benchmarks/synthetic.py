"""Small models with random weights, for what does not depend on a model's quality."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks import BUILD

_ANY_BATCH = ({0: torch.export.Dim("batch", max=64)},)


def mlp(*widths: int) -> nn.Module:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def encoder_layers(count: int, width: int) -> list[nn.Module]:
    return [nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True) for _ in range(count)]


SERVED: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "tiny": (lambda: mlp(16, 32, 10), (16,)),
    # It reads every pixel and does little else, so the time goes to moving them.
    "image": (lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10)), (3, 224, 224)),
    # One row costs a pass over 17 MB of weights, which the rows of a batch share.
    "mlp": (lambda: mlp(64, 2048, 2048, 10), (64,)),
    # Many small operators, which share work among threads less well than a few large ones.
    "encoder": (lambda: nn.Sequential(*encoder_layers(4, 256), nn.AdaptiveAvgPool1d(1)), (32, 256)),
}


def export_served(name: str, folder: Path) -> None:
    """Writes `model.pt2`, `model.onnx` for the peers, and `answers.npz` with ten rows and PyTorch's answers."""
    torch.manual_seed(0)
    make, shape = SERVED[name]
    model, rows = make().eval(), torch.rand(10, *shape)
    program = torch.export.export(model, (rows[:2].clone(),), dynamic_shapes=_ANY_BATCH)
    folder.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(program, f=folder / "model.onnx", input_names=["input"], output_names=["output"], verbose=False)
    np.savez(folder / "answers.npz", inputs=rows.numpy(), outputs=model(rows).detach().numpy())


def encoder(layers: int) -> Path:
    """A narrow transformer, whose load time goes to its graph and not to its weights."""
    path = BUILD / f"encoder-{layers}.pt2"
    if not path.exists():
        model = nn.Sequential(*encoder_layers(layers, 64))
        torch.export.save(torch.export.export(model.eval(), (torch.rand(2, 16, 64),), dynamic_shapes=_ANY_BATCH), path)
    return path


def distinct(count: int) -> list[Path]:
    """Tiny programs with weights of their own, which can share no session."""
    paths = [BUILD / f"distinct/mlp-{index}.pt2" for index in range(count)]
    for path in paths:
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            torch.export.save(torch.export.export(mlp(16, 32, 10), (torch.rand(1, 16),)), path)
    return paths
