"""`load` and `inspect`."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from torchless._compiling import Compiler, run_job
from torchless._engine import cache
from torchless._engine.executable import Executable
from torchless._engine.manifest import Request
from torchless._engine.target import Provider, Target
from torchless._errors import InvalidArgumentError, LoadError
from torchless._formats.detect import onnx_companions
from torchless._mobile_module import module_of, open_executable
from torchless._module import Module

StrPath: TypeAlias = str | os.PathLike[str]

_executables: weakref.WeakValueDictionary[tuple[Path, Target], Executable] = weakref.WeakValueDictionary()


def load(
    path: StrPath,
    data: Sequence[StrPath] = (),
    model_name: str | None = None,
    *,
    methods: Sequence[str] | None = None,
    providers: Sequence[Provider] | None = None,
    threads: int | None = None,
    max_bytes: int | None = None,
    compiler: Compiler | None = None,
) -> Module:
    """Compiles a `.pt2`, `.pte`, `.ptl` or `.onnx` file, or finds it in the cache. The module has fresh state.

    Args:
        data: The files that hold its external weights. Those of an `.onnx` are also looked for beside it.
        model_name: Which model of a `.pt2` archive that holds several.
        methods: Load only these.
        providers: onnxruntime's execution providers in order of preference, each a name or `(name, options)`.
        threads: For one call; by default, as many as this process has CPUs.
        max_bytes: The most memory that the files may inflate to, and that their state and tensors may declare.
        compiler: Compile in its child process instead of this one.

    Raises:
        NotFoundError: A file, model or method does not exist.
        LoadError: The file is damaged, or needs something that is missing, all of which the message names.
        TooLargeError: It is past `max_bytes`.
    """
    target, paths = Target.of(providers, threads), _paths(path, data)
    data_names, provider_names = tuple(item.name for item in paths[1:]), tuple(name for name, _ in target.providers)
    request = Request(data_names, model_name, _names(methods), provider_names)
    try:
        executable = _executable(paths, request, target, max_bytes, compiler)
        executable.manifest.require_within(max_bytes)  # it may have been compiled under another limit
        return module_of(executable, compiler)
    except OSError as error:
        advice = "if it is the cache that is full or read-only, set TORCHLESS_CACHE_DIR"
        raise LoadError(f"{error}; {advice}", "OutOfResources") from error


def inspect(
    path: StrPath, data: Sequence[StrPath] = (), model_name: str | None = None, *, methods: Sequence[str] | None = None
) -> dict[str, Any]:
    """Says what a program is and whether it will run, without making a session or touching the compiled cache.

    Returns `{"format", "runnable", "missing": [{"kind", "name", "reason"}], "methods": {name: MethodMeta},
    "bundled_inputs": {name: [{"inputs", "expected"}]}}`, the last with dtypes and shapes as text.
    Raises as `load` does if the file cannot be read at all.
    """
    program, *rest = _paths(path, data)
    report: dict[str, Any] = run_job(None, "inspect", program, rest, model_name, _names(methods))
    return report


def _paths(path: StrPath, data: Sequence[StrPath]) -> list[Path]:
    program = Path(path)
    given = list(dict.fromkeys([Path(data)] if isinstance(data, str | os.PathLike) else map(Path, data or ())))
    for item in (program, *given):
        cache.require_file(item)
    names = [item.name for item in given]
    if len(set(names)) < len(names):
        raise InvalidArgumentError(f"data files are told apart by name, and these repeat one: {names}")
    return [program, *given, *(item for item in onnx_companions(program) if item.name not in names)]


def _from_cache(entry: Path, target: Target, compiler: Compiler | None) -> Executable | None:
    """None if the entry is absent or damaged. If the fault is not the entry's, building it again will meet it too."""
    try:
        return open_executable(entry, target, compiler)
    except (OSError, msgspec.DecodeError, LoadError):
        return None


def _executable(
    paths: Sequence[Path], request: Request, target: Target, max_bytes: int | None, compiler: Compiler | None
) -> Executable:
    files = [cache.File.of(path) for path in paths]
    entry = cache.entry_for([file.digest for file in files], request)

    def build(draft: Path) -> None:
        run_job(compiler, "build", draft, files, request, max_bytes)
        if compiler is not None:
            run_job(compiler, "try_out", draft, target)

    executable = _executables.get((entry, target)) or _from_cache(entry, target, compiler)
    if executable is None:
        cache.evict(entry)
        pin = cache.fill(entry, build)
        executable = open_executable(entry, target, compiler)
        del pin  # the executable has its own
    return _executables.setdefault((entry, target), executable)


def _names(methods: Sequence[str] | None) -> tuple[str, ...] | None:
    return (methods,) if isinstance(methods, str) else tuple(sorted(methods)) if methods else None
