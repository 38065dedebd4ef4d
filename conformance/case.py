"""One row of the table of cases, and the inputs that rows are made from."""

from dataclasses import dataclass

import torch

_GENERATOR = torch.Generator().manual_seed(0)


@dataclass(init=False)
class Case:
    """A function of tensors, exported with `inputs` and compared with eager PyTorch.

    `dynamic` is torch.export's `dynamic_shapes`, one entry for each input. `also` has more calls to compare, and
    `invalid` has calls that PyTorch rejects and so must we. `refused` is part of the message of a load that must fail.
    With `pte`, the case runs as an ExecuTorch program too, and with `xnnpack`, as one that is delegated to XNNPACK.
    """

    name: str

    def __init__(
        self, name, function, *inputs, dynamic=None, also=(), invalid=(), refused=None, pte=False, xnnpack=False
    ):
        self.name = name
        self.function = function
        self.inputs = inputs
        self.dynamic = dynamic
        self.also = also
        self.invalid = invalid
        self.refused = refused
        self.kinds = ["pt2", *["pte"] * pte, *["xnnpack.pte"] * xnnpack]


def reseed():
    """Called before each family's table is built, so that adding a row to one changes no other's inputs."""
    _GENERATOR.manual_seed(0)


def floats(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, generator=_GENERATOR, dtype=torch.float64) * scale).to(dtype)


def uniform(*shape, low=0.0, high=1.0, dtype=torch.float32):
    return (torch.rand(shape, generator=_GENERATOR, dtype=torch.float64) * (high - low) + low).to(dtype)


def ints(*shape, low=-9, high=10, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_GENERATOR).to(dtype)


def bools(*shape):
    return ints(*shape, low=0, high=2).bool()


def extremes(dtype=torch.float32):
    """The values on which kernels tend to disagree."""
    if dtype.is_floating_point:
        values = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-7, 30.0, -30.0, 200.0, -200.0, torch.inf, -torch.inf, torch.nan]
        return torch.tensor(values, dtype=dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([limits.min, limits.min + 1, -1, 0, 1, 2, limits.max - 1, limits.max]).to(dtype)
