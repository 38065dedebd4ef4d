"""`load` and `inspect`."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from torchless._compiling import Compiler, run_job
from torchless._engine import cache
from torchless._engine.digests import File, is_intact
from torchless._engine.executable import Executable, Runner
from torchless._engine.manifest import TIMED_OUT, Request
from torchless._engine.target import CPU, Provider, Target
from torchless._errors import InvalidArgumentError, LoadError, NotFoundError, UnsupportedError
from torchless._formats.detect import onnx_companions
from torchless._module import Module
from torchless._opening import module_of, open_executable
from torchless._samples import Samples, digest_of, sample_files, samples_for
from torchless._signature import Bundle

StrPath: TypeAlias = str | os.PathLike[str]

_TRIED = "tried"

_executables: weakref.WeakValueDictionary[tuple[Path, int, Target], Executable] = weakref.WeakValueDictionary()


def load(
    path: StrPath,
    data: Sequence[StrPath] = (),
    model_name: str | None = None,
    *,
    methods: Sequence[str] | None = None,
    providers: Sequence[Provider] | None = None,
    threads: int | None = None,
    precision: str = "float32",
    min_similarity: float = 0.99,
    samples: Mapping[str, Sequence[Bundle]] | None = None,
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
        precision: `float32`, which is the file's own; `int8`; or `bf16`, on a provider that has it.
        min_similarity: The least cosine similarity to float32 that `int8` and `bf16` must reach.
        samples: Each method's inputs, on which that is measured and its optimised graph is checked. By default those
            in the folder `STEM.samples` beside the file, then those bundled in it, then made-up ones.
        max_bytes: The most memory that the files may inflate to, and that their state and tensors may declare.
        compiler: Compile in its child process instead of this one.

    Raises:
        NotFoundError: A file, model or method does not exist.
        LoadError: The file is damaged, needs something that is missing (the message names all of it), or falls
            under `min_similarity`.
        TooLargeError: It is past `max_bytes`.
    """
    _check_precision(precision, min_similarity)
    target, paths = Target.of(providers, threads, bf16=precision == "bf16"), _paths(path, data)
    if precision == "int8" and target.names != (CPU,):
        raise UnsupportedError(f"int8 runs on the provider cpu only, and not on {target.names[0]}")
    data_names, threshold = tuple(item.name for item in paths[1:]), None if precision == "float32" else min_similarity
    request = Request(data_names, model_name, _names(methods), target.names, precision, threshold)
    try:
        supplied = samples_for(paths[0], samples, strict=request.needs_samples)
        executable = _executable(paths, request, target, supplied, max_bytes, compiler)
        executable.manifest.require_within(max_bytes)  # it may have been compiled under another limit
        return module_of(executable, compiler)
    except OSError as error:
        advice = "if it is the cache that is full or unusable, set TORCHLESS_CACHE_DIR"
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


def companions(path: StrPath) -> list[Path]:
    """The files under a program's folder that `load` finds by itself: an `.onnx` file's data, and samples."""
    program = Path(path)
    _require_file(program)
    return [*onnx_companions(program), *sample_files(program)]


def _paths(path: StrPath, data: Sequence[StrPath]) -> list[Path]:
    program = Path(path)
    given = list(dict.fromkeys([Path(data)] if isinstance(data, str | os.PathLike) else map(Path, data or ())))
    for item in (program, *given):
        _require_file(item)
    names = [item.name for item in given]
    if len(set(names)) < len(names):
        raise InvalidArgumentError(f"data files are told apart by name, and these repeat one: {names}")
    return [program, *given, *(item for item in onnx_companions(program) if item.name not in names)]


def _require_file(path: Path) -> None:
    if not os.path.isfile(path):  # noqa: PTH113  (pathlib raises on a name that is too long)
        raise NotFoundError(f"{path} is not a file" if os.path.lexists(path) else f"no such file: {path}")
    if not os.access(path, os.R_OK):
        raise NotFoundError(f"no permission to read {path}", "AccessFailed")


def _check_precision(precision: str, min_similarity: float) -> None:
    if precision not in ("float32", "int8", "bf16"):
        raise InvalidArgumentError(f"the precision must be float32, int8 or bf16, not {precision!r}")
    if not 0 <= min_similarity <= 1:
        raise InvalidArgumentError(f"min_similarity must be from 0 to 1, not {min_similarity}")


def _executable(
    paths: Sequence[Path],
    request: Request,
    target: Target,
    samples: Samples,
    max_bytes: int | None,
    compiler: Compiler | None,
) -> Executable:
    files = [(path.resolve(), File.of(path)) for path in paths]
    digests = [file.digest for _, file in files]
    key = cache.key_for(digests, request, target.providers, target.library, digest_of(samples))

    runners: dict[str, Runner] = {}

    def build(draft: Path) -> None:
        if compiler is None:
            runners.update(run_job(None, "build", draft, files, request, target, samples, max_bytes))
        else:
            run_job(compiler, "build_and_try_out", draft, files, request, target, samples, max_bytes)
            (draft / _TRIED).touch()

    for entry in cache.places_for(key):
        with suppress(FileNotFoundError, NotADirectoryError):
            if executable := _from_cache(entry, target, compiler):
                return executable
    pin = cache.fill(entry, build)
    return _shared(entry, pin, target, compiler, runners)


def _from_cache(entry: Path, target: Target, compiler: Compiler | None) -> Executable | None:
    """None if the entry was damaged, or has yet to be checked. Raises FileNotFoundError if there is none."""
    pin = cache.Pin(entry)
    if is_intact(entry) and not (entry / TIMED_OUT).exists():
        _try_out(entry, target, compiler)
        return _shared(entry, pin, target, compiler, {})
    del pin
    cache.discard(entry)
    return None


def _try_out(entry: Path, target: Target, compiler: Compiler | None) -> None:
    """An entry that was compiled without a child may be the last thing that its process did."""
    if compiler is not None and not (tried := entry / _TRIED).exists():
        run_job(compiler, "try_out", entry, target)
        with suppress(OSError):  # the cache may be read-only
            tried.touch()


def _shared(
    entry: Path, pin: cache.Pin, target: Target, compiler: Compiler | None, runners: Mapping[str, Runner]
) -> Executable:
    key = entry, pin.inode, target
    return _executables.get(key) or _executables.setdefault(key, open_executable(entry, target, compiler, runners))


def _names(methods: Sequence[str] | None) -> tuple[str, ...] | None:
    return (methods,) if isinstance(methods, str) else tuple(sorted(methods)) if methods else None
