"""A module whose methods are mobile bytecode."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from torchless._compiling import Compiler
from torchless._dtypes import Array
from torchless._engine import cache
from torchless._engine.executable import Executable
from torchless._engine.inputs import check_inputs
from torchless._engine.manifest import Manifest
from torchless._engine.target import Target
from torchless._errors import NotFoundError
from torchless._meta import MethodMeta
from torchless._mobile.call import SharedStateError
from torchless._mobile.program import Program
from torchless._mobile.state import State
from torchless._mobile.values import Instance
from torchless._module import Check, Module
from torchless._signature import Value


class MobileExecutable(Executable):
    def __init__(self, folder: Path, manifest: Manifest, target: Target, compiler: Compiler | None) -> None:
        super().__init__(folder, manifest, target)
        self.program = Program(cache.writable(folder), target, self.manifest.lowered, compiler)
        self.stateful = set(self.manifest.stateful)
        """The methods that set an attribute, and those that a call has shown to write to one."""


class MobileModule(Module):
    def __init__(self, executable: MobileExecutable, compiler: Compiler | None) -> None:
        super().__init__(executable, compiler)
        self._objects = executable.program.start

    def method_meta(self, method: str = "forward") -> MethodMeta:
        executable = self._open()
        providers = [name for name, _ in executable.target.providers]
        compiled = self._compiled(method)
        meta = MethodMeta(compiled.signature, providers, method in executable.stateful, compiled.traits)
        if warnings := executable.program.warnings:
            meta["warnings"] = [*meta.get("warnings", ()), *warnings]
        return meta

    def reset(self) -> None:
        with self._lock:
            self._objects = self._open().program.start

    def clone(self) -> Module:
        return MobileModule(self._open(), self._compiler)

    def close(self) -> None:
        with self._lock:
            self._executable = None
            self._objects = State(Instance(""), {})

    def _open(self) -> MobileExecutable:
        return cast("MobileExecutable", super()._open())

    def _run(
        self, method: str, inputs: Sequence[Value], options: Any = None, check: Check | None = None
    ) -> list[Value]:
        shared = self._objects
        executable = self._open()
        check_inputs(self._compiled(method).signature, inputs)
        program = executable.program
        if method not in executable.stateful:
            with suppress(SharedStateError):
                outputs = program.run(program.call(shared, self._compiler, options), shared, method, inputs)
                if check is not None:
                    check(outputs)
                return outputs
            executable.stateful.add(method)
        with self._lock:
            call = self._open().program.call(None, self._compiler, options)
            own = self._objects.copy(call)
            kept = [value.copy() if isinstance(value, np.ndarray) else value for value in inputs]  # state may hold one
            outputs = program.run(call, own, method, kept)
            after = own.copy(call)
            if check is not None:
                check(outputs)
            self._objects = after
            return outputs

    def _attribute(self, name: str, method: str, pending: Mapping[int, Value]) -> Array:
        shared, program = self._objects, self._open().program
        self._compiled(method)
        if (tensor := shared.attribute(name)) is None:
            raise NotFoundError(f"the module has no tensor {name!r}")
        return program.call(shared, self._compiler).finish([tensor])[0]
