"""`load` and `inspect`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from msgspec.structs import replace

from torchless._api.choosing import Setting, choose, settings_for
from torchless._api.compilers import Compiler, job_runner
from torchless._api.entries import executable_for
from torchless._api.metadata import MethodMeta
from torchless._api.module import Module
from torchless._core.errors import InvalidArgumentError, NotFoundError, UnsupportedError, unavailable
from torchless._core.machine import processor_kind
from torchless._core.manifest import Request
from torchless._core.plugins import Reference, import_plugin
from torchless._core.signature import Bundle
from torchless._engine import cache
from torchless._engine.digests import File, joint_digest
from torchless._engine.executable import Executable
from torchless._engine.jobs import Inspect
from torchless._engine.samples import digest_of, must_be_usable, sample_files, samples_for
from torchless._engine.target import CPU, Provider, Target
from torchless._formats.detect import onnx_companions

StrPath: TypeAlias = str | os.PathLike[str]


class _Default(float):
    """A default that can be told from the same number given by the caller."""


_DEFAULT_SIMILARITY = _Default(0.99)
_DEFAULT_SIMILARITY_OF_INT4 = 0.9  # its levels are 16 times as coarse, and hardly any model reaches 0.99


def load(
    path: StrPath,
    data: Sequence[StrPath] = (),
    model_name: str | None = None,
    *,
    methods: Sequence[str] | None = None,
    providers: Sequence[Provider] | None = None,
    threads: int | None = None,
    precision: str = "float32",
    min_similarity: float | None = _DEFAULT_SIMILARITY,
    samples: Mapping[str, Sequence[Bundle]] | None = None,
    max_bytes: int | None = None,
    compiler: Compiler | None = None,
    plugins: Sequence[StrPath] = (),
) -> Module:
    """Compiles a `.pt2`, `.pte`, `.ptl`, TorchScript, `.mar` or `.onnx` file, or finds it in the cache.

    The module has fresh state.

    Args:
        data: The files that hold its external weights. Those of an `.onnx` are also looked for beside it.
        model_name: Which model of a `.pt2` archive that holds several.
        methods: Load only these.
        providers: onnxruntime's execution providers in order of preference, each a name or `(name, options)`.
        threads: For one call; by default, as many as this process has CPUs.
        precision: `float32`, which is the file's own; `int8`; `int4`; `bf16`, on a provider that has it; or `auto`,
            the fastest that reaches `min_similarity`, on the CPU and on `providers` or else each that is installed.
        min_similarity: The least cosine similarity to float32 that another precision must reach. If it is left out
            or None, that is 0.99, and 0.9 for `int4`.
        samples: Each method's inputs, on which that is measured and its optimised graph is checked. By default those
            in the folder `STEM.samples` beside the file, then those bundled in it, then made-up ones.
        max_bytes: The most memory that the files may inflate to, and that their state and tensors may declare.
        compiler: Compile in its child process instead of this one.
        plugins: Names of modules, or paths of `.py` files, that define custom operators. They are imported.

    Raises:
        NotFoundError: A file, model or method does not exist.
        LoadError: The file is damaged, needs something that is missing (the message names all of it), or falls
            under `min_similarity`.
        TooLargeError: It is past `max_bytes`.
    """
    threshold = _threshold(precision, min_similarity)
    target = Target.of(providers, threads, bf16=precision == "bf16")
    paths = _paths(path, data)
    if precision in ("int8", "int4") and target.names != (CPU,):
        raise UnsupportedError(f"{precision} runs on the provider cpu only, and not on {target.names[0]}")
    data_names = tuple(item.name for item in paths[1:])
    request = Request(data_names, model_name, _names(methods), target.names, precision, threshold, _references(plugins))
    try:
        supplied = samples_for(paths[0], samples, strict=must_be_usable(request))
        jobs = job_runner(compiler, plugins=request.plugins)
        files = [(item.resolve(), File.of(item)) for item in paths]
        digest = joint_digest([file for _, file in files])

        def opened(setting: Setting) -> tuple[Executable, Target]:
            on = Target.of(setting.providers, threads, bf16=setting.precision == "bf16")
            least = None if setting.precision == "float32" else threshold
            asked = replace(request, providers=on.names, precision=setting.precision, min_similarity=least)
            executable = executable_for(files, asked, on, supplied, max_bytes, jobs)
            executable.manifest.require_within(max_bytes)  # it may have been compiled under another limit
            return executable, on

        if precision != "auto":
            return Module(opened(Setting(providers or [CPU], precision))[0], compiler, digest)
        settings = settings_for(providers)
        key = cache.key_for(digest, request, settings, target.threads, digest_of(supplied), processor_kind())
        executable, report = choose(settings, opened, key, supplied, jobs)
        return Module(executable, compiler, digest, report)
    except OSError as error:
        raise unavailable(error) from error


def inspect(
    path: StrPath,
    data: Sequence[StrPath] = (),
    model_name: str | None = None,
    *,
    methods: Sequence[str] | None = None,
    plugins: Sequence[StrPath] = (),
) -> dict[str, Any]:
    """Says what a program is and whether it will run, without making a session or touching the compiled cache.

    Returns `{"format", "runnable", "missing": [{"kind", "name", "reason"}], "methods": {name: MethodMeta},
    "bundled_inputs": {name: [{"inputs", "expected"}]}}`, the last with dtypes and shapes as text.
    Raises as `load` does if the file cannot be read at all.
    """
    program, *rest = _paths(path, data)
    found = job_runner(None, plugins=_references(plugins)).run(Inspect(program, rest, model_name, _names(methods)))
    return {
        "format": found.format,
        "runnable": not found.missing,
        "missing": [{"kind": item.kind, "name": item.name, "reason": item.reason} for item in found.missing],
        "methods": {
            name: MethodMeta(signature, None, name in found.stateful) for name, signature in found.signatures.items()
        },
        "bundled_inputs": found.bundled_inputs,
    }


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


def _threshold(precision: str, min_similarity: float | None) -> float | None:
    """The similarity that the precision must reach. There is none for float32."""
    if precision not in ("float32", "int8", "int4", "bf16", "auto"):
        raise InvalidArgumentError(f"the precision must be auto, float32, int8, int4 or bf16, not {precision!r}")
    if min_similarity is None or min_similarity is _DEFAULT_SIMILARITY:
        min_similarity = _DEFAULT_SIMILARITY_OF_INT4 if precision == "int4" else float(_DEFAULT_SIMILARITY)
    if not 0 <= min_similarity <= 1:
        raise InvalidArgumentError(f"min_similarity must be from 0 to 1, not {min_similarity}")
    return None if precision == "float32" else min_similarity


def _references(plugins: Sequence[StrPath]) -> tuple[Reference, ...]:
    """Those that have no operators are left out, so that they do not change the cache's key."""
    names = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    imported = [import_plugin(os.fspath(name)) for name in names]
    return tuple(dict.fromkeys(plugin._reference for plugin in imported if plugin.operators))


def _names(methods: Sequence[str] | None) -> tuple[str, ...] | None:
    return (methods,) if isinstance(methods, str) else tuple(sorted(methods)) if methods else None
