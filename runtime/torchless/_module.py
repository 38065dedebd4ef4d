"""A loaded program with state of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import msgspec
import numpy as np

from torchless import _forks
from torchless._batching import run_batch
from torchless._compiling import Compiler, run_job
from torchless._dtypes import DTYPES, Array
from torchless._engine import cache
from torchless._engine.executable import Executable
from torchless._engine.inputs import check_inputs, example_inputs
from torchless._engine.manifest import CompiledMethod, Stored
from torchless._engine.script import Script
from torchless._engine.stepper import Stepper
from torchless._errors import Error, InvalidArgumentError, InvalidStateError, NotFoundError, unforeseen
from torchless._meta import MethodMeta
from torchless._method import Method
from torchless._signature import Bundle, Value
from torchless._stop import Stop
from torchless._verification import HOW_TO_BUNDLE, Report, verify

Check: TypeAlias = Callable[[list[Value]], object]


class Module:
    """Made by `torchless.load`. Thread-safe: calls that touch state take turns, and the others run side by side.

    Modules of one program share weights and compiled code, never state. Every call raises NotFoundError for an
    unknown method, and InvalidStateError once the module is closed.
    """

    def __init__(self, executable: Executable, compiler: Compiler | None) -> None:
        self._executable: Executable | None = executable
        self._compiler = compiler
        self._state = executable.fresh_state()
        self._version = 0
        self._lock = threading.Lock()
        self._is_torn = False
        _forks.watch(self)

    @property
    def format(self) -> str:
        """`pt2`, `pte`, `ptl` or `onnx`."""
        return self._open().manifest.format

    @property
    def method_names(self) -> list[str]:
        return list(self._open().manifest.methods)

    def method_meta(self, method: str = "forward") -> MethodMeta:
        compiled = self._compiled(method)
        session = self._open().runners[method].session
        providers = session.providers if session else []
        meta = MethodMeta(compiled.signature, providers, bool(compiled.graph.state), compiled.traits)
        if compiled.graph.declined:
            meta.setdefault("warnings", []).append(f"it runs on the CPU provider: {compiled.graph.declined}")
        if compiled.deviation:
            meta["precision"] = msgspec.json.decode(msgspec.json.encode(compiled.deviation))  # with lists for tuples
        return meta

    def num_outputs(self, method: str = "forward") -> int | None:
        """None for a method of a `.ptl` that returns a list or a dict."""
        signature = self._compiled(method).signature
        return None if signature.outputs_vary else len(signature.outputs)

    def example_inputs(self, method: str = "forward") -> list[Value]:
        """Tensors of ones, and scalars at their traced values. A size that varies is the export's, or its bound."""
        return example_inputs(self._compiled(method).signature)

    def forward(self, *inputs: Value) -> list[Value]:
        return self.run("forward", *inputs)

    def run(self, method: str, *inputs: Value, stop: Stop | None = None, check: Check | None = None) -> list[Value]:
        """Returns the flat list of outputs. Inputs are never written to.

        Raises InvalidArgumentError, with state as it was, if the inputs do not fit, the method fails on them, or
        `stop` is set before it ends.

        `check` is given the outputs before state changes, and must not use that state. Whatever it raises is passed
        on, with state as it was. That costs a copy of the state that the method writes.
        """
        return self._run(method, inputs, stop and stop._options, check)

    def run_batch(
        self, method: str, calls: Sequence[Sequence[Value]], *, max_rows: int, stop: Stop | None = None
    ) -> list[list[Value] | Error]:
        """What `run` would return or raise for each call. Those of a batchable method are joined, up to `max_rows`."""
        options = stop and stop._options
        return run_batch(self._compiled(method), lambda inputs: self._run(method, inputs, options), calls, max_rows)

    def get_attribute(self, name: str, method: str = "forward") -> Array:
        """A copy of a named buffer as it stands now."""
        return self._attribute(name, method, {})

    def method(self, name: str = "forward") -> Method:
        """A new `Method`: ExecuTorch's interface, with inputs that stay set, and stepping."""
        return Method(self, self._compiled(name).signature)

    def bundled_inputs(self) -> dict[str, list[Bundle]]:
        """The sets of inputs that the program's file carries, for each method that has any."""
        executable = self._open()
        methods = executable.manifest.methods
        return {name: [b.read(executable.folder) for b in m.bundled] for name, m in methods.items() if m.bundled}

    def bundled_tensors(self) -> Iterator[tuple[str, int, Array]]:
        """Every tensor in those sets, inputs before expected outputs, with its method and the index of its set."""
        for method, bundles in self.bundled_inputs().items():
            for index, bundle in enumerate(bundles):
                values = (*bundle.inputs, *(bundle.expected or ()))
                yield from ((method, index, value) for value in values if isinstance(value, np.ndarray))

    def run_bundled(self, method: str = "forward") -> list[list[Value]]:
        """The outputs for each of a method's sets, run in order on fresh state. NotFoundError if it has none."""
        self.method_meta(method)
        if not (bundles := self.bundled_inputs().get(method)):
            raise NotFoundError(f"{method} has no bundled inputs; {HOW_TO_BUNDLE[self.format]}")
        with self.clone() as scratch:
            return [scratch.run(method, *bundle.inputs) for bundle in bundles]

    def verify(
        self,
        supplied: Mapping[str, Sequence[Bundle]] | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        stop: Stop | None = None,
    ) -> Report:
        """Runs the bundled sets, then the `supplied` ones, then every other method on ones. Each kind has fresh state.

        Returns `{"ok", "results"}`, with a `status` in each result: `passed`, `failed`, `ran` with nothing to
        compare, or `skipped`. Floats must be within `atol + rtol * |expected|`, and everything else must be equal.
        """
        for method, bundles in (supplied or {}).items():
            for bundle in bundles:
                check_inputs(self._compiled(method).signature, bundle.inputs)
        signatures = {name: self._compiled(name).signature for name in self.method_names}
        bundled = self.bundled_inputs()
        report = verify(lambda: self.clone()._run, signatures, bundled, supplied or {}, rtol, atol, stop or Stop())
        advice = f"The program has no bundled inputs; {HOW_TO_BUNDLE[self.format]}."
        return report if bundled or supplied else report | {"advice": advice}

    def reset(self) -> None:
        """Puts state back to its start."""
        with self._lock:
            self._state = self._open().fresh_state()
            self._is_torn = False
            self._version += 1

    def clone(self) -> Module:
        """Another module of the same program, with fresh state."""
        return Module(self._open(), self._compiler)

    def close(self) -> None:
        """Frees the state, and the sessions if no other module uses them. Calls in progress finish first."""
        with self._lock:
            self._executable, self._state = None, []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Executable:
        if (executable := self._executable) is None:
            raise InvalidStateError("the module is closed")
        return executable

    def _compiled(self, method: str) -> CompiledMethod:
        methods = self._open().manifest.methods
        if method not in methods:
            raise NotFoundError(f"no method {method!r}; the program has {list(methods)}")
        return methods[method]

    def _after_fork(self) -> None:
        """State is written in place, so a call that held the lock may have been half-way through it."""
        self._is_torn |= self._lock.locked()
        self._lock = threading.Lock()

    def _require_whole_state(self) -> None:
        if self._is_torn:
            raise InvalidStateError(
                "this process was forked while another thread was using the module's state; reset() or clone() it"
            )

    def _run(
        self, method: str, inputs: Sequence[Value], options: Any = None, check: Check | None = None
    ) -> list[Value]:
        compiled = self._compiled(method)
        if not compiled.graph.state:
            return self._execute(compiled, inputs, [], options, check)
        with self._lock:
            self._require_whole_state()
            state = self._state
            if check is not None:
                written = {update.state for update in compiled.graph.updates}
                state = [array.copy() if index in written else array for index, array in enumerate(state)]
            outputs = self._execute(compiled, inputs, state, options, check)
            self._state = state
            self._version += bool(compiled.graph.updates)
            return outputs

    def _execute(
        self, compiled: CompiledMethod, inputs: Sequence[Value], state: list[Array], options: Any, check: Check | None
    ) -> list[Value]:
        try:
            outputs = self._open().run(compiled, inputs, state, options)
        except Error:
            raise
        except Exception as error:
            raise unforeseen("running the method", error) from error
        if check is not None:
            check(outputs)
        return outputs

    def _attribute(self, name: str, method: str, pending: Mapping[int, Value]) -> Array:
        executable, attributes = self._open(), self._compiled(method).attributes
        if name not in attributes:
            raise NotFoundError(f"{method} has no attribute {name!r}; it has {list(attributes)[:20]}")
        if isinstance(place := attributes[name], Stored):
            return place.read(executable.folder)
        with self._lock:
            self._require_whole_state()
            dtype = DTYPES[self._open().manifest.state[place].dtype]
            return np.array(pending.get(place, self._state[place]), dtype, order="C")

    def _stepper(self, method: str, inputs: Sequence[Value]) -> tuple[Stepper, int]:
        """A run on a copy of state as it is now, and the version of state to `_commit` it against."""
        executable = self._open()
        if executable.manifest.format == "onnx":
            raise InvalidArgumentError("an .onnx program has no instructions to step through", "NotSupported")
        if executable.manifest.format == "ptl":
            raise InvalidArgumentError("a .ptl cannot be stepped: its operators run in whole stretches", "NotSupported")
        with cache.still_cached():
            folder = cache.writable(executable.folder)
            path = folder / f"script-{self.method_names.index(method)}"
            try:
                script = msgspec.msgpack.decode(path.read_bytes(), type=Script)
            except (FileNotFoundError, msgspec.DecodeError):
                run_job(self._compiler, "cut", folder, method, path)
                script = msgspec.msgpack.decode(path.read_bytes(), type=Script)
        with self._lock:
            self._require_whole_state()
            dtypes = [DTYPES[stored.dtype] for stored in self._open().manifest.state]
            state, version = {i: self._state[i].astype(dtypes[i], order="C") for i in script.state}, self._version
        return Stepper(script, folder, executable.target.on_cpu(), inputs, state), version

    def _commit(self, version: int, updates: Mapping[int, Value]) -> None:
        with self._lock:
            self._open()
            self._require_whole_state()
            if updates and version != self._version:
                raise InvalidStateError("another call changed the module's state during this run, which is discarded")
            for index, value in updates.items():
                self._state[index] = np.array(value, self._state[index].dtype)
            self._version += bool(updates)
