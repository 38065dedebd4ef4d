"""Finds a program's entry in the cache, or has it compiled, and opens each entry once for all its modules."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from torchless._core import forks
from torchless._core.errors import Error, unforeseen
from torchless._core.machine import CPU, processor_kind
from torchless._core.manifest import TIMED_OUT, Manifest, Request
from torchless._engine import cache
from torchless._engine.compiled import CompiledProgram
from torchless._engine.digests import File, is_intact
from torchless._engine.executable import Executable
from torchless._engine.jobs import Build, JobRunner, TryOut
from torchless._engine.runner import Runner
from torchless._engine.samples import Samples, digest_of
from torchless._engine.target import Target

_TRIED = "tried"
"""An entry that has this file has been run in a child process, which survived."""

_opened: weakref.WeakValueDictionary[tuple[Path, int, Target], Executable] = weakref.WeakValueDictionary()


def executable_for(
    files: Sequence[tuple[Path, File]],
    request: Request,
    target: Target,
    samples: Samples,
    max_bytes: int | None,
    jobs: JobRunner,
) -> Executable:
    """Opens the program from the cache, compiling it first if need be. `files` has it, and then its data files."""
    digests = [file.digest for _, file in files]
    # Another provider picks its kernels by the processor, so its agreement with the CPU's holds only for this kind.
    processor = () if target.names == (CPU,) else processor_kind()
    key = cache.key_for(digests, request, target.providers, target.library, digest_of(samples), processor)
    for entry in cache.places_for(key):
        with suppress(FileNotFoundError, NotADirectoryError):
            executable = _from_cache(entry, target, jobs)
            if executable:
                return executable

    # A build in this process hands back the sessions that it checked, so that they need not be made again.
    checked: dict[str, Runner] = {}

    def build(draft: Path) -> None:
        checked.update(jobs.run(Build(draft, files, request, target, samples, jobs.is_isolated, max_bytes)))
        if jobs.is_isolated:
            (draft / _TRIED).touch()

    pin = cache.fill(entry, build)  # `entry` is now the last of the places, which is the one to write to
    return _open_once(entry, pin, target, jobs, checked)


def _from_cache(entry: Path, target: Target, jobs: JobRunner) -> Executable | None:
    """Opens an entry, or discards it and returns None if it is damaged or its check at load timed out.

    Raises FileNotFoundError if there is no such entry.
    """
    pin = cache.Pin(entry)
    if not is_intact(entry) or (entry / TIMED_OUT).exists():
        del pin  # releases our lock on the folder, so that it can be removed
        cache.discard(entry)
        return None
    # An entry that no child process has run may crash onnxruntime, so a child runs it before this process does.
    if jobs.is_isolated and not (entry / _TRIED).exists():
        jobs.run(TryOut(entry, target))
        with suppress(OSError):  # the cache may be read-only
            (entry / _TRIED).touch()
    return _open_once(entry, pin, target, jobs, {})


def _open_once(
    entry: Path, pin: cache.Pin, target: Target, jobs: JobRunner, checked: Mapping[str, Runner]
) -> Executable:
    """Returns the entry's executable, which is opened only if no module is using it already."""
    key = entry, pin.inode, target
    return _opened.get(key) or _opened.setdefault(key, _open(entry, target, jobs, checked))


def _open(entry: Path, target: Target, jobs: JobRunner, checked: Mapping[str, Runner]) -> Executable:
    try:
        with forks.loading():
            manifest = Manifest.read(entry)
            if not manifest.is_interpreted:
                return CompiledProgram(entry, manifest, target, checked)
            # The interpreter is slow to import, and most programs do not need it.
            from torchless._script.executable import InterpretedProgram

            return InterpretedProgram(entry, manifest, target, jobs, checked)
    except (Error, OSError):
        raise
    except Exception as error:
        raise unforeseen("loading the program", error) from error
