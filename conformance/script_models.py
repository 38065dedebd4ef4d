"""Models that use what only full TorchScript has."""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Mode(enum.Enum):
    SUM = "sum"
    MAX = "max"


class Summary(NamedTuple):
    value: Tensor
    count: int


@torch.jit.script
class Scaled:
    """Doubles `gain` for the length of a `with`."""

    def __init__(self, gain: float) -> None:
        self.gain = gain

    def __enter__(self) -> None:
        self.gain *= 2

    def __exit__(self, kind: Any, value: Any, trace: Any) -> None:
        self.gain /= 2


@torch.jit.interface
class Layer(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Language(nn.Module):
    chosen: Layer

    def __init__(self) -> None:
        super().__init__()
        self.mode = Mode.MAX
        self.chosen = nn.Tanh()
        self.heads = nn.ModuleDict({"first": nn.Linear(3, 2), "second": nn.Linear(3, 2)})
        self.calls = 0
        self.register_buffer("total", torch.zeros(2))

    def reduced(self, x: Tensor, mode: Mode) -> Summary:
        return Summary(x.sum(0) if mode == Mode.SUM else x.max(0).values, x.size(0))

    def forward(self, x: Tensor, gain: float = 1.5, shift: Tensor | None = None) -> tuple[Tensor, Tensor, int]:
        self.calls += 1
        scaled = Scaled(gain)
        with scaled, torch.no_grad():
            x = self.chosen.forward(x) * scaled.gain
        if shift is not None:
            x = x + shift
        for head in self.heads.values():
            summary = self.reduced(head(x), self.mode)
            self.total += summary.value / summary.count
        while x.abs().max() > 1:
            x = x / 2
        return x * scaled.gain, self.total.clone(), self.calls + len(self.mode.name)


def classifier() -> nn.Module:
    layers = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 7)
    return nn.Sequential(*layers).eval()


class Encoder(nn.Module):
    """It does arithmetic on sizes, as transformers' models do."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(20, 16)
        self.places = nn.Embedding(32, 16)
        self.project = nn.Linear(16, 96)
        self.norm = nn.LayerNorm(32)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        batch, length = ids.shape
        hidden = self.words(ids) + self.places(torch.arange(length))
        query, key, value = self.project(hidden).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask[:, None, None].bool())
        return self.norm(attended.transpose(1, 2).reshape(batch, length, -1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(4, 6)
        self.head = nn.Linear(6, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0])


_LIBRARY = torch.library.Library("blending", "DEF")
_LIBRARY.define("blend(Tensor a, Tensor b, float share=0.25) -> (Tensor, Tensor)")
_LIBRARY.impl(
    "blend", lambda a, b, share=0.25: (a * share + b * (1 - share), (a > b).sum(-1)), "CompositeExplicitAutograd"
)


class Blending(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        mixed, count = torch.ops.blending.blend(a.relu(), b, 0.75)
        return torch.ops.blending.blend(mixed, b)[0] + 1, count
