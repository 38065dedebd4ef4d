"""Stands in for the state directory when there is none. Its entries last as long as the process."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack

from torchless_service._host.settings import Source
from torchless_service._models.entries import Entry
from torchless_service._models.records import Record
from torchless_service._models.store import Change, Stamp


class MemoryStore:
    """It has the methods of `Store`. It copies no files, since no other process will need them."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}

    def handles(self) -> list[str]:
        return list(self._entries)

    def stamp(self, handle: str) -> Stamp:
        return None

    def read(self, handle: str) -> Entry:
        return self._entries.get(handle) or Entry(handle)

    def stage(self, handle: str, source: Source, drafts: ExitStack) -> tuple[Record, Source]:
        return Record(handle, secrets.token_hex(16), "stored"), source

    def update(self, handle: str, change: Change, replaces: bool = False) -> tuple[Stamp, Entry]:
        entry = change(self.read(handle))
        self._entries[handle] = entry
        if entry.is_empty:
            del self._entries[handle]
        return None, entry

    def source_of(self, record: Record) -> Source:
        raise AssertionError("a record is made only for a module that has loaded")

    def claim(self, record: Record) -> Callable[[], None]:
        return lambda: None
