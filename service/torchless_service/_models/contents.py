"""Whether a program's files have changed, and whether they are still being written."""

import fcntl
import hashlib
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import torchless
from torchless_service._host.settings import Source

Stamps: TypeAlias = frozenset[tuple[Path, int, int, int]]
"""The path, inode, size and time of each file."""


def stamps_of(source: Source) -> Stamps:
    """It is quick, and covers at least the files that a load reads."""
    program = source.path
    neighbours = [path for path in program.parent.iterdir() if _may_belong_to(program, path)]
    nested = [path for folder in neighbours if folder.suffix == ".samples" for path in folder.rglob("*")]
    stamps = set()
    for path in (program, *source.data, *source.find_assets().files.values(), *neighbours, *nested):
        with suppress(OSError):  # a link may lead nowhere
            status = path.stat()
            stamps.add((path, status.st_ino, status.st_size, status.st_mtime_ns))
    return frozenset(stamps)


def contents_of(source: Source) -> str:
    """A digest of all that a load reads. It is the same for a copy of the files."""
    companions = sorted(torchless.companions(source.path))
    assets = [path for _, path in sorted(source.find_assets().files.items())]
    digests = set()
    for path in (source.path, *source.data, *companions, *assets):
        with suppress(OSError), path.open("rb") as file:  # the load will say what is wrong with the file
            digests.add(path.name.encode(errors="replace") + hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def is_open_for_writing(path: Path) -> bool:
    """Linux refuses a lease on such a file. Elsewhere, and for another user's file, this cannot be told."""
    if not (hasattr(fcntl, "F_SETLEASE") and path.is_file()):
        return False
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        # A writer that came while the lease was held would send SIGIO, which ends a process. SIGURG does nothing.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def _may_belong_to(program: Path, path: Path) -> bool:
    """An `.onnx` file may give its data any name."""
    if path.name.startswith("."):
        return False
    is_in_version = program.parent.name.isdecimal() and program.suffix.lower() == ".onnx"
    return is_in_version or path.name.startswith(program.stem)
