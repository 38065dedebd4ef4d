"""Records one call's tensor operators, runs them when the bytecode needs an element, and limits the call's work."""

import math
import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from torchless._core.dtypes import Array
from torchless._core.errors import InvalidArgumentError
from torchless._engine.jobs import JobRunner
from torchless._script.graphs import Graphs
from torchless._script.plans import Kernel, Operand, Pattern
from torchless._script.segment import Segment
from torchless._script.values import Memory, Tensor, Varying, clock

MAX_STEPS = 10_000_000
_MAX_SECONDS = 600.0
_MAX_NODES = 4096
_STEPS_PER_NODE = 50
_STEPS_PER_RUN = 200

# A trace does its arithmetic on sizes with 0-d tensors. These are folded, as reading one would end the segment.
SIZE_ARITHMETIC = frozenset(
    """add sub rsub mul div true_divide floor_divide remainder fmod neg abs ceil floor trunc round sqrt rsqrt reciprocal
    pow maximum minimum clamp eq ne lt le gt ge _to_copy clone""".split()
)
# Given contiguous tensors, these may still return one that is not.
_RESTRIDING = frozenset(
    """einsum tensordot lstm gru rnn_tanh rnn_relu scaled_dot_product_attention nonzero argwhere index empty_strided
    new_empty_strided empty_permuted rot90 embedding_bag cdist matmul meshgrid broadcast_tensors""".split()
)
_RUN_TIME_FLOAT = Operand(None, ())


class OperatorError(InvalidArgumentError):
    """A refusal whose message calls the operator "it". The interpreter puts the operator's name in front."""


class SharedStateError(Exception):
    """The call is about to change state that other calls may be reading, and must start again on a copy."""


class CallContext:
    """The running state of one call of a method. Every operator's implementation takes it as `call`."""

    def __init__(
        self, graphs: Graphs, jobs: JobRunner, shared: Collection[int] | None, options: Any, is_mobile: bool
    ) -> None:
        """`shared` has the ids of the objects that other calls may be reading, or is None if the call has its own
        state.

        `options` are onnxruntime's RunOptions, or None.
        """
        self.is_mobile = is_mobile
        self.steps = 0
        self._graphs = graphs
        self._jobs = jobs
        self._shared = shared
        self._began = next(clock)
        self._deadline = time.monotonic() + _MAX_SECONDS
        self._options = options
        self._segment = Segment()
        self._last_writes: dict[int, tuple[int, int]] = {}
        """For each family of memories, which member was last written to, and when."""

    def spend(self, steps: int) -> None:
        """Counts work, and raises if the call has passed its limits or has been told to stop."""
        self.steps += steps
        if self.steps > MAX_STEPS or time.monotonic() > self._deadline:
            limit = f"{MAX_STEPS:,} steps" if self.steps > MAX_STEPS else f"{_MAX_SECONDS:g} s"
            raise InvalidArgumentError(f"the method was stopped after {limit}; does it loop forever?", "OutOfResources")
        if self._options is not None and self._options.terminate:
            raise InvalidArgumentError("the method was stopped", "OutOfResources")

    def require_own(self, container: object) -> None:
        """Raises SharedStateError if other calls may be reading `container`, which is about to be changed."""
        if self._shared is not None and id(container) in self._shared:
            raise SharedStateError

    def require_certain(self, memory: Memory) -> None:
        """Refuses to read a copy that PyTorch might have made a view, after a write to another of its family."""
        writer, when = self._last_writes.get(memory.family, (memory.born, 0))
        if writer != memory.born and memory.born < when:
            raise InvalidArgumentError(
                "a tensor is read after a write to another that may share its memory, as after reshape(), flatten() "
                "or contiguous(); use view() or clone() in the model",
                "NotSupported",
            )

    def __call__(self, op: str, *args: Any) -> Tensor:
        """The result of an operator that neither writes to its arguments nor gives a view of one."""
        return self.compute(op, args)[0]

    def compute(self, op: str, args: Sequence[Any]) -> list[Tensor]:
        """Records an operator that writes to no argument. Arithmetic on sizes is instead computed at once."""
        kernel, operands = self.kernel(op, args)
        namespace, name, _ = op.split(".")
        if name in SIZE_ARITHMETIC and all(t.memory.is_known and not t.recipe for t in operands):
            folded = self._graphs.fold(kernel, self.read(*operands), self._jobs, self._options)
            return [Tensor.of(folded, is_known=True)]
        is_contiguous = namespace == "aten" and name not in _RESTRIDING and all(map(is_row_major, operands))
        return self._record(kernel, operands, is_contiguous)

    def write(self, op: str, args: Sequence[Any], targets: Sequence[Tensor]) -> list[Tensor]:
        """Calls an operator that writes to `targets`."""
        for memory in (target.memory for target in targets):
            if self._shared is not None and memory.family < self._began:
                raise SharedStateError
            if memory.weight is not None:
                self._require_unshared_weight(memory.weight)
                # From here on it is an input of each graph, and no longer a constant.
                memory.weight = None
                memory.serial = next(clock)
            memory.is_known = False
        kernel, operands = self.kernel(op, args)
        return self._record(kernel, operands, is_contiguous=False, written=targets)

    def is_scratch(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a size that this call computed, and so can be updated without running a segment."""
        memory = tensor.memory
        return memory.is_known and not tensor.recipe and memory.family == memory.born and memory.born > self._began

    def kernel(self, op: str, args: Sequence[Any]) -> tuple[Kernel, list[Tensor]]:
        """Returns the kernel of `op` for these arguments, and the tensors among them."""
        self.spend(_STEPS_PER_NODE)
        operands: list[Tensor] = []
        kernel = self._graphs.kernel(op, _pattern(args, operands, lifts_floats=True), self._jobs, self._options)
        if (isinstance(kernel, str) or not kernel.is_static) and any(t.type is _RUN_TIME_FLOAT for t in operands):
            operands = []
            pattern = _pattern(args, operands, lifts_floats=False)
            kernel = self._graphs.kernel(op, pattern, self._jobs, self._options)
        if isinstance(kernel, str):
            raise OperatorError(kernel)
        if self._last_writes:
            for operand in operands:
                self.require_certain(operand.memory)
        return kernel, operands

    def read(self, *tensors: Tensor) -> list[Array]:
        """Returns the tensors' elements, running the segment if need be. The arrays must not be changed."""
        views = [tensor for tensor in tensors if tensor.recipe]
        for tensor in tensors:
            self.require_certain(tensor.memory)
        must_run = views or any(tensor.memory.data is None for tensor in tensors)
        viewed = iter(self.flush(views) if must_run else ())
        return [next(viewed) if tensor.recipe else np.asarray(tensor.memory.data) for tensor in tensors]

    def finish(self, tensors: Sequence[Tensor]) -> list[Array]:
        """Ends the call, and returns the tensors' elements as arrays that the caller may keep and change."""
        for tensor in tensors:
            self.require_certain(tensor.memory)
        ready = [None if tensor.recipe else tensor.memory.data for tensor in tensors]
        wanted = [tensor for tensor, data in zip(tensors, ready, strict=True) if data is None]
        computed = iter(self.flush(wanted) if self._shared is None else self._run(wanted))
        return [next(computed) if data is None else np.array(data, order="C") for data in ready]

    def flush(self, wanted: Sequence[Tensor] = ()) -> list[Array]:
        """Runs the segment, so that every memory has its data. Returns the elements of `wanted`."""
        live = self._segment.live()
        results = self._run([*(Tensor(memory, memory.type) for memory in live), *wanted])
        for memory, data in zip(live, results, strict=False):
            memory.data = data
            memory.type = Operand(memory.type.dtype, data.shape)
        return results[len(live) :]

    def _record(
        self, kernel: Kernel, operands: Sequence[Tensor], is_contiguous: bool, written: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        memories = [Memory(result, None, is_contiguous) for result in kernel.results]
        first_number = self._segment.add(kernel, operands)
        for number, memory in enumerate(memories, first_number):
            self._segment.define(memory, number)
        for memory in (target.memory for target in written):
            self._segment.invalidate(memory)
            self._last_writes[memory.family] = memory.born, next(clock)
        if not kernel.is_static or len(self._segment.nodes) >= _MAX_NODES:
            self.flush()
        return [Tensor(memory, memory.type) for memory in memories]

    def _run(self, outputs: Sequence[Tensor]) -> list[Array]:
        self.spend(_STEPS_PER_RUN)
        segment = self._segment
        self._segment = Segment()
        if not outputs:
            return []
        plan = segment.plan(outputs)
        dtypes = [output.type.dtype for output in outputs]
        return self._graphs.run(plan, segment.feed, dtypes, self._jobs, self._options)

    def _require_unshared_weight(self, index: int) -> None:
        weight = self._graphs.weights[index]
        if sum(np.may_share_memory(weight, other) for other in self._graphs.weights) > 1:
            raise OperatorError("it writes to a tensor that shares memory with another in the file", "NotSupported")


def is_row_major(tensor: Tensor) -> bool:
    """Whether PyTorch is certain to have the tensor's elements next to one another, in order."""
    memory = tensor.memory
    if tensor.recipe and any(kernel.op != "aten.view.default" for kernel, _ in tensor.recipe):
        return False
    return memory.is_contiguous or max(memory.type.shape, default=1) == math.prod(memory.type.shape)


def _pattern(args: Sequence[Any], operands: list[Tensor], lifts_floats: bool) -> Pattern:
    """Describes `args` for the compiler, and appends the tensors among them to `operands`.

    With `lifts_floats`, a `Varying` float becomes an input of the graph instead of a constant in it.
    """
    items = []
    for item in args:
        kind = type(item)
        if kind is Tensor:
            operands.append(item)
            items.append(item.type)
        elif kind is int or kind is str or item is None:
            items.append(item)
        elif kind is list or kind is tuple:
            items.append(_pattern(item, operands, lifts_floats))
        elif kind is Varying and lifts_floats:
            operands.append(Tensor(Memory(_RUN_TIME_FLOAT, np.array(float(item)), True), _RUN_TIME_FLOAT))
            items.append(_RUN_TIME_FLOAT)
        elif isinstance(item, bool | float | complex):
            items.append(repr(item).encode())
        else:
            raise TypeError(f"it cannot take a {kind.__name__}")
    return tuple(items)
