"""Loading, unloading and sharing out traffic. A change is written to the store, and then applied to the registry.

Only the event loop's thread makes changes. The functions that change an entry run on a thread, under the store's lock.
"""

import math
import secrets
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import NamedTuple

import msgspec

import torchless
from torchless_service._errors import AlreadyExistsError, BusyError
from torchless_service._host.settings import Settings, Source
from torchless_service._models.entries import Entry
from torchless_service._models.handles import MAX_HANDLE, MAX_VERSIONS, is_valid_handle
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.loader import Loader
from torchless_service._models.records import Record
from torchless_service._models.registry import Registry
from torchless_service._models.repository import list_repositories
from torchless_service._models.store import Change
from torchless_service._models.version_policy import VersionPolicy

_MAX_LOADS = 32


class Staged(NamedTuple):
    """A module that has loaded, and whose files are in a draft. No request can reach it yet."""

    record: Record
    loaded: LoadedModule


class Changes:
    def __init__(self, settings: Settings, loader: Loader, registry: Registry) -> None:
        self._settings = settings
        self._loader = loader
        self._registry = registry
        self._loads_in_progress: list[str | None] = []

    @contextmanager
    def reserve(self, handle: str | None) -> Iterator[None]:
        """Holds a place for a load, from before its body is read. `handle` is None if one is to be generated."""
        if handle is not None and not is_valid_handle(handle):
            raise torchless.InvalidArgumentError(f"a handle is a printable name of up to {MAX_HANDLE} characters")
        if len(self._loads_in_progress) >= _MAX_LOADS:
            raise BusyError(f"{_MAX_LOADS} loads are in progress; try again soon")
        self._require_room_for_module(handle)
        self._loads_in_progress.append(handle)
        try:
            yield
        finally:
            self._loads_in_progress.remove(handle)

    async def load(self, source: Source, chosen: str | None, only_new: bool = False) -> tuple[str, LoadedModule, bool]:
        """Makes the program all that the handle has. With `only_new`, raises AlreadyExistsError if it has anything.

        Returns the handle, which is generated if none is `chosen`, the new module, and whether it replaced one.
        """
        handle = chosen or secrets.token_hex(8)
        async with self.drafts() as drafts:
            record, loaded = await self.stage(handle, source, drafts, generated=chosen is None)

            def change(entry: Entry) -> Entry:
                if only_new:
                    require_new(handle, None, self._registry.origins.of(entry))
                return Entry(handle, {1: record}, overrides=True)

            replaced = await self.commit(handle, change, [Staged(record, loaded)], replaces=not only_new)
        return handle, loaded, replaced

    async def load_version(
        self, source: Source, handle: str, number: int, only_new: bool = False
    ) -> tuple[LoadedModule, bool]:
        """Returns the new module, and whether it replaced one. The handle's other versions and its traffic stay."""
        self._require_no_clone(handle)
        async with self.drafts() as drafts:
            record, loaded = await self.stage(handle, source, drafts)

            def change(entry: Entry) -> Entry:
                numbers = self._registry.origins.of(entry).keys()
                if only_new:
                    require_new(handle, number, numbers)
                if len(numbers | {number}) > MAX_VERSIONS:
                    message = f"{handle!r} has {MAX_VERSIONS} versions, the limit; delete one"
                    raise torchless.InvalidStateError(message, "OutOfResources")
                return entry.with_versions({number: record})

            replaced = await self.commit(handle, change, [Staged(record, loaded)])
        return loaded, replaced

    async def remove(self, handle: str) -> None:
        """Removes a clone, or a handle with all its versions. It returns once their running calls have finished."""
        clone = self._registry.clones.modules.pop(handle, None)
        if clone:
            await clone.unload()
            return
        await self._require_changeable(handle)
        await self.commit(handle, self._emptied, replaces=True)

    async def remove_version(self, handle: str, number: int) -> None:
        await self._require_changeable(handle)

        def change(entry: Entry) -> Entry:
            numbers = list(self._registry.origins.of(entry))
            if number not in numbers:
                raise torchless.NotFoundError(f"{handle!r} has no version {number}, only {numbers}")
            if numbers == [number] and number in self._in_repository(handle) and not entry.overrides:
                return entry.with_versions({number: entry.marker("deleted")}).with_traffic({})  # others may yet come
            if numbers == [number]:
                return self._emptied(entry)
            require_no_traffic(entry, [number])
            marker = entry.marker("deleted") if self._may_be_named(entry, number) else None
            traffic = {other: share for other, share in entry.traffic.items() if other != number}
            return entry.with_versions({number: marker}).with_traffic(traffic)

        await self.commit(handle, change)

    async def set_traffic(self, handle: str, traffic: Mapping[int, float]) -> None:
        """Empty `traffic` goes back to the default. Nothing is loaded or unloaded."""
        total = sum(traffic.values())
        if traffic and not math.isclose(total, 100, abs_tol=1e-6):
            raise torchless.InvalidArgumentError(f"shares are percentages that add up to 100, and these give {total:g}")
        await self._require_changeable(handle)
        for number, share in traffic.items():
            if share:
                await self._registry.find(handle, number)  # it raises unless the version can answer

        def change(entry: Entry) -> Entry:
            numbers = list(self._registry.origins.of(entry))
            if unknown := [number for number in traffic if number not in numbers]:
                raise torchless.NotFoundError(f"{handle!r} has no version {unknown[0]}, only {numbers}")
            return entry.with_traffic(dict(sorted(traffic.items())))

        await self.commit(handle, change)

    @asynccontextmanager
    async def drafts(self) -> AsyncIterator[ExitStack]:
        """Holds the drafts that `stage` makes, and removes those that have not been committed."""
        drafts = ExitStack()
        try:
            yield drafts
        except OSError as error:
            raise _unwritable(error) from error
        finally:
            await self._loader.in_thread(drafts.close)

    async def stage(
        self, handle: str, source: Source, drafts: ExitStack, generated: bool = False, is_named: bool = False
    ) -> Staged:
        """`is_named` says that the files are those that a start would find by itself."""
        record, copy = await self._loader.in_thread(lambda: self._registry.store.stage(handle, source, drafts))
        record = msgspec.structs.replace(record, generated=generated, kind="named" if is_named else "stored")
        return Staged(record, await self._loader.in_thread(lambda: self._loader.load(copy)))

    async def commit(self, handle: str, change: Change, staged: Sequence[Staged] = (), replaces: bool = False) -> bool:
        """Returns whether a module was unloaded, once its running calls have finished.

        A change that `replaces` the entry is made even if the entry cannot be read.
        """
        registry = self._registry
        ready = {record.id: loaded for record, loaded in staged}
        try:
            async with registry.lock(handle):
                stamp, entry = await self._loader.in_thread(lambda: registry.store.update(handle, change, replaces))
                known = registry.handles.get(handle)
                unused = registry.apply(handle, stamp, entry, ready)
                registry.load_new_versions(handle, known)
        except (torchless.Error, OSError) as error:
            registry.unload_later(list(ready.values()))
            if isinstance(error, OSError):
                raise _unwritable(error) from error
            raise
        if handle in registry.clones.modules:
            unused.append(registry.clones.modules.pop(handle))
        for loaded in unused:
            await loaded.unload()
        return bool(unused)

    async def _require_changeable(self, handle: str) -> None:
        self._require_no_clone(handle)
        if await self._registry.versions_of(handle) is None:
            raise torchless.NotFoundError(f"no module has the handle {handle[:MAX_HANDLE]!r}")
        if handle in self._registry.starting():
            raise BusyError(f"{handle!r} is still loading", "InvalidState")

    def _emptied(self, entry: Entry) -> Entry:
        """What would be named again at the next start needs an entry that says it has been deleted."""
        is_found = any(record.kind == "named" for record in entry.versions.values())
        is_named = entry.handle in self._settings.programs or bool(self._in_repository(entry.handle))
        return Entry(entry.handle, overrides=is_found or is_named)

    def _may_be_named(self, entry: Entry, number: int) -> bool:
        record = entry.versions.get(number)
        is_found = record is not None and record.kind == "named"
        return is_found or number in {
            *self._settings.programs.get(entry.handle, {}),
            *self._in_repository(entry.handle),
        }

    def _in_repository(self, handle: str) -> Collection[int]:
        """The versions that it has there now."""
        with suppress(OSError):
            return list_repositories(self._settings.model_repositories, policy=VersionPolicy()).programs.get(handle, {})
        return ()

    def _require_no_clone(self, handle: str) -> None:
        if handle in self._registry.clones.modules:
            raise torchless.InvalidStateError("a clone stays on its version; change its original", "NotSupported")

    def _require_room_for_module(self, handle: str | None) -> None:
        taken = {name for name, versions in self._registry.handles.items() if versions.numbers()}
        taken.update(name for name in self._loads_in_progress if name is not None)
        limit = self._settings.max_modules
        if handle not in taken and len(taken) + self._loads_in_progress.count(None) >= limit:
            advice = "delete one, or raise --max-modules"
            raise torchless.InvalidStateError(f"there are {limit} modules, the limit; {advice}", "OutOfResources")


def require_new(handle: str, number: int | None, numbers: Collection[int]) -> None:
    """`numbers` are the versions that the handle has. Without a `number`, it must have none."""
    if number is None and numbers:
        raise AlreadyExistsError(f"the handle {handle!r} is taken")
    if number in numbers:
        raise AlreadyExistsError(f"{handle!r} has a version {number} already")


def require_no_traffic(entry: Entry, leaving: Sequence[int]) -> None:
    for number in leaving:
        if entry.traffic.get(number):
            share = f"version {number} has {entry.traffic[number]:g}% of the traffic"
            raise torchless.InvalidStateError(f"{share}; first PUT traffic that leaves it out")


def _unwritable(error: OSError) -> BusyError:
    return BusyError(f"the state directory cannot be written: {error.strerror}")
