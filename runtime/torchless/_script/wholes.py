"""The methods that are compiled whole, with sizes that vary, so that their calls skip the interpreter."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from torchless._core import forks
from torchless._core.errors import InvalidArgumentError, LoadError
from torchless._core.manifest import Manifest, still_cached
from torchless._core.signature import Value
from torchless._engine.compiled import CompiledProgram
from torchless._engine.jobs import JobRunner
from torchless._engine.runner import Runner
from torchless._engine.stop_checks import holding
from torchless._engine.target import Target
from torchless._script.jobs import CompileWhole

_MAX_VARIANTS = 16


class Wholes:
    """Those that the load compiled, and one for each other set of dtypes and ranks that calls bring. Thread-safe."""

    def __init__(self, folder: Path, manifest: Manifest, target: Target, checked: Mapping[str, Runner]) -> None:
        self._folder = folder
        self._manifest = manifest
        self._target = target
        methods = {name: method.as_whole() for name, method in manifest.methods.items() if method.whole}
        self.programs = (
            [CompiledProgram(folder, replace(manifest, methods=methods), target, checked)] if methods else []
        )
        self._tried: set[object] = set()
        self._compiling = threading.Lock()
        forks.watch(self)

    def run(self, method: str, inputs: Sequence[Value], jobs: JobRunner, options: Any) -> list[Value] | None:
        """The outputs, or None if the call has to be interpreted."""
        program = self.program_for(method, inputs, jobs, options)
        if program is None:
            return None
        try:
            return program.run(method, inputs, [], options)
        except InvalidArgumentError:
            if options is not None and options.terminate:
                raise
            return None  # only the interpreter can tell a wrong call from one that the graph was not made for

    def program_for(
        self, method: str, inputs: Sequence[Value], jobs: JobRunner, options: Any
    ) -> CompiledProgram | None:
        """The graph that takes these inputs, which is compiled if need be. None if there can be no such graph."""
        if not all(isinstance(value, np.ndarray) and value.size for value in inputs):
            return None
        program = self._accepting(method, inputs)
        if program is None and not self._manifest.methods[method].why_interpreted:
            with holding(self._compiling, options):
                program = self._accepting(method, inputs) or self._variant(method, inputs, jobs, options)
        return program

    def _after_fork(self) -> None:
        self._compiling = threading.Lock()

    def _accepting(self, method: str, inputs: Sequence[Value]) -> CompiledProgram | None:
        return next((program for program in self.programs if program.accepts(method, inputs)), None)

    def _variant(self, method: str, inputs: Sequence[Any], jobs: JobRunner, options: Any) -> CompiledProgram | None:
        """Opens the graph for inputs like these from the cache entry, compiling it first if it is not there."""
        shapes = [tensor.shape for tensor in inputs]
        batches = [shape[:1] for shape in shapes]
        key = method, *((t.dtype.name, t.ndim, shapes.index(t.shape), batches.index(t.shape[:1])) for t in inputs)
        if key in self._tried or len(self._tried) >= _MAX_VARIANTS:
            return None
        path = self._folder / f"whole-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
        with still_cached():
            if not path.exists():
                jobs.run(CompileWhole(method, path, self._target, inputs, try_out=jobs.is_isolated), options)
            if not path.exists():  # the fault may be this call's, so a later one tries again
                return None
            self._tried.add(key)
            with suppress(msgspec.DecodeError, LoadError):
                manifest = msgspec.msgpack.decode(path.read_bytes(), type=Manifest)
                if manifest.methods:
                    self.programs = [*self.programs, CompiledProgram(self._folder, manifest, self._target, {})]
        return self._accepting(method, inputs)
