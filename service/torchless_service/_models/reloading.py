"""Loading a model's versions from its files again, at a request or because they have changed."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torchless
from torchless_service._errors import drop_frames
from torchless_service._host.logs import log
from torchless_service._host.settings import Settings, Source
from torchless_service._models.changes import Changes, require_no_traffic
from torchless_service._models.entries import Entry
from torchless_service._models.records import Record
from torchless_service._models.registry import Registry


class Reloads:
    """Used only on the event loop."""

    def __init__(self, settings: Settings, registry: Registry, changes: Changes) -> None:
        self.faults: dict[str, dict[int, torchless.Error]] = {}
        """By handle and version, why the files that were last tried are not served."""
        self._settings = settings
        self._registry = registry
        self._changes = changes

    async def load(
        self, handle: str, sources: Mapping[int, Source], is_named: bool, excluded: Collection[int] = ()
    ) -> None:
        """Makes these the handle's only versions. The highest must load. An older one that fails stays as it was.

        `is_named` says that the files are those that a start would find by itself. The versions that it would
        find and are `excluded` stay out after a start too.
        """
        highest = max(sources)
        async with self._changes.drafts() as drafts:
            staged = {highest: await self._changes.stage(handle, sources[highest], drafts, is_named=is_named)}
            self.faults.pop(handle, None)
            for number in sources.keys() - {highest}:
                with self._noting_fault(handle, number):
                    staged[number] = await self._changes.stage(handle, sources[number], drafts, is_named=is_named)

            def change(entry: Entry) -> Entry:
                served = self._registry.origins.of(entry).keys()
                kept = {number for number in sources.keys() & served if is_named and entry.follows_files(number)}
                remaining = kept | staged.keys()
                require_no_traffic(entry, list(served - remaining))
                left_out = self._settings.programs.get(handle, {}).keys() - remaining if is_named else ()
                records = {number: entry.marker("gone") for number in left_out}
                records |= {number: entry.marker("deleted") for number in excluded}
                records |= {number: entry.versions[number] for number in kept & entry.versions.keys()}
                records |= {number: each.record for number, each in staged.items()}
                is_whole = all(number in remaining for number, share in entry.traffic.items() if share)
                traffic = {number: share for number, share in entry.traffic.items() if number in remaining and is_whole}
                return Entry(handle, records, traffic, overrides=not is_named)

            await self._changes.commit(handle, change, list(staged.values()), replaces=True)

    async def add(self, handle: str, number: int, source: Source) -> None:
        """Adds or replaces a version from a repository. One that does not load changes nothing but `faults`."""

        def change(entry: Entry) -> Entry:
            origin = self._registry.origins.of(entry).get(number)
            if not entry.follows_files(number) or (origin and _is_copy_of(origin.place, staged.record)):
                return entry
            return entry.with_versions({number: staged.record})

        with self._noting_fault(handle, number), self._changes.reserve(handle):
            async with self._changes.drafts() as drafts:
                staged = await self._changes.stage(handle, source, drafts, is_named=True)
                await self._changes.commit(handle, change, [staged])

    async def drop(self, handle: str, numbers: Collection[int]) -> None:
        """Unloads versions that have left a repository. One that has traffic stays, unless they have all left.

        The traffic is then kept, so that a repository which was only being mounted again undoes no rollback.
        """

        def change(entry: Entry) -> Entry:
            served = self._registry.origins.of(entry).keys()
            leaving = {number for number in numbers if number in served and entry.follows_files(number)}
            if leaving != served:
                leaving = {number for number in leaving if not entry.traffic.get(number)}
            traffic = {number: share for number, share in entry.traffic.items() if share or number not in leaving}
            markers = {number: entry.marker("gone") for number in leaving}
            return entry.with_versions(markers).with_traffic(traffic)

        await self._changes.commit(handle, change)

    @contextmanager
    def _noting_fault(self, handle: str, number: int) -> Iterator[None]:
        try:
            yield
        except torchless.Error as error:
            log("A module could not be loaded", logging.ERROR, handle=handle, version=number, reason=error)
            drop_frames(error)
            self.faults.setdefault(handle, {})[number] = error


def _is_copy_of(place: object, record: Record) -> bool:
    """Every worker watches, so another may have stored the same files a moment ago."""
    if not (isinstance(place, Record) and record.files):
        return False
    return (place.files, place.companions) == (record.files, record.companions)
