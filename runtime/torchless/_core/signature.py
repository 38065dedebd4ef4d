"""What a method takes and gives, as its file records it. `None` means that the file does not say."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TypeAlias

import msgspec

from torchless._core.dtypes import Array
from torchless._core.expressions import Expression

Literal: TypeAlias = bool | int | float | str | None
Value: TypeAlias = Array | Literal

SCALAR_TAGS: dict[type, str] = {type(None): "None", bool: "Bool", int: "Int", float: "Double", str: "String"}


@dataclass(frozen=True)
class Bundle:
    """One set of inputs for a method, and the outputs that it should give, if known. `...` stands for any output."""

    inputs: Sequence[Value]
    expected: Sequence[Value | EllipsisType] | None = None


class Spec(msgspec.Struct, frozen=True):
    """One input, output or attribute."""

    name: str
    tag: str | None
    """None for a number of either kind."""
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    """-1 where the size may vary."""
    max_shape: tuple[int | None, ...] | None = None
    sample_shape: tuple[int | None, ...] | None = None
    dim_order: tuple[int, ...] | None = None
    is_memory_planned: bool | None = None
    frozen: bool = False
    """The export fixed this scalar at `value`."""
    value: Literal = None
    """A scalar's value when it was traced, or its default."""
    sample_dtype: str | None = None
    """Of a bundled input, where the file records no `dtype`."""
    nullable: bool = False
    has_default: bool = False

    @classmethod
    def of_literal(cls, name: str, value: Literal) -> "Spec":
        return cls(name, SCALAR_TAGS[type(value)], frozen=True, value=value)

    def __str__(self) -> str:
        if self.tag != "Tensor":
            return f"{self.tag} {self.value!r}" if self.frozen and self.value is not None else self.tag or "a number"
        return f"{self.dtype or 'Tensor'}{'' if self.shape is None else list(self.shape)}"


class Signature(msgspec.Struct, frozen=True):
    """All that is known of a method without compiling it."""

    name: str
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    operators: dict[str, int]
    num_instructions: int
    guards: tuple[Expression, ...] = ()
    """Conditions on the inputs' sizes, beyond their specs."""
    attributes: tuple[Spec, ...] = ()
    backends: tuple[str, ...] = ()
    memory_planned_buffer_sizes: tuple[int, ...] | None = None
    double_tolerance: tuple[float, float] = (0.0, 0.0)
    """How far (absolute, relative) a Double input may lie from its frozen value."""
    shape_error_code: str | None = None
    """The code for an input of the wrong shape, where the format's own runtime has a particular one."""
    outputs_vary: bool = False
    """Only a call shows what its outputs are, and `outputs` is empty."""
    uncallable: str | None = None
    """Why it cannot be called."""
    is_helper: bool = False
    """It is there to give other methods their bundled inputs."""
    warnings: tuple[str, ...] = ()
