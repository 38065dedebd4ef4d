"""Trains the demo's digit classifier, and saves it as .pt2, .pte and .bpte. Run it with `make demo-model`.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository,
CC BY 4.0), in the copy that scikit-learn ships: 1,797 images of 8 by 8 pixels, from 0 for paper to 16 for ink.
People also drop pictures of printed digits on the demo, so it sees those of matplotlib's fonts too.
"""

import itertools
from pathlib import Path

import matplotlib
import numpy as np
import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import BundledProgram
from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
from executorch.devtools.bundled_program.serialize import serialize_from_bundled_program_to_flatbuffer
from PIL import Image, ImageFont, ImageOps
from sklearn.datasets import load_digits
from torch import nn

from conformance.exporting import save_pt2

DEMO = Path(__file__).parents[1] / "service/torchless_service/demo"
EPOCHS = 300
FONTS = (
    "DejaVuSans",
    "DejaVuSans-*",
    "DejaVuSansMono*",
    "DejaVuSerif",
    "DejaVuSerif-*",
    "STIXGeneral*",
    "cmss10",
    "cmtt10",
)


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(
                nn.Conv2d(1, 16, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(16, 16, 3, padding=1),
                nn.ReLU(),
                nn.MaxPool2d(2, 2),
            ),
            *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(256, 10)),
        )

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.layers(pixels.unsqueeze(1) / 16)

    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        probabilities = self.logits(pixels).softmax(-1)
        return {"digit": probabilities.argmax(-1), "probabilities": probabilities}


def printed() -> tuple[torch.Tensor, torch.Tensor]:
    """The ten digits of each font, as high as the image, as the handwritten ones are."""
    folder = Path(matplotlib.get_data_path()) / "fonts/ttf"
    paths = [path for name in FONTS for path in sorted(folder.glob(f"{name}.ttf"))]
    glyphs = []
    for path, digit in itertools.product(paths, range(10)):
        mask = ImageFont.truetype(path, 90).getmask(str(digit))
        glyph = Image.frombytes("L", mask.size, bytes(mask))
        glyphs.append((glyph, digit))
        if digit == 1:  # in these fonts it has a foot, and in many others it has none
            glyphs.append((glyph.crop((0, 0, glyph.width, glyph.height * 4 // 5)), digit))
    images = [np.asarray(ImageOps.pad(glyph.crop(glyph.getbbox()), (32, 32))) * (16 / 255) for glyph, _ in glyphs]
    return torch.tensor(np.array(images), dtype=torch.float32), torch.tensor([digit for _, digit in glyphs])


def varied(images: torch.Tensor) -> torch.Tensor:
    """The digits as other hands and pens might write them: slanted, moved, wider or narrower, thinner or bolder."""
    count = len(images)
    spread = torch.tensor([[0.25, 0.3, 0.15], [0.12, 0.08, 0.05]])
    transforms = torch.eye(2, 3) + spread * (2 * torch.rand(count, 2, 3) - 1)
    grid = nn.functional.affine_grid(transforms, [count, 1, 32, 32], align_corners=False)
    large = nn.functional.grid_sample(images[:, None] / 16, grid, mode="bicubic", align_corners=False)
    edge = 0.25 + 0.45 * torch.rand(count, 1, 1, 1)
    small = nn.functional.avg_pool2d(torch.sigmoid(12 * (large - edge)), 4)[:, 0]
    return 16 * small / small.amax((1, 2), keepdim=True).clamp(min=0.1)


def main() -> None:
    torch.manual_seed(0)
    dataset, model = load_digits(), Digits()
    images, labels = torch.tensor(dataset.images, dtype=torch.float32), torch.tensor(dataset.target)
    training, held_out = torch.randperm(len(images)).split(1500)
    glyphs, glyph_labels = printed()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in training[torch.randperm(len(training))].split(64):
            optimizer.zero_grad()
            chosen = torch.randint(len(glyphs), [32])
            logits = model.logits(torch.cat([varied(images[batch]), varied(glyphs[chosen])]))
            nn.functional.cross_entropy(logits, torch.cat([labels[batch], glyph_labels[chosen]])).backward()
            optimizer.step()
        schedule.step()
    model.eval()
    right = (model(images[held_out])["digit"] == labels[held_out]).sum()
    print(f"{right} of {len(held_out)} held-out images are classified correctly")

    save(model, images[held_out][labels[held_out] == 3][:1])


def save(model: Digits, example: torch.Tensor) -> None:
    """The console starts on the example, and draws a user's digit as the example is drawn."""
    # Keyword inputs, because those are the ones whose names a .pte keeps.
    batch_size = {"pixels": {0: torch.export.Dim("batch", max=256)}}
    program = torch.export.export(model, (), {"pixels": torch.zeros(2, 8, 8)}, dynamic_shapes=batch_size)
    lowered = exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
    (DEMO / "digits.pte").write_bytes(lowered.buffer)
    with torch.no_grad():
        suite = MethodTestSuite("forward", [MethodTestCase([example], list(model(example).values()))])
    (DEMO / "digits.bpte").write_bytes(serialize_from_bundled_program_to_flatbuffer(BundledProgram(lowered, [suite])))
    program.example_inputs = (), {"pixels": example.clone()}
    save_pt2(program, DEMO / "digits.pt2")


if __name__ == "__main__":
    main()
