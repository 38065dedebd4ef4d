"""Takes the SHA-256 digests of users' files and of the cache's own.

A stamp is a file's device, inode, size and times. A large file's digest is kept in the cache, in a note named for its
stamp, so that the file is read only once. A seal lists the digests of a cache entry's files, so that damage shows.
"""

import hashlib
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from torchless._core.errors import InvalidStateError
from torchless._engine.cache import PREFIX, cache_folder

SEAL = "entry.seal"

_SETTLED_NS = 2 * 10**9  # how long a file must have been unchanged for its digest to be kept
_SMALL_BYTES = 2**20  # a file of at most this size is read again every time
_MAX_NOTES = 4096


class File(msgspec.Struct, frozen=True):
    """A file as it was when its digest was taken."""

    name: str
    stamp: tuple[int, ...]
    digest: str

    @classmethod
    def of(cls, path: Path) -> "File":
        stamp = _stamp(path)
        return cls(path.name, stamp, _digest(path, stamp))

    def copied_to(self, copy: Path, original: Path) -> "File":
        """Returns the record of a copy just made of `original`. Raises InvalidStateError if that has changed."""
        if _stamp(original) != self.stamp:
            raise InvalidStateError(f"{self.name} changed while it was being loaded; try again once it is written")
        return File(copy.name, _stamp(copy), self.digest)

    def is_at(self, path: Path) -> bool:
        """Whether `path` has this file's contents. A large file with the same stamp is not read."""
        if _is_large(self.stamp) and _stamp(path) == self.stamp:
            return True
        return File.of(path).digest == self.digest


def joint_digest(files: Sequence[File]) -> str:
    """A lone file's own digest, or else the SHA-256 of the files' digests, sorted, each on a line."""
    if len(files) == 1:
        return files[0].digest
    return hashlib.sha256("".join(sorted(f"{file.digest}\n" for file in files)).encode()).hexdigest()


def seal(path: Path, files: Iterable[File]) -> None:
    """Writes the records of a cache entry's files to `path`, where `is_intact` reads them."""
    _write(path, msgspec.msgpack.encode(list(files)))


def seal_parts(prefix: Path) -> None:
    """Seals the files that have been added to a finished entry under one prefix."""
    seal(Path(f"{prefix}.seal"), map(File.of, prefix.parent.glob(f"{prefix.name}?*")))


def is_intact(entry: Path) -> bool:
    """Whether every sealed file is as it was. A large one is read only if its size, times or place have changed."""
    try:
        seals = (path.read_bytes() for path in {entry / SEAL, *entry.glob("*.seal")})
        files = [file for data in seals for file in msgspec.msgpack.decode(data, type=list[File])]
        return bool(files) and all(file.is_at(entry / file.name) for file in files)
    except (OSError, ValueError, LookupError):  # msgspec's errors are ValueErrors
        return False


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_large(stamp: tuple[int, ...]) -> bool:
    size = stamp[2]
    return size > _SMALL_BYTES


def _digest(path: Path, stamp: tuple[int, ...]) -> str:
    note = cache_folder() / f"{PREFIX}digests" / "-".join(map(str, stamp))
    with suppress(OSError):
        known = note.read_bytes()
        if len(known) == hashlib.sha256().digest_size:
            return known.hex()
    # A file that was written a moment ago could be written again without its times changing.
    ctime_ns = stamp[-1]
    settled = time.time_ns() - ctime_ns > _SETTLED_NS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    if settled and _is_large(stamp) and _stamp(path) == stamp:
        with suppress(OSError):  # the cache may be read-only
            _remember(note, digest.digest())
    return digest.hexdigest()


def _remember(note: Path, digest: bytes) -> None:
    note.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    note.parent.mkdir(exist_ok=True)
    notes = list(note.parent.iterdir())
    if len(notes) >= _MAX_NOTES:
        for old in sorted(notes, key=os.path.getmtime)[: _MAX_NOTES // 2]:
            old.unlink()
    _write(note, digest)


def _write(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
