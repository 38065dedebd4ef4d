"""From a program's files to an entry that is ready for calls."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from anyio import CapacityLimiter, to_thread

import torchless
from torchless_service._errors import BusyError
from torchless_service._host.logs import log
from torchless_service._host.metrics import Metrics
from torchless_service._host.settings import MB, Settings, Source
from torchless_service._models.loaded import Entry
from torchless_service._wire.values import spelled

_Result = TypeVar("_Result")

ONE_WORKER = "it lives in one process, and this server has several; use a server with --workers 1"


class Loader:
    """It owns the compiler's process."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._compiler = torchless.Compiler(settings.load_timeout_s)
        self._threads = CapacityLimiter(40)
        self._closed = False

    async def in_thread(self, work: Callable[[], _Result]) -> _Result:
        """For slow work on files, so that it cannot take the threads that other requests need."""
        try:
            return await to_thread.run_sync(work, limiter=self._threads)
        except torchless.InvalidStateError as error:
            if self._closed:
                raise BusyError("the server is shutting down") from error
            raise

    def load(self, source: Source) -> Entry:
        settings, start = self._settings, time.perf_counter()
        module = torchless.load(
            source.path,
            source.data,
            source.model_name,
            methods=source.methods,
            providers=settings.providers,
            threads=settings.threads,
            precision=source.precision or settings.precision,
            min_similarity=settings.min_similarity,
            max_bytes=int(settings.max_memory_mb * MB),
            compiler=self._compiler,
        )
        warm_up = module.verify()
        for failure in (result for result in warm_up["results"] if result["status"] == "failed"):
            reason = f"{failure['method']} failed on {failure['source']} inputs: {failure['error']}"
            if (source.verify or settings.verify) and failure["source"] != "ones":  # ones may be invalid
                raise torchless.LoadError(reason, "VerificationFailed")
            log("The warm-up failed", logging.WARNING, file=source.path.name, reason=reason)
        entry = Entry(module, spelled(warm_up), source.max_batch or settings.max_batch)
        if settings.workers > 1:
            if entry.stateful:
                raise torchless.LoadError(f"the program has state; {ONE_WORKER}", "NotSupported")
            entry.claim_state = _refuse_state
        self._metrics.load_seconds.observe(time.perf_counter() - start)
        return entry

    def close(self) -> None:
        self._closed = True
        self._compiler.close()


def _refuse_state() -> None:
    raise torchless.InvalidStateError(f"the method uses state; {ONE_WORKER}", "NotSupported")
