"""What the public `Decoder` needs of each way to run a language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torchless._core.dtypes import Array

Memory = TypeVar("Memory")
"""What a backend keeps for one conversation."""


@dataclass(frozen=True)
class Segment(Generic[Memory]):
    """One conversation's part of a step."""

    memory: Memory
    past: Sequence[int]
    """The tokens that come before. `memory` may have more, from a step that failed or from before a cut."""
    tokens: Sequence[int]
    num_logits: int


class Backend(Protocol[Memory]):
    """The caller makes sure that calls take turns."""

    def new_memory(self) -> Memory: ...

    def copy(self, memory: Memory, length: int) -> Memory:
        """A new memory for a conversation that shares the first `length` tokens."""

    def truncate(self, memory: Memory, length: int) -> None: ...

    def bytes_for(self, length: int) -> int: ...

    def run(self, segments: Sequence[Segment[Memory]], options: Any) -> list[Array]:
        """Each segment's last logits. If it raises, the caller truncates each memory to its past."""
