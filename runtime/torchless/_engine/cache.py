"""The disk cache of compiled programs, keyed by the files' contents and by everything else that shapes the result."""

import atexit
import errno
import functools
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import onnxruntime
import platformdirs

from torchless._core.errors import InvalidArgumentError
from torchless._engine.locks import LOCK, exclusively
from torchless._engine.locks import Pin as Pin

PREFIX = "torchless-"
"""Of all that is written to the cache's folder, which may hold a user's own files too."""

_DEFAULT_LIMIT_GB = 20.0
_ENTRY = f"{PREFIX}entry-"
_DRAFT = f"{_ENTRY}draft-"
_NAME = re.compile(rf"{_ENTRY}[0-9a-f]{{32}}|{_DRAFT}\w+")
# The first release evicts folders with these names, and pins one by a lock that other machines cannot see. So our
# names differ from them, and we leave those alone that have been loaded lately.
_LEGACY_NAME = re.compile(rf"{PREFIX}[0-9a-f]{{32}}|{PREFIX}draft-\w+")
_LEGACY_LIFETIME_S = 7 * 24 * 3600


def cache_folder() -> Path:
    return Path(os.environ.get("TORCHLESS_CACHE_DIR") or platformdirs.user_cache_path("torchless")).resolve()


def key_for(*identity: object) -> str:
    """Only `identity` may depend on the processor's model, so an entry from one machine serves on another."""
    versions = _compiler_version(), onnxruntime.__version__, onnxruntime.get_available_providers(), os.uname().machine
    return _ENTRY + hashlib.sha256(repr((versions, identity)).encode()).hexdigest()[:32]


def places_for(key: str) -> Iterator[Path]:
    """Where the entry may be, and last, where it can be written. Its folder exists only once it is complete."""
    folder = cache_folder()
    yield folder / key
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.is_dir() and (not _is_writable(folder) or (folder / key).exists()):  # damaged, and another user's
        yield _overflow() / key


def writable(entry: Path) -> Path:
    """The entry, or in a read-only cache a copy of it, for what is compiled after the load."""
    if _is_writable(entry):
        return entry
    copy = _overflow() / f"copy-{entry.name}"
    if not copy.exists():
        fill(copy, lambda draft: [shutil.copyfile(file, draft / file.name) for file in entry.iterdir()])
    return copy


def fill(entry: Path, build: Callable[[Path], object]) -> Pin:
    """Has `build` fill a folder, which then becomes `entry`, and makes room for it."""
    try:
        return _filled(entry, build)
    finally:
        with suppress(OSError):
            _trim(entry.parent)  # after a failure too, as what a crash left may be what fills the disk


def _filled(entry: Path, build: Callable[[Path], object]) -> Pin:
    draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=entry.parent))
    try:
        pin = Pin(draft)
        build(draft)
        draft.chmod(0o755)  # an image may be built as one user and run as another; the cache's own mode guards it
        try:
            draft.rename(entry)
        except OSError:  # another process has just compiled the same program
            pin = Pin(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return pin


def discard(entry: Path) -> None:
    """Frees a damaged entry's name. One that is pinned stays as a draft, until its last user has gone."""
    with suppress(OSError):  # the cache is read-only, or another process was first
        _evict(_renamed_as_draft(entry))


def _renamed_as_draft(entry: Path) -> Path:
    return entry.rename(entry.with_name(_DRAFT + os.urandom(8).hex()))


def _evict(entry: Path) -> None:
    """Removes an entry, unless it is pinned."""
    with suppress(OSError):  # or gone, or another user's
        if _LEGACY_NAME.fullmatch(entry.name):
            with exclusively(entry, os.O_RDONLY):
                shutil.rmtree(entry)
            return
        # NFS gives an exclusive lock only to a writer, and cannot remove a folder while a file in it is open.
        with exclusively(entry / LOCK, os.O_RDWR | os.O_CREAT):
            doomed = _renamed_as_draft(entry)
        shutil.rmtree(doomed)


def _trim(folder: Path) -> None:
    """Evicts the entries that were loaded longest ago until the rest fit the limit, and drafts that a crash left."""
    try:
        room = float(os.environ.get("TORCHLESS_CACHE_GB") or _DEFAULT_LIMIT_GB) * 1e9
    except ValueError as error:
        raise InvalidArgumentError(f"TORCHLESS_CACHE_GB must be a number: {error}") from error
    entries = []
    for entry in folder.iterdir():
        with suppress(OSError):
            if (_NAME.fullmatch(entry.name) or _LEGACY_NAME.fullmatch(entry.name)) and entry.is_dir():
                entries.append((entry.stat().st_mtime, sum(file.stat().st_size for file in entry.iterdir()), entry))
    for used_at, size, entry in sorted(entries, reverse=True):
        idle_s = time.time() - used_at
        if _LEGACY_NAME.fullmatch(entry.name) and idle_s < _LEGACY_LIFETIME_S:
            continue
        room -= size
        if idle_s > 60 if "draft" in entry.name else room < 0:
            _evict(entry)


def _is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK)


@functools.cache
def _overflow() -> Path:
    """Takes what a read-only cache cannot, until this process ends."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="torchless-cache-"))
    except FileNotFoundError as error:  # which is how `tempfile` says that it can write nowhere
        raise OSError(errno.EROFS, "the cache is read-only, and TMPDIR cannot be written either") from error
    atexit.register(_remove_own, folder, os.getpid())
    return folder


def _remove_own(folder: Path, owner: int) -> None:
    """A forked child inherits what its parent does at exit."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _compiler_version() -> str:
    """A digest of this package's code, so that no change to a lowering can leave a stale graph in use."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"), key=str)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
