"""Makes modules of cache entries. The mobile interpreter is slow to import, so only a `.ptl` imports it."""

from pathlib import Path
from typing import cast

from torchless._compiling import Compiler
from torchless._engine.executable import Executable
from torchless._engine.manifest import Manifest
from torchless._engine.target import Target
from torchless._module import Module


def open_executable(folder: Path, target: Target, compiler: Compiler | None) -> Executable:
    if (manifest := Manifest.read(folder)).format != "ptl":
        return Executable(folder, manifest, target)
    from torchless._mobile_module import MobileExecutable

    return MobileExecutable(folder, manifest, target, compiler)


def module_of(executable: Executable, compiler: Compiler | None) -> Module:
    if executable.manifest.format != "ptl":
        return Module(executable, compiler)
    from torchless._mobile_module import MobileExecutable, MobileModule

    return MobileModule(cast(MobileExecutable, executable), compiler)
