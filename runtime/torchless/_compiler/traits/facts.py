"""What is known of each tensor of a graph when several calls are run as one."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from torchless._compiler.traits.sizes import has_rows, per_row
from torchless._core.errors import Error
from torchless._trace import Size, static

INT32 = onnx.TensorProto.INT32
INT64 = onnx.TensorProto.INT64
BOOL = onnx.TensorProto.BOOL
NONSENSE = (
    *(Error, ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError),
    *(onnx.shape_inference.InferenceError, onnx.checker.ValidationError),
)
"""What an ill-formed graph may raise. Nothing is proven of it, and onnxruntime will say what is wrong."""


class UnprovenError(Exception):
    """Rows may be mixed here, for all that the rules can tell."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnprovenError(otherwise)


class Role(enum.Enum):
    """What a tensor's elements depend on, besides weights, scalar inputs and sizes other than the number of rows."""

    OWN = "its own row"
    """Or nothing, if it has no axis of rows: then all calls share it."""
    OFFSET = "the position of its row"
    """Each element is `stride` times the position of its row, plus something of the row's own."""
    COORDINATES = "the position of its row, as a coordinate"
    """The last axis has the position of the row, then values of the row's own."""
    MOST = "the maximum of all rows"
    """One element, which is at least what it would be for any of the calls alone."""
    LEAST = "the minimum of all rows"
    MIXED = "the number of rows or their positions"


@dataclass(frozen=True)
class Span:
    """Inclusive bounds, where they are known."""

    low: Size | None = None
    high: Size | None = None


@dataclass(frozen=True, eq=False)
class Fact:
    """At most one axis has the rows, and it is laid out as `[outer, ROWS, inner]`."""

    dtype: int
    shape: tuple[Size, ...]
    outer: Size = 1
    role: Role = Role.OWN
    elements: tuple[Size, ...] | None = None
    """Of a short vector or a scalar that is int64 or bool."""
    constant: onnx.TensorProto | None = None
    stride: Size = 0
    span: Span = Span()
    """Of the elements, less what `stride` adds."""
    implies: tuple[tuple[Fact, Span], ...] = ()
    """Where this is true, the elements of those tensors lie within those bounds."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def axis(self) -> int | None:
        axes = [axis for axis, size in enumerate(self.shape) if has_rows(size)]
        require(len(axes) <= 1, "pairs each row with every other")
        return axes[0] if axes else None

    @functools.cached_property
    def width(self) -> Size:
        """How much of the axis each row takes: `outer * inner`."""
        if self.axis is None or (width := per_row(self.shape[self.axis])) is None:
            raise UnprovenError("has a size that is not a multiple of the number of rows")
        return width

    @classmethod
    def of_elements(cls, dtype: int, elements: Sequence[Size], rank: int) -> Fact:
        role = Role.MIXED if any(map(has_rows, elements)) else Role.OWN
        span = Span(elements[0], elements[0]) if len(set(elements)) == 1 else Span()
        return cls(dtype, (len(elements),) * rank, role=role, elements=tuple(elements), span=span)


@dataclass(frozen=True)
class Node:
    """An ONNX node, with what is known of its inputs."""

    proto: onnx.NodeProto
    inputs: Sequence[Fact | None]
    opset: int

    @property
    def operator(self) -> str:
        return operator_of(self.proto)

    @property
    def given(self) -> list[Fact]:
        return [fact for fact in self.inputs if fact is not None]

    def __getitem__(self, position: int) -> Fact:
        if (fact := self.optional(position)) is None:
            raise UnprovenError(f"has no input {position}")
        return fact

    def optional(self, position: int) -> Fact | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (onnx.helper.get_attribute_value(item) for item in self.proto.attribute if item.name == name)
        return next(found, default)

    def sizes(self, position: int) -> tuple[Size, ...]:
        fact = self[position]
        if fact.constant is not None and fact.dtype == INT32:
            return tuple(onnx.numpy_helper.to_array(fact.constant).ravel().tolist())
        if fact.elements is None:
            raise UnprovenError("takes sizes that depend on data")
        return fact.elements

    def axes(self, position: int, rank: int) -> list[int] | None:
        """Counted from the front. Older opsets have them as an attribute."""
        axes = self.attribute("axes") if self.optional(position) is None else self.sizes(position)
        return None if axes is None else [static(axis) % rank for axis in axes]


def operator_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
