"""The disk cache of compiled programs, keyed by the files' contents and by everything else that shapes the result."""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import platformdirs

from torchless._errors import InvalidArgumentError, InvalidStateError, NotFoundError
from torchless._machine import int8_products_saturate

_SETTLED_NS = 2 * 10**9
_DEFAULT_LIMIT_GB = 20.0
_DRAFT = "draft-"


@dataclass(frozen=True)
class File:
    """A user's file as it was when its digest was taken."""

    path: Path
    name: str
    stamp: tuple[int, ...]
    digest: str

    @classmethod
    def of(cls, path: Path) -> "File":
        stamp = _stamp(path)
        return cls(path.resolve(), path.name, stamp, _digest(path, stamp))

    def require_unchanged(self) -> None:
        if _stamp(self.path) != self.stamp:
            raise InvalidStateError(f"{self.name} changed while it was being loaded; try again once it is written")


def require_file(path: Path) -> None:
    if not os.path.isfile(path):  # noqa: PTH113  (pathlib raises on a name that is too long)
        raise NotFoundError(f"{path} is not a file" if os.path.lexists(path) else f"no such file: {path}")
    if not os.access(path, os.R_OK):
        raise NotFoundError(f"no permission to read {path}", "AccessFailed")


def cache_folder() -> Path:
    folder = Path(os.environ.get("TORCHLESS_CACHE_DIR") or platformdirs.user_cache_path("torchless")).resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def entry_for(*identity: object) -> Path:
    """Where the result of compiling belongs. The folder exists only once it is complete."""
    key = hashlib.sha256(
        repr((_compiler_version(), onnxruntime.__version__, int8_products_saturate(), identity)).encode()
    )
    return cache_folder() / key.hexdigest()[:32]


class Pin:
    """Keeps every process from evicting a folder for as long as this object lives. Raises FileNotFoundError."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):  # evicted and rebuilt while we waited
            raise FileNotFoundError(folder)
        with suppress(OSError):  # the cache may be read-only
            os.utime(descriptor)


def fill(entry: Path, build: Callable[[Path], None]) -> Pin:
    """Has `build` fill a folder, which then becomes `entry`, and makes room for it."""
    draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=entry.parent))
    try:
        pin = Pin(draft)
        build(draft)
        try:
            draft.rename(entry)
        except OSError:  # another process has just compiled the same program
            pin = Pin(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _trim(entry.parent)
    return pin


def evict(entry: Path) -> None:
    """Removes an entry, unless it is pinned."""
    with suppress(BlockingIOError, FileNotFoundError):
        descriptor = os.open(entry, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(entry)
        finally:
            os.close(descriptor)


def _trim(folder: Path) -> None:
    """Evicts the entries that were loaded longest ago until the rest fit the limit, and drafts that a crash left."""
    try:
        room = float(os.environ.get("TORCHLESS_CACHE_GB") or _DEFAULT_LIMIT_GB) * 1e9
    except ValueError as error:
        raise InvalidArgumentError(f"TORCHLESS_CACHE_GB must be a number: {error}") from error
    entries = []
    for entry in folder.iterdir():
        with suppress(FileNotFoundError):
            if re.fullmatch(rf"[0-9a-f]{{32}}|{_DRAFT}\w+", entry.name) and entry.is_dir():
                entries.append((entry.stat().st_mtime, sum(file.stat().st_size for file in entry.iterdir()), entry))
    for used_at, size, entry in sorted(entries, reverse=True):
        room -= size
        if time.time() - used_at > 60 if entry.name.startswith(_DRAFT) else room < 0:
            evict(entry)


@functools.cache
def _compiler_version() -> str:
    """A digest of this package's code, so that no change to a lowering can leave a stale graph in use."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(path: Path, stamp: tuple[int, ...]) -> str:
    note = cache_folder() / "digests" / "-".join(map(str, stamp))
    if note.is_file():
        return note.read_text()
    # A file that was written a moment ago could be written again without its times changing.
    settled = time.time_ns() - stamp[-1] > _SETTLED_NS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if settled and stamp[2] > 2**20 and _stamp(path) == stamp:
        note.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=note.parent, delete=False) as draft:
            draft.write(digest)
        Path(draft.name).replace(note)
    return digest
