"""Runs that write some of their outputs into the memory of their inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchless._core.dtypes import Array, DType


class Buffer(NamedTuple):
    """It does not refer to its array, so that a binding can be dropped when the array is."""

    input: str
    output: str
    dtype: DType
    shape: tuple[int, ...]
    address: int


@dataclass(frozen=True, eq=False)
class Binding:
    """Tells a session which of its outputs to write into which inputs. It stays valid across a sleep or a fork."""

    buffers: Sequence[Buffer]
    outputs: Sequence[str]
    """The others, which a run returns."""


class Bound:
    """A binding as one open session of onnxruntime's has it."""

    def __init__(self, session: Any, binding: Binding) -> None:
        self._session = session
        self._bound = session.io_binding()
        for name in binding.outputs:
            self._bound.bind_output(name)
        for input, output, dtype, shape, address in binding.buffers:
            self._bound.bind_input(input, "cpu", 0, dtype, shape, address)
            self._bound.bind_output(output, "cpu", 0, dtype, shape, address)

    def run(self, outputs: Sequence[str], feed: Mapping[str, Array], options: Any) -> list[Array]:
        bound = self._bound
        for name, array in feed.items():
            bound.bind_cpu_input(name, array)
        try:
            self._session.run_with_iobinding(bound, options)
            results = bound.get_outputs_as_ortvaluevector()
            return [results[index].numpy() for index in range(len(outputs))]
        finally:
            for name in outputs:
                bound.bind_output(name)  # or the binding would keep this result, and the next run write over it
