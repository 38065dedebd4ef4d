"""A mobile file, ready to be called."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from torchless._core.errors import Error, InvalidArgumentError, LoadError, unforeseen
from torchless._core.signature import Value
from torchless._engine.jobs import JobRunner
from torchless._engine.target import Target
from torchless._formats.read import read_bytecode
from torchless._formats.source import mapped
from torchless._script import schemas
from torchless._script.call import CallContext, SharedStateError
from torchless._script.graphs import Graphs
from torchless._script.interpreter import Interpreter
from torchless._script.state import State
from torchless._script.values import Tensor


class Program:
    """A mobile file's bytecode and initial state. It is shared by all its modules, and is thread-safe.

    `lowered` has those of its operators that have a lowering.
    """

    def __init__(self, folder: Path, target: Target, lowered: Collection[str], jobs: JobRunner) -> None:
        bytecode = read_bytecode(mapped(folder / "program"))
        self.methods = bytecode.methods
        self.lowered = lowered
        self._is_mobile = bytecode.is_mobile
        self.graphs = Graphs(folder, target, bytecode.weights)
        try:
            self._interpreter = Interpreter(bytecode, lowered)
            self.start = State.load(bytecode, self._interpreter, self.call(None, jobs))
        except InvalidArgumentError as error:
            raise LoadError(f"the module's __setstate__ failed: {error}", "InvalidProgram") from error

    @property
    def warnings(self) -> list[str]:
        """The warnings from checking the segments that calls have needed so far."""
        return list(self.graphs.warnings)

    def call(self, shared: State | None, jobs: JobRunner, options: Any = None) -> CallContext:
        """Begins a call. `shared` is the state that it may only read, or None if it works on a copy of its own."""
        return CallContext(self.graphs, jobs, None if shared is None else shared.ids, options, self._is_mobile)

    def evaluate(self, call: CallContext, state: State, method: str, inputs: Sequence[Value]) -> Any:
        """What the method returns, with its tensors yet to be computed."""
        function = self.methods[method]
        stack = [state.module, *schemas.arguments(function, inputs)]
        return self._interpreter.run(call, state.constants, function.name, stack)

    def run(self, call: CallContext, state: State, method: str, inputs: Sequence[Value]) -> list[Value]:
        try:
            return finished(call, _outputs(self.evaluate(call, state, method, inputs), method))
        except (Error, SharedStateError):
            raise
        except Exception as error:
            raise unforeseen("running the method", error) from error


def _outputs(result: Any, method: str) -> list[Any]:
    try:
        return schemas.leaves(result)
    except (InvalidArgumentError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the result of {method}: {error}", "NotSupported") from error


def finished(call: CallContext, values: Sequence[Any]) -> list[Value]:
    """Ends the call, and gives `values` with arrays for their tensors."""
    arrays = iter(call.finish([value for value in values if isinstance(value, Tensor)]))
    return [next(arrays) if isinstance(value, Tensor) else value for value in values]
