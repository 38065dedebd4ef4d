"""Saves one tiny program with the installed torch, so that tests can read that release's files without it.

Usage: python scripts/make_release_fixture.py tests/fixtures/releases
"""

import json
import sys
from pathlib import Path

import torch


class Model(torch.nn.Module):
    """Has each kind of stored tensor, and a size that varies."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 2).t())
        self.register_buffer("total", torch.randn(2))
        self.register_buffer("scale", torch.randn(2), persistent=False)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        y = torch.nn.functional.linear(x, self.weight) * self.scale
        self.total.add_(y.sum(0))
        return y.reshape(x.shape[0] * 2), self.total.relu()


def main(folder: Path) -> None:
    torch.manual_seed(0)
    model = Model().requires_grad_(False)
    program = torch.export.export(model, (torch.randn(4, 3),), dynamic_shapes=[{0: torch.export.Dim("batch", max=8)}])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names paths of the machine that exported
    name = "torch-" + ".".join(torch.__version__.split(".")[:2])
    torch.export.save(program, folder / f"{name}.pt2")
    x = torch.randn(5, 3)
    answers = {"inputs": [x.tolist()], "outputs": [output.tolist() for output in model(x)]}
    (folder / f"{name}.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
