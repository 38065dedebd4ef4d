"""Saves two tiny programs with the installed torch, so that tests can read that release's files without it.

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


class Arguments(torch.nn.Module):
    """Has what releases record differently: arguments that are not tensors, optional indices, and an LSTM's states."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = torch.nn.LSTM(3, 2)

    def forward(self, gain: float, x: torch.Tensor, shift: int, mode: str, nothing: None) -> tuple[torch.Tensor]:
        x = self.lstm(x[None])[0][0]
        return (x[:, x[0].argmax().reshape(1)] * gain + shift + len(mode),)


def save(model: torch.nn.Module, example: tuple, dynamic: list | None, inputs: tuple, path: Path) -> None:
    program = torch.export.export(model, example, dynamic_shapes=dynamic)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names paths of the machine that exported
    torch.export.save(program, f"{path}.pt2")
    answers = {
        "inputs": [value.tolist() if torch.is_tensor(value) else value for value in inputs],
        "outputs": [output.tolist() for output in model(*inputs)],
    }
    Path(f"{path}.json").write_text(json.dumps(answers) + "\n")


def main(folder: Path) -> None:
    torch.manual_seed(0)
    name = "torch-" + ".".join(torch.__version__.split(".")[:2])
    batch = [{0: torch.export.Dim("batch", max=8)}]
    save(Model().requires_grad_(False), (torch.randn(4, 3),), batch, (torch.randn(5, 3),), folder / name)
    arguments = (2.5, torch.randn(2, 3), 3, "fast", None)
    save(Arguments().requires_grad_(False), arguments, None, arguments, folder / f"{name}-arguments")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
