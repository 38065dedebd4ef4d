"""Finds a program's entry in the cache, or has it compiled, and opens each entry once for all its modules."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from torchless._core import forks
from torchless._core.errors import Error, unforeseen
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
    paths: Sequence[Path], request: Request, target: Target, samples: Samples, max_bytes: int | None, jobs: JobRunner
) -> Executable:
    """`paths` has the program, and then its data files."""
    files = [(path.resolve(), File.of(path)) for path in paths]
    digests = [file.digest for _, file in files]
    key = cache.key_for(digests, request, target.providers, target.library, digest_of(samples))
    for entry in cache.places_for(key):
        with suppress(FileNotFoundError, NotADirectoryError):
            executable = _from_cache(entry, target, jobs)
            if executable:
                return executable

    checked: dict[str, Runner] = {}

    def build(draft: Path) -> None:
        checked.update(jobs.run(Build(draft, files, request, target, samples, jobs.is_isolated, max_bytes)))
        if jobs.is_isolated:
            (draft / _TRIED).touch()

    pin = cache.fill(entry, build)
    return _shared(entry, pin, target, jobs, checked)


def _from_cache(entry: Path, target: Target, jobs: JobRunner) -> Executable | None:
    """None if the entry was damaged, or has yet to be checked. Raises FileNotFoundError if there is none."""
    pin = cache.Pin(entry)
    if not is_intact(entry) or (entry / TIMED_OUT).exists():
        del pin
        cache.discard(entry)
        return None
    # An entry that was compiled without a child may be the last thing that its process did.
    if jobs.is_isolated and not (entry / _TRIED).exists():
        jobs.run(TryOut(entry, target))
        with suppress(OSError):  # the cache may be read-only
            (entry / _TRIED).touch()
    return _shared(entry, pin, target, jobs, {})


def _shared(entry: Path, pin: cache.Pin, target: Target, jobs: JobRunner, checked: Mapping[str, Runner]) -> Executable:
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

            return InterpretedProgram(entry, manifest, target, jobs)
    except (Error, OSError):
        raise
    except Exception as error:
        raise unforeseen("loading the program", error) from error
