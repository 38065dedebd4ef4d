"""A method cut into its instructions for stepping: a list of operations on numbered registers."""

from typing import TypeAlias

import msgspec

from torchless._core.manifest import Graph


class Run(msgspec.Struct, frozen=True, tag=True):
    """Runs a graph on the registers that it `reads`, and puts its results in those that it `writes`."""

    graph: Graph
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    dtypes: tuple[str | None, ...]
    """Of each result, or None for a scalar."""
    index: int | None
    """The instruction that this is. None for work that belongs to no instruction, which takes no step."""
    operator: str


class Copy(msgspec.Struct, frozen=True, tag=True):
    reads: tuple[int, ...]
    writes: tuple[int, ...]


class Jump(msgspec.Struct, frozen=True, tag=True):
    """Goes to `target`. If it `reads` a register, it does not when that has the truth value `unless`."""

    target: int
    reads: tuple[int, ...] = ()
    unless: bool = True


Operation: TypeAlias = Run | Copy | Jump


class StepPlan(msgspec.Struct, frozen=True):
    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    """A register for each input that is not frozen. Likewise `outputs`."""
    outputs: tuple[int, ...]
    state: dict[int, int]
    """For each tensor of state that is used, the register that starts with it."""
    updates: dict[int, int]
    """For each one that is written, the register that ends with it."""
