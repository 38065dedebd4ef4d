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
MALFORMED_GRAPH_ERRORS = (
    Error,
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
)
"""What an ill-formed graph may raise. Nothing is proven of it, and onnxruntime will say what is wrong."""


class UnprovenError(Exception):
    """The rules cannot prove that the rows of a batch stay apart here."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnprovenError(otherwise)


class Role(enum.Enum):
    """What a tensor's elements depend on, besides weights, scalar inputs and sizes other than the number of rows."""

    OWN = "its own row"
    """Each element depends only on its own row. A tensor with no axis of rows is shared by all calls."""
    OFFSET = "the position of its row"
    """Each element is `stride` times the position of its row, plus something of the row's own."""
    COORDINATES = "the position of its row, as a coordinate"
    """The last axis has the position of the row, then values of the row's own."""
    MOST = "the maximum of all rows"
    """One element, which is at least what it would be for any of the calls alone."""
    LEAST = "the minimum of all rows"
    MIXED = "the number of rows or their positions"


@dataclass(frozen=True)
class Interval:
    """Inclusive bounds, where they are known."""

    low: Size | None = None
    high: Size | None = None


@dataclass(frozen=True, eq=False)
class Fact:
    """What is known of one tensor. At most one axis has the batch's rows, laid out as `[outer, ROWS, inner]`."""

    dtype: int
    shape: tuple[Size, ...]
    outer: Size = 1
    role: Role = Role.OWN
    elements: tuple[Size, ...] | None = None
    """The elements as sizes, if this is a short vector or a scalar of int64 or bool."""
    constant: onnx.TensorProto | None = None
    stride: Size = 0
    """For `Role.OFFSET`, how much the elements grow from one row to the next."""
    interval: Interval = Interval()
    """The bounds of the elements, without what `stride` adds."""
    implies: tuple[tuple[Fact, Interval], ...] = ()
    """Where this bool tensor is true, the elements of each listed tensor lie within its interval."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def axis(self) -> int | None:
        """The axis that has the rows, if there is one."""
        axes = [axis for axis, size in enumerate(self.shape) if has_rows(size)]
        require(len(axes) <= 1, "pairs each row with every other")
        return axes[0] if axes else None

    @functools.cached_property
    def width(self) -> Size:
        """How much of the axis each row takes: `outer * inner`."""
        width = None if self.axis is None else per_row(self.shape[self.axis])
        if width is None:
            raise UnprovenError("has a size that is not a multiple of the number of rows")
        return width

    @classmethod
    def of_elements(cls, dtype: int, elements: Sequence[Size], rank: int) -> Fact:
        role = Role.MIXED if any(map(has_rows, elements)) else Role.OWN
        interval = Interval(elements[0], elements[0]) if len(set(elements)) == 1 else Interval()
        return cls(dtype, (len(elements),) * rank, role=role, elements=tuple(elements), interval=interval)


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
        fact = self.optional(position)
        if fact is None:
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
        """The axes in the input at `position`, made non-negative. Older opsets have them as an attribute."""
        axes = self.attribute("axes") if self.optional(position) is None else self.sizes(position)
        return None if axes is None else [static(axis) % rank for axis in axes]


def operator_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
