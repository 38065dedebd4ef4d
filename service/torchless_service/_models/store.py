"""The state directory, which docs/state.md describes. Any number of processes may use one at the same time."""

import errno
import fcntl
import functools
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import torchless
from torchless_service._host.logs import log
from torchless_service._models import drafts
from torchless_service._models.records import Record, fsync

Stamp: TypeAlias = tuple[int, int, int] | None
"""The inode, time and size of a handle's record, which change whenever it is replaced. None if it has no record."""

_FORMAT = "torchless state 1"
_RECORD = "record.json"


class Store:
    def __init__(self, root: Path) -> None:
        """Makes the directory if need be, and clears away what a crash left. Raises InvalidStateError and OSError."""
        self._root = root
        self._modules = root / "modules"
        self._drafts = root / "loading"
        self._legacy_drafts = root / "drafts"
        """The first release's drafts. It would remove ours from there, if it ran on another machine."""
        self._handles: dict[str, str | None] = {}
        """The handle in each folder that has been read, or None if its record is damaged."""
        self._record_path = functools.lru_cache(1024)(lambda handle: str(self._folder(handle) / _RECORD))
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock():
            self._require_format()
            drafts.remove_abandoned(self._drafts)
            drafts.remove_abandoned_legacy(self._legacy_drafts)
            for folder in self._modules.iterdir():
                _remove_old_versions(folder)

    def handles(self) -> list[str]:
        """The handles that have a record. A record that cannot be read is reported once, and left as it is."""
        known = self._handles
        found: dict[str, str | None] = {}
        for folder in self._modules.iterdir():
            try:
                found[folder.name] = known.get(folder.name) or self._read(folder).handle
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, torchless.LoadError) as error:
                if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                    raise
                found[folder.name] = None
                if folder.name not in known:
                    log("Skipping a damaged entry of the state directory", logging.ERROR, folder=folder, reason=error)
        self._handles = found
        return sorted(filter(None, found.values()))

    def stamp(self, handle: str) -> Stamp:
        try:
            status = os.stat(self._record_path(handle))  # noqa: PTH116  (every call pays for this one)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def read(self, handle: str) -> Record | None:
        try:
            return self._read(self._folder(handle))
        except FileNotFoundError:
            return None

    def files_of(self, record: Record) -> Path:
        return self._folder(record.handle) / record.version

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder, named for a new version. It is removed unless it is committed."""
        with ExitStack() as stack:
            with self._lock():
                folder = drafts.new_draft(self._drafts, stack)
            yield folder

    def commit(self, record: Record, draft: Path) -> Stamp:
        """When it returns, the record and the files are on disk. Replacing the record is the moment of change."""
        (draft / _RECORD).write_bytes(record.encode())
        fsync(draft / _RECORD, draft)
        folder = self._folder(record.handle)
        with self._lock():
            folder.mkdir(exist_ok=True)
            try:
                files = draft.rename(folder / record.version)
                fsync(folder, self._modules)
                (files / _RECORD).replace(folder / _RECORD)
                fsync(folder)
            finally:
                _remove_old_versions(folder)
            return self.stamp(record.handle)

    def remove(self, handle: str) -> None:
        folder = self._folder(handle)
        with self._lock(), suppress(FileNotFoundError):
            (folder / _RECORD).unlink()
            fsync(folder)
            _remove_old_versions(folder)

    def claim(self, record: Record) -> int | None:
        """Returns a descriptor that makes this process own the module's state while it is open, or None if taken."""
        descriptor = os.open(self.files_of(record) / "owner", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor

    def _folder(self, handle: str) -> Path:
        return self._modules / hashlib.sha256(handle.encode(errors="surrogatepass")).hexdigest()[:32]

    def _read(self, folder: Path) -> Record:
        record = Record.decode((folder / _RECORD).read_bytes())
        if self._folder(record.handle) != folder:
            raise torchless.LoadError("its record is that of another handle", "InvalidProgram")
        return record

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with (self._root / "lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _require_format(self) -> None:
        marker = self._root / "format"
        draft = self._root / "format.draft"
        if not marker.exists():
            if any(folder.exists() for folder in (self._modules, self._drafts, self._legacy_drafts)):
                raise torchless.InvalidStateError(f"{self._root} has other contents; give --state-dir an empty folder")
            draft.write_text(f"{_FORMAT}\n")
            fsync(draft)
            draft.replace(marker)
            fsync(self._root, self._root.parent)
        found = marker.read_text(errors="replace").strip()
        if found != _FORMAT:
            raise torchless.InvalidStateError(f"{marker} says {found[:40]!r}, and this release reads {_FORMAT!r}")
        self._modules.mkdir(exist_ok=True)
        self._drafts.mkdir(exist_ok=True)
        self._legacy_drafts.mkdir(exist_ok=True)
        fsync(self._root)


def _remove_old_versions(folder: Path) -> None:
    """Removes the versions that a handle's record does not name. If the record is damaged, they are all kept."""
    with suppress(OSError, torchless.LoadError):
        if not (folder / _RECORD).exists():
            shutil.rmtree(folder)
            return
        record = Record.decode((folder / _RECORD).read_bytes())
        current = folder / record.version
        if current.is_dir():
            for version in folder.iterdir():
                if version.is_dir() and version != current:
                    shutil.rmtree(version)
