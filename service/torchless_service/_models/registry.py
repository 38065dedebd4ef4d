"""The modules that a server has, by handle. Only the event loop's thread touches a registry."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torchless
from torchless_service._errors import BusyError
from torchless_service._host.logs import log
from torchless_service._host.settings import Settings, Source
from torchless_service._models.handles import State, Status
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.loader import NEEDS_ONE_WORKER, Loader

_MAX_HANDLE = 128
_MAX_LOADS = 32
_UNLOADED = Status(State.UNLOADED)


class Registry:
    """Keeps handles in this process's memory."""

    def __init__(self, settings: Settings, loader: Loader, clock: Callable[[], float]) -> None:
        self.handles = dict.fromkeys(settings.programs, Status(State.LOADING))
        """The status of every handle that is not UNLOADED."""
        self._settings = settings
        self._loader = loader
        self._clock = clock
        self._loads_in_progress: list[str | None] = []

    async def start(self) -> None:
        """Loads the programs named at start. Raises LoadError if one cannot be, unless it is optional."""
        for handle, source in self._settings.programs.items():
            if not self._is_loading(handle):
                continue
            try:
                loaded = await self._load_named(handle)
            except torchless.LoadError as error:
                if not source.is_optional:
                    raise
                log("A module could not be loaded", logging.ERROR, handle=handle, reason=error)
                if self._is_loading(handle):
                    self.handles[handle] = Status(State.FAILED, reason=str(error))
            else:
                if self._is_loading(handle):  # or else a request has taken the handle meanwhile
                    self._swap(handle, loaded)

    async def refresh(self, timeout_s: float | None = None) -> None:
        """Catches up with what other processes have done. It waits for `timeout_s`, or as long as a call may."""

    def status(self, handle: str) -> Status:
        return self.handles.get(handle, _UNLOADED)

    def loading(self) -> list[str]:
        return [handle for handle, status in self.handles.items() if status.state is State.LOADING]

    def modules(self) -> dict[str, LoadedModule]:
        """The modules that are ready, by handle. Clones are among them."""
        return {handle: status.loaded for handle, status in self.handles.items() if status.loaded}

    async def find(self, handle: str) -> LoadedModule:
        """Raises BusyError if the handle may soon be ready, and NotFoundError if it will not."""
        status = self.handles.get(handle, _UNLOADED)
        if status.loaded:
            if status.loaded.is_clone:
                status.loaded.last_used = self._clock()
            return status.loaded
        match status.state:
            case State.LOADING:
                raise BusyError(f"{handle!r} is still loading", "InvalidState")
            case State.RETRYING:
                raise BusyError(f"{handle!r} could not be loaded, and will be tried again: {status.reason}")
            case State.FAILED:
                message = f"{handle!r} could not be loaded: {status.reason}; PUT or DELETE it"
                raise torchless.NotFoundError(message)
            case _:
                raise torchless.NotFoundError(f"no module has the handle {handle[:_MAX_HANDLE]!r}")

    @contextmanager
    def reserve(self, handle: str | None) -> Iterator[None]:
        """Holds a place for a load, from before its body is read. `handle` is None if one is to be generated."""
        if handle is not None and (len(handle) > _MAX_HANDLE or not handle.isprintable() or not handle.strip(". ")):
            raise torchless.InvalidArgumentError(f"a handle is a printable name of up to {_MAX_HANDLE} characters")
        if len(self._loads_in_progress) >= _MAX_LOADS:
            raise BusyError(f"{_MAX_LOADS} loads are in progress; try again soon")
        self._require_room_for_module(handle)
        self._loads_in_progress.append(handle)
        try:
            yield
        finally:
            self._loads_in_progress.remove(handle)

    async def load(self, source: Source, chosen: str | None) -> tuple[str, LoadedModule, bool]:
        """Swaps a new module in, then unloads the old one.

        Returns the handle, which is generated if none is `chosen`, the new module, and whether it replaced one.
        """
        handle = chosen or secrets.token_hex(8)
        loaded, replaced = await self._load_and_swap(handle, source, generated=chosen is None)
        if replaced:
            await replaced.unload()
        return handle, loaded, replaced is not None

    async def remove(self, handle: str) -> None:
        removed = await self._delete(handle)
        if removed:
            await removed.unload()

    async def clone(self, handle: str) -> tuple[str, LoadedModule]:
        with await self.find(handle) as original:
            self._require_room_for_clone()
            clone = await self._loader.in_thread(original.clone)
        self._require_room_for_clone()
        clone.last_used = self._clock()
        clone_handle = secrets.token_hex(16)
        self.handles[clone_handle] = Status(State.READY, clone)
        return clone_handle, clone

    def count_clones(self) -> int:
        return sum(loaded.is_clone for loaded in self.modules().values())

    def drop_idle_clones(self) -> None:
        now = self._clock()
        for handle, loaded in self.modules().items():
            if not loaded.is_clone:
                continue
            if loaded.active_requests:
                loaded.last_used = now
            elif now - loaded.last_used > self._settings.idle_timeout_s:
                del self.handles[handle]
                loaded.close()

    async def _load_and_swap(
        self, handle: str, source: Source, generated: bool
    ) -> tuple[LoadedModule, LoadedModule | None]:
        """Returns the new module, and the one that it replaced."""
        loaded = await self._loader.in_thread(lambda: self._loader.load(source))
        return loaded, self._swap(handle, loaded, generated)

    async def _delete(self, handle: str) -> LoadedModule | None:
        """Returns the handle's module, for the caller to unload."""
        if self.status(handle).state is not State.FAILED:
            await self.find(handle)
        return self._swap(handle, None)

    def _is_loading(self, handle: str) -> bool:
        return self.status(handle).state is State.LOADING

    async def _load_named(self, handle: str) -> LoadedModule:
        source = self._settings.programs[handle]
        snapshot = self._settings.snapshots.get(handle)
        try:
            return await self._loader.in_thread(lambda: self._loader.load(snapshot.copy if snapshot else source))
        except torchless.Error as error:
            raise torchless.LoadError(f"{source.path}: {error}", error.code) from error

    def _swap(self, handle: str, loaded: LoadedModule | None, generated: bool = False) -> LoadedModule | None:
        """Makes the handle READY with this module, or UNLOADED. Returns the old module, for the caller to unload."""
        replaced = self.status(handle).loaded
        if loaded is None:
            self.handles.pop(handle, None)
            return replaced
        if not generated:
            loaded.label = handle
        self.handles[handle] = Status(State.READY, loaded)
        log("Loaded", handle=handle, format=loaded.format)
        return replaced

    def _require_room_for_module(self, handle: str | None) -> None:
        taken = {name for name, loaded in self.modules().items() if not loaded.is_clone}
        taken.update(self.loading())
        taken.update(name for name in self._loads_in_progress if name is not None)
        limit = self._settings.max_modules
        if handle not in taken and len(taken) + self._loads_in_progress.count(None) >= limit:
            advice = "delete one, or raise --max-modules"
            raise torchless.InvalidStateError(f"there are {limit} modules, the limit; {advice}", "OutOfResources")

    def _require_room_for_clone(self) -> None:
        if self._settings.workers > 1:
            raise torchless.InvalidStateError(f"a clone cannot be made: {NEEDS_ONE_WORKER}", "NotSupported")
        limit = self._settings.max_clones
        if self.count_clones() >= limit:
            advice = "delete one, or wait for one to expire"
            raise BusyError(f"there are {limit} clones, the limit (--max-clones); {advice}")
