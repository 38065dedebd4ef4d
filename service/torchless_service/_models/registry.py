"""The modules that a server has, by handle. Only the event loop's thread touches a registry."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torchless
from torchless_service._errors import BusyError
from torchless_service._host.logs import log
from torchless_service._host.settings import Settings, Source
from torchless_service._models.loaded import Entry
from torchless_service._models.loader import ONE_WORKER, Loader

_MAX_HANDLE = 128
_MAX_LOADS = 32


class Registry:
    """Handles in this process's memory."""

    def __init__(self, settings: Settings, loader: Loader, clock: Callable[[], float]) -> None:
        self.entries: dict[str, Entry] = {}
        self.starting = set(settings.programs)
        """The handles that it starts with, until they have loaded."""
        self.broken: dict[str, str] = {}
        """Stored handles that could not be loaded, with the reasons."""
        self._settings, self._loader, self._clock = settings, loader, clock
        self._loads: list[str | None] = []

    async def start(self) -> None:
        """Loads the programs named at start. Raises LoadError if one cannot be."""
        for handle in self._settings.programs:
            if handle in self.starting:
                entry = await self._load_named(handle)
                if handle in self.starting:  # or else a request has taken the handle meanwhile
                    self._swap(handle, entry)

    async def refresh(self, patience_s: float | None = None) -> None:
        """Catches up with what other processes have done. It waits for `patience_s`, or as long as a call may."""

    async def find(self, handle: str) -> Entry:
        if entry := self.entries.get(handle):
            if entry.is_clone:
                entry.last_used = self._clock()
            return entry
        if handle in self.starting:
            raise BusyError(f"{handle!r} is still loading", "InvalidState")
        if reason := self.broken.get(handle):
            raise torchless.NotFoundError(f"{handle!r} is stored, but could not be loaded: {reason}; PUT or DELETE it")
        raise torchless.NotFoundError(f"no module has the handle {handle[:_MAX_HANDLE]!r}")

    @contextmanager
    def admit(self, handle: str | None) -> Iterator[None]:
        """Holds a place for a load, from before its body is read. `handle` is None if one is to be made up."""
        if handle is not None and (len(handle) > _MAX_HANDLE or not handle.isprintable() or not handle.strip(". ")):
            raise torchless.InvalidArgumentError(f"a handle is a printable name of up to {_MAX_HANDLE} characters")
        if len(self._loads) >= _MAX_LOADS:
            raise BusyError(f"{_MAX_LOADS} loads are in progress; try again soon")
        taken = {name for name, entry in self.entries.items() if not entry.is_clone}
        taken |= {*self.starting, *filter(None, self._loads)}
        if handle not in taken and len(taken) + self._loads.count(None) >= (limit := self._settings.max_modules):
            advice = "delete one, or raise --max-modules"
            raise torchless.InvalidStateError(f"there are {limit} modules, the limit; {advice}", "OutOfResources")
        self._loads.append(handle)
        try:
            yield
        finally:
            self._loads.remove(handle)

    async def load(self, source: Source, chosen: str | None) -> tuple[str, Entry, bool]:
        """Swaps a new module in, then drains what was there. Returns its handle, and whether anything was."""
        handle = chosen or secrets.token_hex(8)
        entry, replaced = await self._put(handle, source, generated=chosen is None)
        if replaced:
            await replaced.retire()
        return handle, entry, replaced is not None

    async def remove(self, handle: str) -> None:
        if removed := await self._take(handle):
            await removed.retire()

    async def clone(self, handle: str) -> tuple[str, Entry]:
        with await self.find(handle) as original:
            self._require_room_for_clone()
            entry = await self._loader.in_thread(lambda: Entry(original.module.clone(), None, original.max_batch))
        self._require_room_for_clone()
        entry.label, entry.last_used = original.label, self._clock()
        self.entries[name := secrets.token_hex(16)] = entry
        return name, entry

    def count_clones(self) -> int:
        return sum(entry.is_clone for entry in self.entries.values())

    def drop_idle_clones(self) -> None:
        now = self._clock()
        for handle, entry in list(self.entries.items()):
            if entry.is_clone and entry.users:
                entry.last_used = now
            elif entry.is_clone and now - entry.last_used > self._settings.idle_timeout_s:
                del self.entries[handle]
                entry.module.close()

    async def _put(self, handle: str, source: Source, generated: bool) -> tuple[Entry, Entry | None]:
        entry = await self._loader.in_thread(lambda: self._loader.load(source))
        return entry, self._swap(handle, entry, generated)

    async def _take(self, handle: str) -> Entry | None:
        await self.find(handle)
        return self._swap(handle, None)

    async def _load_named(self, handle: str) -> Entry:
        source, snapshot = self._settings.programs[handle], self._settings.snapshots.get(handle)
        try:
            return await self._loader.in_thread(lambda: self._loader.load(snapshot.copy if snapshot else source))
        except torchless.Error as error:
            raise torchless.LoadError(f"{source.path}: {error}", error.code) from error

    def _swap(self, handle: str, entry: Entry | None, generated: bool = False) -> Entry | None:
        """Returns what was there, for the caller to retire."""
        replaced = self.entries.get(handle)
        self.starting.discard(handle)
        self.broken.pop(handle, None)
        if entry:
            self.entries[handle], entry.label = entry, entry.label if generated else handle
            log("Loaded", handle=handle, format=entry.format)
        elif replaced:
            del self.entries[handle]
        return replaced

    def _require_room_for_clone(self) -> None:
        if self._settings.workers > 1:
            raise torchless.InvalidStateError(f"a clone cannot be made: {ONE_WORKER}", "NotSupported")
        if self.count_clones() >= (limit := self._settings.max_clones):
            raise BusyError(
                f"there are {limit} clones, the limit (--max-clones); delete one, or wait for one to expire"
            )
