"""A loaded program with state of its own."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from torchless._api.batching import batch_key, run_batch
from torchless._api.compilers import Compiler, job_runner
from torchless._api.decoder import Decoder
from torchless._api.metadata import MethodMeta
from torchless._api.method import Method
from torchless._api.profiles import summarize
from torchless._core.dtypes import Array
from torchless._core.errors import Error, InvalidStateError, NotFoundError
from torchless._core.manifest import CompiledMethod
from torchless._core.signature import Bundle, Value
from torchless._engine.decoding.choosing import choose
from torchless._engine.executable import Check, Executable, Instance
from torchless._engine.inputs import check_inputs, described, example_inputs
from torchless._engine.residency import Memory
from torchless._engine.stop import Stop
from torchless._engine.verification import HOW_TO_BUNDLE, Report, verify


class Module:
    """Made by `torchless.load`. Thread-safe: calls that touch state take turns, and the others run side by side.

    Modules of one program share weights and compiled code, never state. Every call raises NotFoundError for an
    unknown method, and InvalidStateError once the module is closed.
    """

    def __init__(
        self, executable: Executable, compiler: Compiler | None, digest: str = "", auto: dict[str, Any] | None = None
    ) -> None:
        self._auto = auto
        self._digest = digest
        self._compiler = compiler
        self._jobs = job_runner(compiler, id(executable), executable.manifest.request.plugins)
        self._parts: tuple[Executable, Instance] | None = executable, executable.instantiate(self._jobs)

    @property
    def format(self) -> str:
        """`pt2`, `pte`, `ptl`, `torchscript` or `onnx`."""
        return self._executable.manifest.format

    @property
    def digest(self) -> str:
        """The SHA-256 of the program's file in hex. With data files, that of all their digests, sorted, one a line."""
        return self._digest

    @property
    def method_names(self) -> list[str]:
        return list(self._executable.manifest.methods)

    def method_meta(self, method: str = "forward") -> MethodMeta:
        compiled = self._compiled(method)
        meta = MethodMeta._of_loaded(compiled, self._executable.status(method))
        if self._auto:
            meta["auto"] = copy.deepcopy(self._auto)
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
        on, with state as it was.
        """
        self._compiled(method)
        return self._open()[1].run(method, inputs, stop and stop._options, check)

    def run_batch(
        self, method: str, calls: Sequence[Sequence[Value]], *, max_rows: int, stop: Stop | None = None
    ) -> list[list[Value] | Error]:
        """What `run` would return or raise for each call. Those of a batchable method are joined, up to `max_rows`."""
        run = functools.partial(self._instance.run, method, options=stop and stop._options)
        return run_batch(self._compiled(method).as_whole(), run, calls, max_rows)

    def batch_key(self, method: str, inputs: Sequence[Value]) -> Hashable | None:
        """Calls with equal keys can be joined by `run_batch`. None for a call that can be joined with no other."""
        return batch_key(self._compiled(method).as_whole(), inputs)

    def get_attribute(self, name: str, method: str = "forward") -> Array:
        """A copy of a named buffer as it stands now."""
        self._compiled(method)
        return self._instance.attribute(method, name)

    def method(self, name: str = "forward") -> Method:
        """A new `Method`: ExecuTorch's interface, with inputs that stay set, and stepping."""
        return Method(self, self._compiled(name).signature)

    def decoder(self) -> Decoder:
        """A new `Decoder`, which runs `forward` for many conversations. NotFoundError if it is no language model's."""
        return Decoder(
            choose(self._executable, job_runner(self._compiler, plugins=self._executable.manifest.request.plugins))
        )

    def bundled_inputs(self) -> dict[str, list[Bundle]]:
        """The sets of inputs that the program's file carries, for each method that has any."""
        return self._executable.bundled_inputs()

    def bundled_tensors(self) -> Iterator[tuple[str, int, Array]]:
        """Every tensor in those sets, inputs before expected outputs, with its method and the index of its set."""
        for method, bundles in self.bundled_inputs().items():
            for index, bundle in enumerate(bundles):
                values = (*bundle.inputs, *(bundle.expected or ()))
                yield from ((method, index, value) for value in values if isinstance(value, np.ndarray))

    def run_bundled(self, method: str = "forward") -> list[list[Value]]:
        """The outputs for each of a method's sets, run in order on fresh state. NotFoundError if it has none."""
        self.method_meta(method)
        bundles = self.bundled_inputs().get(method)
        if not bundles:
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
        return verify(self._executable, self._jobs, supplied, rtol, atol, stop)

    def profile(
        self, method: str = "forward", inputs: Sequence[Value] | None = None, *, stop: Stop | None = None
    ) -> dict[str, Any]:
        """Where a warm call's time goes. It runs on fresh state, by default on the first bundled inputs, or on ones.

        Returns `{"method", "inputs", "runs", "seconds", "layers", "operators", "traceEvents"}`, which as JSON is also a
        Chrome trace. Layers and operators each have a `name`, `seconds` and a `share`, and come slowest first.
        """
        self._compiled(method)
        if inputs is None:
            bundles = self.bundled_inputs().get(method)
            inputs = bundles[0].inputs if bundles else self.example_inputs(method)
        runs = self._instance.profile(method, inputs, stop and stop._options)
        return {"method": method, "inputs": [described(value) for value in inputs]} | summarize(runs)

    def memory(self) -> Memory:
        return self._instance.memory()

    def sleep(self) -> None:
        """Frees the weights and sessions of all the program's modules. State stays, and the next call wakes them.

        A program whose files have been deleted from the cache stays awake.
        """
        self._executable.sleep()

    def wake(self) -> None:
        """Opens the program from the cache now. Raises InvalidStateError if its files there have changed."""
        self._executable.wake()

    def reset(self) -> None:
        """Puts state back to its start."""
        self._instance.reset()

    def clone(self) -> Module:
        """Another module of the same program, with fresh state."""
        return Module(self._executable, self._compiler, self._digest, self._auto)

    def close(self) -> None:
        """Frees the state, and the sessions if no other module uses them. Calls in progress finish first."""
        parts = self._parts
        if parts is not None:
            parts[1].close()
        self._parts = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _executable(self) -> Executable:
        return self._open()[0]

    @property
    def _instance(self) -> Instance:
        return self._open()[1]

    def _open(self) -> tuple[Executable, Instance]:
        parts = self._parts
        if parts is None:
            raise InvalidStateError("the module is closed")
        return parts

    def _compiled(self, method: str) -> CompiledMethod:
        methods = self._open()[0].manifest.methods
        if method not in methods:
            raise NotFoundError(f"no method {method!r}; the program has {list(methods)}")
        return methods[method]
