"""Makes modules of cache entries. The mobile interpreter is slow to import, so only a `.ptl` imports it."""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

from torchless import _forks
from torchless._compiling import Compiler
from torchless._engine.executable import Executable, Runner
from torchless._engine.manifest import Manifest
from torchless._engine.target import Target
from torchless._errors import Error, unforeseen
from torchless._module import Module


def open_executable(
    folder: Path, target: Target, compiler: Compiler | None, runners: Mapping[str, Runner] | None = None
) -> Executable:
    try:
        with _forks.loading():
            manifest = Manifest.read(folder)
            if manifest.format != "ptl":
                return Executable(folder, manifest, target, runners)
            from torchless._mobile_module import MobileExecutable

            return MobileExecutable(folder, manifest, target, compiler)
    except (Error, OSError):
        raise
    except Exception as error:
        raise unforeseen("loading the program", error) from error


def module_of(executable: Executable, compiler: Compiler | None) -> Module:
    if executable.manifest.format != "ptl":
        return Module(executable, compiler)
    from torchless._mobile_module import MobileExecutable, MobileModule

    return MobileModule(cast(MobileExecutable, executable), compiler)
