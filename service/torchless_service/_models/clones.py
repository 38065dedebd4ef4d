"""The clones that this process has made, by handle. Only the event loop's thread touches them."""

import secrets
from collections.abc import Callable

import torchless
from torchless_service._errors import BusyError
from torchless_service._host.settings import Settings
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.loader import NEEDS_ONE_WORKER, Loader


class Clones:
    def __init__(self, settings: Settings, loader: Loader, clock: Callable[[], float]) -> None:
        self.modules: dict[str, LoadedModule] = {}
        self._settings = settings
        self._loader = loader
        self._clock = clock

    async def add(self, original: LoadedModule) -> tuple[str, LoadedModule]:
        with original:
            self._require_room()
            clone = await self._loader.in_thread(original.clone)
        self._require_room()
        clone.last_used = self._clock()
        handle = secrets.token_hex(16)
        self.modules[handle] = clone
        return handle, clone

    def use(self, handle: str) -> LoadedModule | None:
        clone = self.modules.get(handle)
        if clone:
            clone.last_used = self._clock()
        return clone

    def drop_idle(self) -> None:
        now = self._clock()
        for handle, clone in list(self.modules.items()):
            if clone.active_requests:
                clone.last_used = now
            elif now - clone.last_used > self._settings.idle_timeout_s:
                del self.modules[handle]
                clone.close()

    def _require_room(self) -> None:
        if self._settings.workers > 1:
            raise torchless.InvalidStateError(f"a clone cannot be made: {NEEDS_ONE_WORKER}", "NotSupported")
        limit = self._settings.max_clones
        if len(self.modules) >= limit:
            advice = "delete one, or wait for one to expire"
            raise BusyError(f"there are {limit} clones, the limit (--max-clones); {advice}")
