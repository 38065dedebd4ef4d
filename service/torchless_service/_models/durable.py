"""A registry that the state directory decides. Every process that shares the directory follows it."""

import asyncio
import errno
import logging
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import msgspec

import torchless
from torchless_service._errors import BusyError, is_out_of_memory
from torchless_service._host.logs import log
from torchless_service._host.settings import Settings, Source
from torchless_service._models.loaded import Entry
from torchless_service._models.loader import Loader
from torchless_service._models.records import Record
from torchless_service._models.registry import Registry
from torchless_service._models.store import Stamp, Store

_FIRST_RETRY_S, _LAST_RETRY_S = 2.0, 600.0
_PASSING = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE)


class DurableRegistry(Registry):
    def __init__(self, settings: Settings, loader: Loader, clock: Callable[[], float], store: Store) -> None:
        super().__init__(settings, loader, clock)
        self._store = store
        self._stamps: dict[str, Stamp] = {}
        """For each handle, the record that its entry here stands for."""
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._following: dict[str, asyncio.Task[None]] = {}
        self._retries: dict[str, tuple[float, float]] = {}
        """For a handle whose load failed for a passing reason: when to try again, and how long that wait is."""
        self._retiring: set[asyncio.Task[None]] = set()
        self.starting.update(store.handles())

    async def start(self) -> None:
        for handle in dict.fromkeys([*self._settings.programs, *sorted(self.starting)]):
            await self._follow(handle)

    async def refresh(self, patience_s: float | None = None) -> None:
        known = list(self._stamps)
        stamps = await self._loader.in_thread(
            lambda: {handle: self._store.stamp(handle) for handle in (*known, *self._store.handles())}
        )
        behind = [name for name, stamp in stamps.items() if name not in self.starting and self._is_behind(name, stamp)]
        if behind:
            patience_s = self._settings.call_timeout_s if patience_s is None else patience_s
            await asyncio.wait([*map(self._follower, behind)], timeout=patience_s)

    async def find(self, handle: str) -> Entry:
        # Checking on every request is what makes a change hold everywhere from the moment it is acknowledged.
        while self._store.stamp(handle) != self._stamps.get(handle) and handle not in self.starting:
            await asyncio.wait([follower := self._follower(handle)], timeout=self._settings.call_timeout_s)
            if not follower.done():
                raise BusyError(f"{handle!r} is still loading", "InvalidState")
            follower.result()
        if handle in self._retries:
            raise BusyError(f"{handle!r} could not be loaded, and will be tried again: {self.broken[handle]}")
        return await super().find(handle)

    async def _put(self, handle: str, source: Source, generated: bool) -> tuple[Entry, Entry | None]:
        async with self._draft() as draft:
            record = await self._loader.in_thread(lambda: Record.of_copy(handle, generated, source, draft))
            if source is self._settings.programs.get(handle):
                record = msgspec.structs.replace(record, kind="named")
            entry = await self._loader.in_thread(lambda: self._loader.load(record.source(draft)))
            async with self._turn(handle):
                stamp = await self._loader.in_thread(lambda: self._store.commit(record, draft))
                return entry, self._adopt(handle, stamp, record, entry)

    async def _take(self, handle: str) -> Entry | None:
        try:
            if (await self.find(handle)).is_clone:
                return self._swap(handle, None)
        except (torchless.NotFoundError, BusyError):
            if handle not in self.broken:
                raise
        async with self._draft() as draft, self._turn(handle):
            if handle in self._settings.programs:
                record = Record(handle, draft.name, "deleted")
                stamp = await self._loader.in_thread(lambda: self._store.commit(record, draft))
            else:
                stamp = None
                await self._loader.in_thread(lambda: self._store.remove(handle))
            return self._adopt(handle, stamp, None, None)

    def _is_behind(self, handle: str, stamp: Stamp) -> bool:
        is_due = handle in self._retries and self._retries[handle][0] <= self._clock()
        return is_due or stamp != self._stamps.get(handle)

    def _follower(self, handle: str) -> asyncio.Task[None]:
        """One for all the requests that wait, which outlasts those that give up."""
        if handle not in self._following:
            self._following[handle] = task = asyncio.create_task(self._follow(handle))
            task.add_done_callback(lambda _: self._following.pop(handle))
        return self._following[handle]

    async def _follow(self, handle: str) -> None:
        async with self._turn(handle):
            while self._is_behind(handle, stamp := self._store.stamp(handle)) or handle in self.starting:
                is_own_file = False
                try:
                    record = await self._loader.in_thread(lambda: self._store.read(handle))
                    is_own_file = self._is_own_file(handle, record)
                    entry = await (self._load_named(handle) if is_own_file else self._restore(handle, record))
                except (torchless.Error, OSError) as error:
                    if is_own_file and handle in self.starting:
                        raise
                    if stamp == self._store.stamp(handle):  # or else it was replaced while it was being read
                        self._give_up(handle, stamp, error)
                else:
                    self._retire_later(self._adopt(handle, stamp, record, entry))
                    return

    def _is_own_file(self, handle: str, record: Record | None) -> bool:
        """Whether the handle serves the program that was named at start. Workers share one copy of a reload."""
        if handle not in self._settings.programs or (record and record.kind != "named"):
            return False
        snapshot = self._settings.snapshots.get(handle)
        return not (snapshot and record and record.files and record.version != snapshot.version)

    async def _restore(self, handle: str, record: Record | None) -> Entry | None:
        is_named = handle in self._settings.programs
        if is_named and record and record.kind != "named" and handle in self.starting:
            advice = "POST /v2/repository/models/{handle}/load goes back to the file"
            log(f"The state directory overrides a program named at start; {advice}", logging.WARNING, handle=handle)
        if record is None or record.kind == "deleted" or (record.kind == "named" and not is_named):
            return None

        def load() -> Entry:
            folder = self._store.files_of(record)
            record.require_intact(folder)
            return self._loader.load(record.source(folder))

        return await self._loader.in_thread(load)

    def _give_up(self, handle: str, stamp: Stamp, error: torchless.Error | OSError) -> None:
        wait_s = min(2 * self._retries[handle][1], _LAST_RETRY_S) if handle in self._retries else _FIRST_RETRY_S
        self._retire_later(self._adopt(handle, stamp, None, None))
        self.broken[handle] = (error.strerror or "") if isinstance(error, OSError) else str(error)
        if isinstance(error, torchless.Error):
            may_pass = error.code == "OutOfResources" or is_out_of_memory(error)
        else:
            may_pass = error.errno in _PASSING
        if may_pass:
            self._retries[handle] = self._clock() + wait_s, wait_s
        log("A stored module could not be loaded", logging.ERROR, handle=handle, reason=error)

    def _adopt(self, handle: str, stamp: Stamp, record: Record | None, entry: Entry | None) -> Entry | None:
        self._stamps[handle] = stamp
        self._retries.pop(handle, None)
        if stamp is None:
            del self._stamps[handle]
        if entry and record and record.kind == "stored" and self._settings.workers == 1:
            entry.claim_state = _Claim(self._store, record)
        return self._swap(handle, entry, bool(record and record.generated))

    def _retire_later(self, entry: Entry | None) -> None:
        if entry:
            self._retiring.add(task := asyncio.create_task(entry.retire()))
            task.add_done_callback(self._retiring.discard)

    def _turn(self, handle: str) -> asyncio.Lock:
        return self._turns.setdefault(handle, asyncio.Lock())

    @asynccontextmanager
    async def _draft(self) -> AsyncIterator[Path]:
        stack = ExitStack()
        try:
            yield await self._loader.in_thread(lambda: stack.enter_context(self._store.draft()))
        except OSError as error:
            raise BusyError(f"the state directory cannot be written: {error.strerror}") from error
        finally:
            await self._loader.in_thread(stack.close)


class _Claim:
    """Replicas see the same handle, but only the first to use its state may go on using it."""

    def __init__(self, store: Store, record: Record) -> None:
        self._store = store
        self._record = record
        self._held = False
        self._lock = threading.Lock()

    def __call__(self) -> None:
        """Thread-safe, since a call of a `.ptl` claims from its own thread."""
        if self._held:
            return
        with self._lock:
            if not self._held:
                self._take()

    def _take(self) -> None:
        try:
            descriptor = self._store.claim(self._record)
        except FileNotFoundError as error:
            raise BusyError("the module has just been replaced; try again", "InvalidState") from error
        if descriptor is None:
            advice = "send its calls there, or POST .../clone here and keep the clone's calls on this replica"
            raise torchless.InvalidStateError(f"this handle's state is in another replica; {advice}")
        self._held = True
        weakref.finalize(self, os.close, descriptor)
