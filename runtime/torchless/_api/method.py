"""ExecuTorch's `Method`, with its rules on what may be called when."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np

from torchless._api.metadata import MethodMeta
from torchless._core.dtypes import DTYPES, Array
from torchless._core.errors import InvalidArgumentError, InvalidStateError
from torchless._core.signature import Signature, Value
from torchless._engine.executable import Instance
from torchless._engine.inputs import check_guards, check_input, check_inputs, example_shape
from torchless._engine.stepper import Step, Stepper
from torchless._engine.stop import Stop

_Item = TypeVar("_Item")


class _Module(Protocol):
    """What a method needs of the `Module` that made it."""

    @property
    def _instance(self) -> Instance: ...

    def method_meta(self, method: str) -> MethodMeta: ...


class Method:
    """One caller's inputs, outputs and position in a method. State is the module's. Not thread-safe.

    A call at the wrong moment raises InvalidStateError, and a wrong index or value raises InvalidArgumentError.
    """

    last_step: Step | None = None
    """What the latest `step` ran."""

    def __init__(self, module: _Module, signature: Signature) -> None:
        self._module = module
        self._signature = signature
        self._inputs: dict[int, Value] = {}
        self._unset = {index for index, spec in enumerate(signature.inputs) if not spec.has_default}
        self._buffers: dict[int, Array] = {}
        self._outputs: list[Value] | None = None
        self._stepper: Stepper | None = None
        self._at_end = False

    @property
    def finished(self) -> bool:
        """Whether stepping has reached the end."""
        return self._at_end

    def method_meta(self) -> MethodMeta:
        return self._module.method_meta(self._signature.name)

    def set_input(self, value: Value, index: int) -> None:
        """A tensor is copied, unless the program left that input unplanned. Inputs stay set between runs."""
        self._require_start("set an input")
        spec = _at(self._signature.inputs, index, "input")
        check_input(self._signature, index, value)
        is_copied = isinstance(value, np.ndarray) and spec.is_memory_planned is not False
        self._inputs[index] = np.array(value) if is_copied else value
        self._unset.discard(index)

    def set_inputs(self, values: Sequence[Value]) -> None:
        self._require_start("set inputs")
        check_inputs(self._signature, values)
        self._inputs.clear()  # those that are left out have their defaults
        for index, value in enumerate(values):
            self.set_input(value, index)

    def get_input(self, index: int) -> Value:
        """The method's own array, not a copy. An input that was never set is zeros."""
        spec = _at(self._signature.inputs, index, "input")
        if index not in self._inputs:
            self._inputs[index] = np.zeros(example_shape(spec), DTYPES[spec.dtype]) if spec.dtype else spec.value
        return self._inputs[index]

    def get_inputs(self) -> list[Value]:
        """They all count as set from then on, because the caller may fill the arrays in place."""
        self._unset.clear()
        return self._all_inputs()

    def set_output_buffer(self, buffer: Array, index: int) -> None:
        """Has every run leave this output at the start of `buffer`. A memory-planned output has its place already."""
        spec = _at(self._signature.outputs, index, "output")
        if spec.dtype is None:
            why = "has no recorded dtype" if spec.tag == "Tensor" else f"is tagged {spec.tag}, not Tensor"
            raise InvalidArgumentError(f"output {index} ({spec.name}) {why}")
        if spec.is_memory_planned:
            raise InvalidStateError(
                f"output {index} ({spec.name}) is memory-planned; export with alloc_graph_output=False"
            )
        if not (isinstance(buffer, np.ndarray) and buffer.dtype == DTYPES[spec.dtype] and buffer.flags.carray):
            raise InvalidArgumentError(
                f"output {index} ({spec.name}) needs a writable, contiguous array of {spec.dtype}"
            )
        bounds = [size for size in spec.max_shape or () if size is not None]
        if spec.max_shape is not None and len(bounds) == len(spec.max_shape):
            _require_room(buffer, math.prod(bounds), index)
        elif self.method_meta()["stateful"]:  # finding it too small would come after state had changed
            raise InvalidArgumentError(
                f"output {index} ({spec.name}) has no upper bound, so no buffer is sure to hold it"
            )
        self._buffers[index] = buffer

    def execute(self) -> None:
        self._require_start("execute")
        if self._unset:
            index = min(self._unset)
            raise InvalidArgumentError(f"input {index} ({self._signature.inputs[index].name}) has not been set")
        self._outputs = None
        self._deliver(self._module._instance.run(self._signature.name, self._all_inputs()))

    def step(self, *, stop: Stop | None = None) -> bool:
        """Runs one instruction and returns True, or returns False at the end. After an error it stays where it was.

        The module's state changes when the last instruction has run, unless another call has changed it meanwhile,
        which is an InvalidStateError. A method's first step compiles its instructions, and `stop` can end that.
        """
        if self._at_end:
            return False
        stepper = self._stepper or self._begin(stop)
        step = stepper.step()
        self._stepper = stepper
        self.last_step = step or self.last_step
        if stepper.finished:
            self._at_end = True
            self._stepper = None
            self._module._instance.commit(stepper)
            computed = iter(stepper.outputs)
            self._deliver([spec.value if spec.frozen else next(computed) for spec in self._signature.outputs])
        return step is not None

    def reset_execution(self) -> None:
        """Goes back to the first instruction, once stepping has reached the end."""
        if not self._at_end:
            raise InvalidStateError("cannot reset until the end of the method has been reached")
        self._at_end = False

    def get_outputs(self) -> list[Value]:
        if self._outputs is None:
            raise InvalidStateError(f"{self._signature.name} has no outputs until it has run to its end")
        return list(self._outputs)

    def get_output(self, index: int) -> Value:
        _at(self.get_outputs() if self._signature.outputs_vary else self._signature.outputs, index, "output")
        return self.get_outputs()[index]

    def get_attribute(self, name: str) -> Array:
        """A copy of a named buffer, with the writes of the instructions stepped so far. Raises NotFoundError."""
        return self._module._instance.attribute(self._signature.name, name, self._stepper)

    def _all_inputs(self) -> list[Value]:
        return [self.get_input(index) for index in range(len(self._signature.inputs))]

    def _require_start(self, action: str) -> None:
        if self._stepper is not None or self._at_end:
            raise InvalidStateError(f"cannot {action} while stepping; step to the end, then call reset_execution()")

    def _begin(self, stop: Stop | None) -> Stepper:
        inputs = self._all_inputs()
        check_guards(self._signature, inputs)
        fed = [value for value, spec in zip(inputs, self._signature.inputs, strict=True) if not spec.frozen]
        self._outputs = None
        return self._module._instance.stepper(self._signature.name, fed, stop and stop._options)

    def _deliver(self, outputs: list[Value]) -> None:
        for index, buffer in self._buffers.items():
            result = np.asarray(outputs[index])
            _require_room(buffer, result.size, index)
            outputs[index] = place = buffer.reshape(-1)[: result.size].reshape(result.shape)
            place[...] = result
        self._outputs = outputs


def _at(specs: Sequence[_Item], index: int, kind: str) -> _Item:
    if not isinstance(index, int | np.integer) or not 0 <= index < len(specs):
        raise InvalidArgumentError(f"{kind} index {index!r:.40} is out of range: there are {len(specs)}")
    return specs[index]


def _require_room(buffer: Array, size: int, index: int) -> None:
    if buffer.size < size:
        raise InvalidArgumentError(f"output {index} needs room for {size} elements, but its buffer has {buffer.size}")
