"""The modules that a server has, by handle and version. It follows the store, which other processes may write to.

Only the event loop's thread touches a registry.
"""

import asyncio
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping

import torchless
from torchless_service._errors import BusyError, is_transient
from torchless_service._host.logs import log
from torchless_service._host.series import UNNAMED, Series
from torchless_service._host.settings import Settings, Source
from torchless_service._models.clones import Clones
from torchless_service._models.entries import Entry
from torchless_service._models.handles import MAX_HANDLE, State, Version, Versions
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.loader import Loader
from torchless_service._models.memory_store import MemoryStore
from torchless_service._models.origins import Origin, Origins
from torchless_service._models.records import Record
from torchless_service._models.store import Stamp, Store


class Registry:
    def __init__(
        self, settings: Settings, loader: Loader, clock: Callable[[], float], store: Store | MemoryStore
    ) -> None:
        self.handles: dict[str, Versions] = {}
        self.clones = Clones(settings, loader, clock)
        self.store = store
        self._settings = settings
        self._loader = loader
        self._clock = clock
        self._stamps: dict[str, Stamp] = {}
        """For each handle, the stamp of the entry that its versions here reflect."""
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()

        found = {handle: self._read(handle) for handle in dict.fromkeys([*settings.programs, *store.handles()])}
        entries = [entry for _, entry in found.values() if isinstance(entry, Entry)]
        earlier = {record.id for entry in entries for record in entry.versions.values()}
        self.origins = Origins(settings, earlier if settings.earlier_records is None else settings.earlier_records)
        for handle, (stamp, entry) in found.items():
            self.apply(handle, stamp, entry, {})
        for entry in entries:
            if entry.overrides and entry.handle in settings.programs:
                message = "The state directory overrides a program named at start"
                advice = "POST /v2/repository/models/{handle}/load goes back to the file"
                log(f"{message}; {advice}", logging.WARNING, handle=entry.handle)

    async def start(self) -> None:
        """Loads what was named or stored. Raises LoadError if a program on the command line cannot be loaded."""
        for handle, number, version in list(self.versions()):
            if version.state is State.LOADING and not version.load and self._is_current(handle, number, version):
                await self._load(handle, number, version)

    async def refresh(self, timeout_s: float | None = None) -> None:
        """Catches up with what other processes have done. It waits for `timeout_s`, or as long as a call may."""
        known = [*self._stamps, *self._settings.programs]
        stamps = await self._loader.in_thread(
            lambda: {handle: self.store.stamp(handle) for handle in (*known, *self.store.handles())}
        )
        for handle, stamp in stamps.items():
            if stamp != self._stamps.get(handle):
                await self._catch_up(handle)
        for handle, number, version in self.versions():
            if version.state is State.RETRYING and version.retry_at <= self._clock():
                self._load_later(handle, number, version)
        loads = [version.load for _, _, version in self.versions() if version.load]
        if loads:
            await asyncio.wait(loads, timeout=self._settings.call_timeout_s if timeout_s is None else timeout_s)

    def versions(self) -> Iterator[tuple[str, int, Version]]:
        """Every version of every handle, after its handle and its number."""
        for handle, versions in self.handles.items():
            for number, version in versions.by_number.items():
                yield handle, number, version

    def starting(self) -> list[str]:
        """The handles that were named or stored at start, and have yet to load."""
        versions = self.versions()
        return list({handle: None for handle, _, each in versions if each.state is State.LOADING and not each.load})

    def modules(self) -> list[tuple[str, LoadedModule]]:
        """Every version that is ready, and every clone, after its handle."""
        ready = [(handle, version.loaded) for handle, _, version in self.versions() if version.loaded]
        return [*ready, *self.clones.modules.items()]

    def main_modules(self) -> dict[str, LoadedModule]:
        """The module that stands for each handle that is ready. Clones are not among them."""
        return {handle: loaded for handle in self.handles if (loaded := self.peek(handle))}

    def peek(self, handle: str) -> LoadedModule | None:
        """The module that stands for the handle in this process now, if there is one."""
        versions = self.handles.get(handle)
        if versions is None:
            return self.clones.modules.get(handle)
        version = versions.by_number.get(versions.main())
        return version.loaded if version else None

    async def versions_of(self, handle: str) -> Versions | None:
        """Checking on every request is what makes a change hold everywhere from the moment it is acknowledged."""
        if self.store.stamp(handle) != self._stamps.get(handle):
            await self._catch_up(handle)
        return self.handles.get(handle)

    async def find(
        self, handle: str, pinned: int | None = None, choose: Callable[[Versions], int] = Versions.main
    ) -> LoadedModule:
        """The module of the version that is pinned, or else of the one that `choose` gives.

        Raises BusyError if it may soon be ready, and NotFoundError if it will not.
        """
        while True:
            versions = await self.versions_of(handle)
            if versions is None:
                return self._find_clone(handle, pinned)
            number = choose(versions) if pinned is None else pinned
            version = versions.by_number.get(number)
            if version is None:
                advice = "" if pinned is not None else "; PUT or DELETE its traffic, which all goes there"
                message = f"{handle!r} has no version {number}, only {list(versions.by_number)}{advice}"
                raise torchless.NotFoundError(message)
            if version.loaded:
                return version.loaded
            if not (version.state is State.LOADING and version.load and await self._ends_in_time(version.load)):
                is_plain = list(versions.by_number) == [1]
                raise version.refusal(repr(handle) if is_plain else f"version {number} of {handle!r}")

    def lock(self, handle: str) -> asyncio.Lock:
        """Held from reading or writing the handle's entry until that has been applied."""
        return self._locks.setdefault(handle, asyncio.Lock())

    def apply(
        self, handle: str, stamp: Stamp, entry: Entry | Exception, ready: Mapping[str, LoadedModule]
    ) -> list[LoadedModule]:
        """Makes the handle agree with its entry. Returns the modules that are no longer used, to be unloaded.

        `ready` has modules that have loaded already, by their records' ids. Any other new version is left LOADING.
        """
        self._stamps[handle] = stamp
        if stamp is None:
            del self._stamps[handle]
        before = self.handles.get(handle) or Versions({})
        if isinstance(entry, Entry):
            origins = self.origins.of(entry).items()
            after = Versions({number: _kept(before, number, origin) for number, origin in origins}, entry.traffic)
        else:
            after = Versions({1: Version(Origin("", None))})
            self._note_failure(handle, 1, after.by_number[1], entry)
        for number, version in after.by_number.items():
            if not version.loaded and version.origin.id in ready:
                self._make_ready(handle, number, version, ready[version.origin.id])
        self.handles[handle] = after
        if not after.by_number:
            del self.handles[handle]
        unused = [loaded for loaded in (*before.modules(), *ready.values()) if loaded not in after.modules()]
        for loaded in unused:
            loaded.program.series = UNNAMED  # its clones may live on
        return unused

    def load_new_versions(self, handle: str, known: Versions | None) -> None:
        """Starts to load the handle's versions that are LOADING, apart from those that were `known` already."""
        versions = self.handles.get(handle)
        for number, version in versions.by_number.items() if versions else ():
            if version.state is State.LOADING and not (known and known.by_number.get(number) is version):
                self._load_later(handle, number, version)

    def unload_later(self, modules: list[LoadedModule]) -> None:
        for loaded in modules:
            task = asyncio.create_task(loaded.unload())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _find_clone(self, handle: str, pinned: int | None) -> LoadedModule:
        clone = self.clones.use(handle)
        if clone is None:
            raise torchless.NotFoundError(f"no module has the handle {handle[:MAX_HANDLE]!r}")
        if pinned not in (None, clone.program.version):
            raise torchless.NotFoundError(f"this clone is of version {clone.program.version}, and stays on it")
        return clone

    async def _ends_in_time(self, load: asyncio.Task[None]) -> bool:
        await asyncio.wait([load], timeout=self._settings.call_timeout_s)
        if load.done():
            load.result()
        return load.done()

    async def _catch_up(self, handle: str) -> None:
        async with self.lock(handle):
            if self.store.stamp(handle) != self._stamps.get(handle):
                stamp, entry = await self._loader.in_thread(lambda: self._read(handle))
                known = self.handles.get(handle)
                self.unload_later(self.apply(handle, stamp, entry, {}))
                self.load_new_versions(handle, known)

    def _read(self, handle: str) -> tuple[Stamp, Entry | Exception]:
        """The entry, or what is wrong with it. An entry that is newer than its stamp is only read once more."""
        stamp = self.store.stamp(handle)
        try:
            return stamp, self.store.read(handle)
        except (torchless.Error, OSError) as error:
            if is_transient(error):
                raise BusyError(f"the state directory cannot be read: {_reason_of(error)}") from error
            return stamp, error

    def _load_later(self, handle: str, number: int, version: Version) -> None:
        """All the requests that wait for a version share one task, which goes on even if they give up."""

        async def load() -> None:
            try:
                await self._load(handle, number, version)
            finally:
                version.load = None

        version.load = version.load or asyncio.create_task(load())

    async def _load(self, handle: str, number: int, version: Version) -> None:
        place = version.origin.place
        try:
            loaded = await self._loader.in_thread(lambda: self._load_from(handle, number, place))
        except (torchless.Error, OSError) as error:
            await self.versions_of(handle)  # it may have been replaced while it was being read
            if not self._is_current(handle, number, version):
                return
            if isinstance(place, Source) and not place.is_optional and not version.load:
                raise
            self._note_failure(handle, number, version, error)
        else:
            if self._is_current(handle, number, version):
                self._make_ready(handle, number, version, loaded)
            else:
                self.unload_later([loaded])

    def _load_from(self, handle: str, number: int, place: Record | Source | None) -> LoadedModule:
        if isinstance(place, Record):
            return self._loader.load(self.store.source_of(place))
        if place is None:
            raise torchless.LoadError("its record is damaged", "InvalidProgram")
        try:
            return self._loader.load(self._settings.snapshots.get(handle, {}).get(number, place))
        except torchless.Error as error:
            raise torchless.LoadError(f"{place.path}: {error}", error.code) from error

    def _is_current(self, handle: str, number: int, version: Version) -> bool:
        return handle in self.handles and self.handles[handle].by_number.get(number) is version

    def _make_ready(self, handle: str, number: int, version: Version, loaded: LoadedModule) -> None:
        place = version.origin.place
        version.state = State.READY
        version.loaded = loaded
        loaded.program.version = number
        if not (isinstance(place, Record) and place.generated):
            loaded.program.series = Series(handle, str(number), version.origin.id)
        if isinstance(place, Record) and place.kind == "stored" and self._settings.workers == 1:
            loaded.claim_state = self.store.claim(place)
        log("Loaded", handle=handle, version=number, format=loaded.format)

    def _note_failure(self, handle: str, number: int, version: Version, error: Exception) -> None:
        version.fail(_reason_of(error), is_transient(error), self._clock())
        log("A module could not be loaded", logging.ERROR, handle=handle, version=number, reason=error)


def _kept(before: Versions, number: int, origin: Origin) -> Version:
    version = before.by_number.get(number)
    return version if version and version.origin.id == origin.id else Version(origin)


def _reason_of(error: Exception) -> str:
    if isinstance(error, OSError):
        return error.strerror or ""
    return str(error)
