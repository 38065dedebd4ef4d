"""What a reduced precision is measured on, for programs whose own example would hide its error."""

import pytest
import torch
from torch import nn

import torchless
from conformance.exporting import save_pt2


def fragile():
    """Its first feature is tiny and has huge weights, so that 8 bits lose all the rest."""
    layers = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 256, bias=False)).requires_grad_(False)
    layers[0].weight[0] *= 1e-4
    layers[1].weight[:, 0] *= 1e4
    return layers


class Delayed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.last = fragile(), nn.Buffer(torch.zeros(8, 256))

    def forward(self, x):
        result = self.last.clone()
        self.last.copy_(self.layers(x))
        return result


@pytest.mark.parametrize(("make", "example"), [(fragile, torch.zeros), (Delayed, torch.randn)], ids=["zeros", "state"])
def test_int8_is_refused_although_the_example_shows_no_error(make, example, tmp_path):
    path = save_pt2(torch.export.export(make(), (example(8, 64),)), tmp_path / "model.pt2")
    with pytest.raises(torchless.LoadError, match="cosine similarity"):
        torchless.load(path, precision="int8")
