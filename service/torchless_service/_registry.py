"""The modules that a server has, by handle. Only the event loop's thread touches the registry."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from anyio import to_thread

import torchless
from torchless_service._errors import BusyError

_MAX_HANDLE = 128


class Entry:
    """A module, with what a request needs to know of it. A clone has no `warm_up` of its own."""

    def __init__(self, module: torchless.Module, warm_up: dict[str, Any] | None) -> None:
        self.module, self.warm_up, self.is_clone = module, warm_up, warm_up is None
        self.metas = {name: module.method_meta(name) for name in module.method_names}
        self.format = module.format
        self.turn = asyncio.Lock()
        """Calls that use state wait here, where they hold no thread."""
        self.users = 0
        self.last_used = 0.0
        self.idle = asyncio.Event()
        self.idle.set()

    def meta(self, method: str) -> torchless.MethodMeta:
        return self.metas.get(method) or self.module.method_meta(method)  # which raises

    def describe(self, handle: str) -> dict[str, Any]:
        stateful = any(meta["stateful"] for meta in self.metas.values())
        return {
            "handle": handle,
            "format": self.format,
            "methods": list(self.metas),
            "stateful": stateful,
            "warm_up": self.warm_up,
        }


class Registry:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.entries: dict[str, Entry] = {}
        self.starting: set[str] = set()
        """The handles named at start that have not loaded yet."""
        self._clock = clock

    def add(self, entry: Entry) -> str:
        handle = secrets.token_hex(8)
        self.entries[handle], entry.last_used = entry, self._clock()
        return handle

    async def put(self, handle: str, entry: Entry) -> bool:
        """Swaps the entry in, then drains what was there. Returns whether anything was."""
        replaced, self.entries[handle] = self.entries.get(handle), entry
        self.starting.discard(handle)
        if replaced:
            await _retire(replaced)
        return replaced is not None

    async def remove(self, handle: str) -> None:
        entry = self.get(handle)
        del self.entries[handle]
        await _retire(entry)

    def get(self, handle: str) -> Entry:
        if handle in self.entries:
            return self.entries[handle]
        if handle in self.starting:
            raise BusyError(f"{handle!r} is still loading", "InvalidState")
        raise torchless.NotFoundError(f"no module has the handle {handle[:_MAX_HANDLE]!r}")

    @asynccontextmanager
    async def use(self, handle: str) -> AsyncIterator[Entry]:
        """Keeps a module open for the length of a request, even if it is deleted or replaced meanwhile."""
        entry = self.get(handle)
        entry.users += 1
        entry.idle.clear()
        try:
            yield entry
        finally:
            entry.users, entry.last_used = entry.users - 1, self._clock()
            if not entry.users:
                entry.idle.set()

    def drop_idle_clones(self, idle_s: float) -> None:
        for handle, entry in list(self.entries.items()):
            if entry.is_clone and not entry.users and self._clock() - entry.last_used > idle_s:
                del self.entries[handle]
                entry.module.close()


def require_valid_handle(handle: str) -> None:
    if len(handle) > _MAX_HANDLE or not handle.isprintable() or not handle.strip(". "):
        raise torchless.InvalidArgumentError(f"a handle is a printable name of up to {_MAX_HANDLE} characters")


async def _retire(entry: Entry) -> None:
    await entry.idle.wait()
    await to_thread.run_sync(entry.module.close)
