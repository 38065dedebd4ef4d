"""How a transport hands a call's values to `infer`, and gets its answer."""

from collections.abc import Sequence
from typing import Protocol, TypeVar, runtime_checkable

from torchless import MethodMeta, Value

_Answer_co = TypeVar("_Answer_co", covariant=True)


class Payload(Protocol[_Answer_co]):
    """A call's inputs, which may still be encoded. `infer` decides on which thread each step runs, and times it."""

    is_small: bool
    """Whether decoding is quick enough for the event loop."""

    def decode(self, meta: MethodMeta) -> list[Value]:
        """Returns the inputs. It is called once, before `encode`."""

    def encode(self, outputs: list[Value], meta: MethodMeta) -> _Answer_co:
        """Returns the answer. It may refuse outputs that only the call has revealed, and state then stays as it was."""


@runtime_checkable
class CopyingPayload(Protocol):
    """A payload that converts its values, and so needs memory for them a second time."""

    def decoding_bytes(self) -> int:
        """About how much memory `decode` will take."""

    def encoded_bytes(self, outputs: list[Value], meta: MethodMeta) -> int:
        """About how much memory `encode` will take."""


class Values:
    """The payload of a caller that already has its inputs as values, and wants the outputs as they are."""

    is_small = True

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._inputs = list(inputs)

    def decode(self, meta: MethodMeta) -> list[Value]:
        return self._inputs

    def encode(self, outputs: list[Value], meta: MethodMeta) -> list[Value]:
        return outputs
