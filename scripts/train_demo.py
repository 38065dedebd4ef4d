"""Trains the demo's digit classifier, and saves it as .pt2 and .pte. Run it with `make demo-model`.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository,
CC BY 4.0), in the copy that scikit-learn ships: 1,797 images of 8 by 8 pixels, from 0 for paper to 16 for ink.
"""

from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from sklearn.datasets import load_digits
from torch import nn

from conformance.exporting import save_pt2, save_pte

DEMO = Path(__file__).parents[1] / "service/torchless_service/demo"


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


def main() -> None:
    torch.manual_seed(0)
    dataset, model = load_digits(), Digits()
    images, labels = torch.tensor(dataset.images, dtype=torch.float32), torch.tensor(dataset.target)
    training, held_out = torch.randperm(len(images)).split(1500)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(40):
        for batch in training[torch.randperm(len(training))].split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.logits(images[batch]), labels[batch]).backward()
            optimizer.step()
    model.eval()
    right = (model(images[held_out])["digit"] == labels[held_out]).sum()
    print(f"{right} of {len(held_out)} held-out images are classified correctly")

    # Keyword inputs, because those are the ones whose names a .pte keeps.
    batch_size = {"pixels": {0: torch.export.Dim("batch", max=256)}}
    program = torch.export.export(model, (), {"pixels": torch.zeros(2, 8, 8)}, dynamic_shapes=batch_size)
    save_pt2(program, DEMO / "digits.pt2")
    save_pte(program, DEMO / "digits.pte", XnnpackPartitioner())


if __name__ == "__main__":
    main()
