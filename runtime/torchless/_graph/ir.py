"""ATen-level operators with their arguments, and structured control flow.

A reader's graph may use views and in-place operators freely. A constant that some method writes to is state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from torchless._core.dtypes import Array, DType
from torchless._core.errors import Missing
from torchless._core.signature import Bundle, Signature

COND = "control.cond"
"""`(predicate, then: Region, otherwise: Region)`. The regions have no inputs."""
LOOP = "control.loop"
"""`(count | None, condition | None, carried, body: Region)`, as ONNX's Loop.

The body takes `(index, *carried)` and gives `(condition, *carried, *stacked)`. The node gives `(*carried, *stacked)`.
"""
MARK = "control.mark"
"""Does nothing. It stands for an instruction that needs no work, so that stepping still stops there."""
REFUSED = "control.refused"
"""`(reason,)`. It stands for a node whose mutation could not be removed, so that the nodes after it are still tried."""

Dim: TypeAlias = int | str | None
"""A size, the file's name for a varying size (equal names are equal sizes), or None for any varying size."""


@dataclass(frozen=True)
class Layout:
    """How a tensor lay in its storage when it was traced, in elements."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: tuple[Dim, ...]
    layout: Layout | None = None
    contiguous: bool = False
    """The tensor is known to be contiguous, although it has no layout because its sizes depend on data."""
    device: str = "cpu"
    """The device on which it was traced, such as `cuda:1`. Tensors on different devices share no memory."""


@dataclass(eq=False)
class Value:
    """A tensor or a scalar that is known by identity. `type` is what the file records, if anything."""

    name: str
    type: TensorType | type[int] | type[float] | type[bool] | None = None
    data: Array | None = field(default=None, repr=False)

    @classmethod
    def constant(cls, name: str, data: Array, layout: Layout | None = None) -> Value:
        return cls(name, TensorType(data.dtype, data.shape, layout), data)

    def like(self) -> Value:
        """A new value of the same name and type."""
        return Value(self.name, self.type)


Argument: TypeAlias = Any
"""A Value, a Region, a literal, a dtype, or a list of these."""


@dataclass(frozen=True)
class Instruction:
    """Where in the file a node came from. One instruction may give several nodes."""

    index: int
    operator: str
    layer: str = ""
    """The path of the submodule that it is in, such as `encoder.layer.0.output`, if the file says."""


@dataclass(eq=False)
class Node:
    """A call such as `aten.add.Tensor`. The first argument is always positional; the rest may be either."""

    op: str
    args: list[Argument]
    kwargs: dict[str, Argument]
    outputs: list[Value]
    instruction: Instruction
    casts: bool = False
    """The results are converted to the outputs' recorded dtypes, as `out=` and in-place operators do."""

    def regions(self) -> list[Region]:
        return [argument for argument in self.args if isinstance(argument, Region)]

    def mapped(self, function: Callable[[Value], Any]) -> Node:
        """A copy whose arguments have `function(value)` for each value. Regions are left as they are."""
        kwargs = {name: map_values(argument, function) for name, argument in self.kwargs.items()}
        return replace(self, args=map_values(self.args, function), kwargs=kwargs)

    def argument(self, position: int, name: str, default: Argument = None) -> Argument:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@dataclass(eq=False)
class Region:
    """Nodes in order. They may use any value of an enclosing region."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Argument]

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested regions included."""
        for node in self.nodes:
            yield node
            for region in node.regions():
                yield from region.walk()


@dataclass
class Method:
    """`body` has an input for each input of `signature` that is not frozen, and an output for each output."""

    signature: Signature
    body: Region
    attributes: dict[str, Value] = field(default_factory=dict)
    missing: list[Missing] = field(default_factory=list)
    """What the reader could not decode. The body cannot be compiled unless this is empty."""
    bundled: list[Bundle] = field(default_factory=list)


@dataclass
class Program:
    format: str
    methods: dict[str, Method]


def map_values(argument: Argument, function: Callable[[Value], Any]) -> Any:
    if isinstance(argument, Value):
        return function(argument)
    if isinstance(argument, list):
        return [map_values(item, function) for item in argument]
    return argument


def values_in(argument: Argument) -> Iterator[Value]:
    """The values that an argument names, or for a region, that it takes from outside itself."""
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, list):
        for item in argument:
            yield from values_in(item)
    elif isinstance(argument, Region):
        own = {*argument.inputs, *(output for node in argument.nodes for output in node.outputs)}
        used = [*([node.args, list(node.kwargs.values())] for node in argument.nodes), argument.outputs]
        yield from (value for value in values_in(used) if value not in own)
