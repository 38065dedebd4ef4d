"""`--watch`: follows the model repositories.

It polls, since a notification would miss what NFS's other clients write, and a link that is swapped above a folder.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import torchless
from torchless_service._errors import is_transient
from torchless_service._host.settings import Settings, Source
from torchless_service._models.contents import Stamps, contents_of, is_open_for_writing, stamps_of
from torchless_service._models.loader import Loader
from torchless_service._models.registry import Registry
from torchless_service._models.reloading import Reloads
from torchless_service._models.repository import Listing, list_repositories

_RETRY_S = 10.0


@dataclass
class _Model:
    """What the watcher remembers of one handle."""

    seen: set[int] = field(default_factory=set)
    """The versions that have been in its folder."""
    last_look: dict[int, Stamps] | None = None
    settled: dict[int, Stamps] = field(default_factory=dict)
    """The files of each version when they were last dealt with, whether they loaded or not."""
    retry_at: float = 0.0


class Watcher:
    """Used only on the event loop."""

    def __init__(
        self, settings: Settings, loader: Loader, registry: Registry, reloads: Reloads, clock: Callable[[], float]
    ) -> None:
        self.listing = Listing({handle: dict(sources) for handle, sources in settings.programs.items()})
        """The repositories as they were at the last look, or at start."""
        self._settings = settings
        self._loader = loader
        self._registry = registry
        self._reloads = reloads
        self._clock = clock
        programs = settings.programs.items()
        self._taken = [handle for handle, sources in programs if not sources[max(sources)].is_optional]
        self._models = {handle: _Model(set(sources)) for handle, sources in programs if handle not in self._taken}

    async def look(self) -> None:
        """Acts on each model whose files are as they were at the last look."""
        if self._registry.starting():
            return
        self.listing, stamps = await self._loader.in_thread(self._scan)
        for handle in dict.fromkeys([*stamps, *self._models]):
            model = self._models.setdefault(handle, _Model())
            now = stamps.get(handle, {})
            before = model.last_look
            model.last_look = now
            model.seen.update(now)
            if now == before and self._clock() >= model.retry_at:
                await self._add_changed(handle, model, now)
                await self._drop_gone(handle, model)

    def _scan(self) -> tuple[Listing, dict[str, dict[int, Stamps]]]:
        listing = list_repositories(self._settings.model_repositories, self._taken)
        programs = listing.programs.items()
        stamps = {handle: {number: stamps_of(each) for number, each in found.items()} for handle, found in programs}
        return listing, stamps

    async def _add_changed(self, handle: str, model: _Model, now: dict[int, Stamps]) -> None:
        for number in sorted(now, reverse=True):
            stamps = now[number]
            if stamps == model.settled.get(number):
                continue
            source = self.listing.programs[handle][number]
            if await self._loader.in_thread(lambda: _is_being_written(source, stamps)):  # noqa: B023
                continue
            self._reloads.faults.get(handle, {}).pop(number, None)
            if await self._differs(handle, number, source):
                await self._reloads.add(handle, number, source)
            fault = self._reloads.faults.get(handle, {}).get(number)
            if fault and is_transient(fault):
                model.retry_at = self._clock() + _RETRY_S
            else:
                model.settled[number] = stamps

    async def _differs(self, handle: str, number: int, source: Source) -> bool:
        """A swapped link gives every file a new stamp, and most are as they were."""
        loaded = None
        with suppress(torchless.Error):
            loaded = await self._registry.find(handle, number)

        def differs() -> bool:
            with suppress(torchless.Error):  # a damaged entry is reported where it is used
                if self._registry.store.read(handle).follows_files(number):
                    return loaded is None or loaded.program.contents != contents_of(source)
            return False

        return await self._loader.in_thread(differs)

    async def _drop_gone(self, handle: str, model: _Model) -> None:
        """What has left the repository goes on serving until the version that succeeds it does."""
        present = self.listing.programs.get(handle, {}).keys()
        unclear = self.listing.faults_of(handle)
        faults = self._reloads.faults.get(handle, {})
        for number in model.settled.keys() - present:
            del model.settled[number]
            faults.pop(number, None)
        versions = await self._registry.versions_of(handle)
        gone = model.seen - present - unclear.keys()
        if versions is None or not gone or None in unclear:
            return
        is_succeeded = max(present) in versions.numbers() if present else not unclear
        have_all_left = gone >= versions.by_number.keys()
        leaving = {number for number in gone if have_all_left or not versions.traffic.get(number)}
        if is_succeeded and leaving:
            await self._reloads.drop(handle, leaving)
            model.seen -= leaving


def _is_being_written(source: Source, stamps: Stamps) -> bool:
    """The stamps are taken again, since the look may have spent minutes on other models."""
    return stamps_of(source) != stamps or any(is_open_for_writing(path) for path, *_ in stamps)
