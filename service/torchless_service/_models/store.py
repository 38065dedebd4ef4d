"""The state directory, which docs/state.md describes. Any number of processes may use one at the same time."""

import errno
import fcntl
import functools
import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeAlias

import torchless
from torchless_service._host.logs import log
from torchless_service._host.settings import Source
from torchless_service._models import drafts
from torchless_service._models.claims import Claim
from torchless_service._models.entries import Entry
from torchless_service._models.records import Record, fsync

Stamp: TypeAlias = tuple[int, int, int] | None
"""The inode, time and size of a handle's record, which change whenever it is replaced. None if it has no record."""
Change: TypeAlias = Callable[[Entry], Entry]
"""Gives a handle's next entry, or raises to leave it as it is."""

_FORMAT = "torchless state 1"
_RECORD = "record.json"
_NEXT_RECORD = "record.draft"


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
                _remove_unused_files(folder)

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

    def read(self, handle: str) -> Entry:
        try:
            return self._read(self._folder(handle))
        except FileNotFoundError:
            return Entry(handle)

    def stage(self, handle: str, source: Source, stack: ExitStack) -> tuple[Record, Source]:
        """Copies the source into a draft, which is removed when `stack` is closed unless an update has taken it."""
        with self._lock():
            draft = drafts.new_draft(self._drafts, stack)
        record = Record.of_copy(handle, source, draft)
        fsync(draft)
        return record, record.source(draft)

    def update(self, handle: str, change: Change, replaces: bool = False) -> tuple[Stamp, Entry]:
        """When it returns, the entry and the files of its new records are on disk.

        Replacing the entry's file is the moment of change. If the change `replaces` the entry, that may be damaged.
        """
        folder = self._folder(handle)
        with self._lock():
            before = Entry(handle)
            with suppress(torchless.LoadError) if replaces else nullcontext():
                before = self.read(handle)
            entry = change(before)
            folder.mkdir(exist_ok=True)
            try:
                self._write(entry, folder)
            finally:
                _remove_unused_files(folder)
            return self.stamp(handle), entry

    def source_of(self, record: Record) -> Source:
        """Raises LoadError if its files are damaged."""
        folder = self._folder(record.handle) / record.id
        record.require_intact(folder)
        return record.source(folder)

    def claim(self, record: Record) -> Callable[[], None]:
        return Claim(self._folder(record.handle) / record.id / "owner")

    def _write(self, entry: Entry, folder: Path) -> None:
        if entry.is_empty:
            (folder / _RECORD).unlink(missing_ok=True)
        else:
            for record in entry.versions.values():
                if (self._drafts / record.id).is_dir():
                    (self._drafts / record.id).rename(folder / record.id)
            (folder / _NEXT_RECORD).write_bytes(entry.encode())
            fsync(folder / _NEXT_RECORD, folder, self._modules)
            (folder / _NEXT_RECORD).replace(folder / _RECORD)
        fsync(folder)

    def _folder(self, handle: str) -> Path:
        return self._modules / hashlib.sha256(handle.encode(errors="surrogatepass")).hexdigest()[:32]

    def _read(self, folder: Path) -> Entry:
        entry = Entry.decode((folder / _RECORD).read_bytes())
        handles = {entry.handle, *(record.handle for record in entry.versions.values())}
        if any(self._folder(handle) != folder for handle in handles):
            raise torchless.LoadError("its record is that of another handle", "InvalidProgram")
        return entry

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


def _remove_unused_files(folder: Path) -> None:
    """Removes the folders that a handle's entry does not name. If the entry is damaged, they are all kept."""
    with suppress(OSError, torchless.LoadError):
        if not (folder / _RECORD).exists():
            shutil.rmtree(folder)
            return
        (folder / _NEXT_RECORD).unlink(missing_ok=True)
        records = Entry.decode((folder / _RECORD).read_bytes()).versions.values()
        used = {folder / record.id for record in records if record.files}
        if all(map(Path.is_dir, used)):
            for files in folder.iterdir():
                if files.is_dir() and files not in used:
                    shutil.rmtree(files)
