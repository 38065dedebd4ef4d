"""A registry that is kept in the state directory. Every process that shares the directory has the same handles."""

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
from torchless_service._models.handles import State, Status
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.loader import Loader
from torchless_service._models.records import Record
from torchless_service._models.registry import Registry
from torchless_service._models.store import Stamp, Store

_FIRST_RETRY_S = 2.0
_LONGEST_RETRY_S = 600.0
_TRANSIENT_ERRNOS = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EROFS, errno.ESTALE)


class DurableRegistry(Registry):
    def __init__(self, settings: Settings, loader: Loader, clock: Callable[[], float], store: Store) -> None:
        super().__init__(settings, loader, clock)
        self._store = store
        self._stamps: dict[str, Stamp] = {}
        """For each handle, the stamp of the record that its status here reflects."""
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._sync_tasks: dict[str, asyncio.Task[None]] = {}
        self._unload_tasks: set[asyncio.Task[None]] = set()
        self.handles |= dict.fromkeys(store.handles(), Status(State.LOADING))

    async def start(self) -> None:
        for handle in dict.fromkeys([*self._settings.programs, *sorted(self.loading())]):
            await self._sync(handle)

    async def refresh(self, timeout_s: float | None = None) -> None:
        known = [*self._stamps, *self._settings.programs]
        stamps = await self._loader.in_thread(
            lambda: {handle: self._store.stamp(handle) for handle in (*known, *self._store.handles())}
        )
        tasks = [
            self._sync_task(handle)
            for handle, stamp in stamps.items()
            if not self._is_loading(handle) and self._is_stale(handle, stamp)
        ]
        if tasks:
            await asyncio.wait(tasks, timeout=self._settings.call_timeout_s if timeout_s is None else timeout_s)

    async def find(self, handle: str) -> LoadedModule:
        # Checking on every request is what makes a change hold everywhere from the moment it is acknowledged.
        while self._store.stamp(handle) != self._stamps.get(handle) and not self._is_loading(handle):
            task = self._sync_task(handle)
            await asyncio.wait([task], timeout=self._settings.call_timeout_s)
            if not task.done():
                raise BusyError(f"{handle!r} is still loading", "InvalidState")
            task.result()
        return await super().find(handle)

    async def _load_and_swap(
        self, handle: str, source: Source, generated: bool
    ) -> tuple[LoadedModule, LoadedModule | None]:
        async with self._draft() as draft:
            record = await self._loader.in_thread(lambda: Record.of_copy(handle, generated, source, draft))
            named = self._settings.programs.get(handle)
            if named and (source is named or source.is_optional):
                record = msgspec.structs.replace(record, kind="named")
            loaded = await self._loader.in_thread(lambda: self._loader.load(record.source(draft)))
            async with self._lock(handle):
                stamp = await self._loader.in_thread(lambda: self._store.commit(record, draft))
                return loaded, self._apply(handle, stamp, record, loaded)

    async def _delete(self, handle: str) -> LoadedModule | None:
        try:
            loaded = await self.find(handle)
            if loaded.is_clone:
                return self._swap(handle, None)
        except (torchless.NotFoundError, BusyError):
            if self.status(handle).state not in (State.RETRYING, State.FAILED):
                raise
        async with self._draft() as draft, self._lock(handle):
            if handle in self._settings.programs:
                record = Record(handle, draft.name, "deleted")
                stamp = await self._loader.in_thread(lambda: self._store.commit(record, draft))
            else:
                stamp = None
                await self._loader.in_thread(lambda: self._store.remove(handle))
            return self._apply(handle, stamp, None, None)

    def _is_stale(self, handle: str, stamp: Stamp) -> bool:
        """Whether the handle's record has changed since it was applied here, or a retry of its load is due."""
        status = self.status(handle)
        is_retry_due = status.state is State.RETRYING and status.retry_at <= self._clock()
        return is_retry_due or stamp != self._stamps.get(handle)

    def _sync_task(self, handle: str) -> asyncio.Task[None]:
        """All the requests that wait for a handle share one task, which goes on even if they give up."""
        if handle not in self._sync_tasks:
            task = asyncio.create_task(self._sync(handle))
            task.add_done_callback(lambda _: self._sync_tasks.pop(handle))
            self._sync_tasks[handle] = task
        return self._sync_tasks[handle]

    async def _sync(self, handle: str) -> None:
        """Loads or unloads the handle's module, to agree with its record."""
        async with self._lock(handle):
            while True:
                stamp = self._store.stamp(handle)
                if not (self._is_stale(handle, stamp) or self._is_loading(handle)):
                    return
                is_named = False
                try:
                    record = await self._loader.in_thread(lambda: self._store.read(handle))
                    is_named = self._serves_named_program(handle, record)
                    loaded = await (self._load_named(handle) if is_named else self._load_stored(handle, record))
                except (torchless.Error, OSError) as error:
                    if is_named and self._is_loading(handle) and not self._settings.programs[handle].is_optional:
                        raise
                    if stamp == self._store.stamp(handle):  # or else it was replaced while it was being read
                        self._record_failure(handle, stamp, error)
                else:
                    self._unload_later(self._apply(handle, stamp, record, loaded))
                    return

    def _serves_named_program(self, handle: str, record: Record | None) -> bool:
        """Whether the handle serves the program that was named at start, and not a copy in the state directory."""
        if handle not in self._settings.programs:
            return False
        if record is None:
            return True
        if record.kind != "named":
            return False
        # If the program has been reloaded since the workers started, they all serve the copy that the reload stored.
        snapshot = self._settings.snapshots.get(handle)
        return not (snapshot and record.files and record.version != snapshot.version)

    async def _load_stored(self, handle: str, record: Record | None) -> LoadedModule | None:
        is_named = handle in self._settings.programs
        if is_named and record and record.kind != "named" and self._is_loading(handle):
            advice = "POST /v2/repository/models/{handle}/load goes back to the file"
            log(f"The state directory overrides a program named at start; {advice}", logging.WARNING, handle=handle)
        if record is None or record.kind == "deleted" or (record.kind == "named" and not is_named):
            return None

        def load() -> LoadedModule:
            folder = self._store.files_of(record)
            record.require_intact(folder)
            return self._loader.load(record.source(folder))

        return await self._loader.in_thread(load)

    def _record_failure(self, handle: str, stamp: Stamp, error: torchless.Error | OSError) -> None:
        before = self.status(handle)
        self._unload_later(self._apply(handle, stamp, None, None))
        if isinstance(error, OSError):
            reason = error.strerror or ""
            is_transient = error.errno in _TRANSIENT_ERRNOS
        else:
            reason = str(error)
            is_transient = error.code == "OutOfResources" or is_out_of_memory(error)
        if is_transient:
            delay_s = min(2 * before.retry_delay_s, _LONGEST_RETRY_S) or _FIRST_RETRY_S
            status = Status(State.RETRYING, reason=reason, retry_at=self._clock() + delay_s, retry_delay_s=delay_s)
        else:
            status = Status(State.FAILED, reason=reason)
        self.handles[handle] = status
        log("A module could not be loaded", logging.ERROR, handle=handle, reason=error)

    def _apply(
        self, handle: str, stamp: Stamp, record: Record | None, loaded: LoadedModule | None
    ) -> LoadedModule | None:
        """Swaps the module in, and notes which record it came from. Returns the old module."""
        if stamp is None:
            self._stamps.pop(handle, None)
        else:
            self._stamps[handle] = stamp
        if loaded and record and record.kind == "stored" and self._settings.workers == 1:
            loaded.claim_state = _Claim(self._store, record)
        return self._swap(handle, loaded, generated=bool(record and record.generated))

    def _unload_later(self, loaded: LoadedModule | None) -> None:
        if loaded:
            task = asyncio.create_task(loaded.unload())
            self._unload_tasks.add(task)
            task.add_done_callback(self._unload_tasks.discard)

    def _lock(self, handle: str) -> asyncio.Lock:
        return self._locks.setdefault(handle, asyncio.Lock())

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
        """Thread-safe, since a call of an interpreted method claims from its own thread."""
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
