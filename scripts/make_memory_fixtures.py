"""Saves the programs under tests/fixtures/memory, which are small as files and large in memory, with PyTorch's answers.

.oracle/bin/python -m scripts.make_memory_fixtures
"""

import io
import json
import zipfile
from pathlib import Path

import torch
from executorch.exir import to_edge
from torch import Tensor, nn

FOLDER = Path(__file__).parents[1] / "tests/fixtures/memory"
HEIGHTS = range(240, 252)
WIDTH = 256


class Tally(nn.Module):
    """Adds its input to 20 MB of state, and returns some of that."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(5_000_000))

    def forward(self, x: Tensor) -> Tensor:
        self.total.add_(x)
        return self.total[-2:] * 1


class Wide(nn.Module):
    """Its tensors are 128 times the size of its input."""

    def __init__(self) -> None:
        super().__init__()
        self.spread = nn.Conv2d(1, 128, 1)

    def forward(self, image: Tensor) -> Tensor:
        return torch.relu(self.spread(image)).amax((2, 3))[:, :4]


def image_of(height: int) -> Tensor:
    return torch.arange(height * WIDTH, dtype=torch.float32).reshape(1, 1, height, WIDTH) / 2**14


def save_mobile(module: nn.Module, path: Path) -> None:
    """Leaves out the source and the debug records, which name the folders of the machine that exports."""
    archive = torch.jit.script(module)._save_to_buffer_for_lite_interpreter()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.namelist():
            if "debug" not in entry and "serialization_id" not in entry:
                target.writestr(zipfile.ZipInfo(entry), b"" if "/code/" in entry else source.read(entry))


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    one = torch.ones(1)
    (FOLDER / "tally.pte").write_bytes(to_edge(torch.export.export(Tally(), (one,))).to_executorch().buffer)
    tally = Tally()
    wide = Wide().eval()
    save_mobile(wide, FOLDER / "wide.ptl")
    answers = {
        "tally": [tally(one).tolist() for _ in range(3)],
        "wide": {height: wide(image_of(height)).flatten().tolist() for height in HEIGHTS},
    }
    (FOLDER / "answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main()
