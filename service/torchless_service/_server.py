"""What a running server has, apart from HTTP."""

import asyncio
import logging
from collections.abc import Callable

from anyio import CapacityLimiter, to_thread

import torchless
from torchless_service._registry import Entry, Registry
from torchless_service._runs import Runs
from torchless_service._settings import Settings, Source
from torchless_service._wire.values import spelled

_log = logging.getLogger("uvicorn.error")
_SWEEP_INTERVAL_S = 5.0


class Server:
    """Made and closed on the event loop. It owns the compiler's process."""

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self.settings = settings
        self.registry, self.runs = Registry(clock), Runs(settings.max_runs, clock)
        self.registry.starting.update(settings.programs)
        self.slow_threads = CapacityLimiter(settings.max_runs + 8)
        """For loading and stepping, so that neither can take the threads that calls need."""
        self._compiler = torchless.Compiler()

    async def load(self, source: Source) -> Entry:
        def load() -> Entry:
            module = torchless.load(
                source.path,
                source.data,
                source.model_name,
                methods=source.methods,
                providers=self.settings.providers,
                threads=self.settings.threads,
                compiler=self._compiler,
            )
            warm_up = module.verify()
            failures = [result for result in warm_up["results"] if result["status"] == "failed"]
            for failure in failures:
                reason = f"{failure['method']} failed on {failure['source']} inputs: {failure['error']}"
                if (source.verify or self.settings.verify) and failure["source"] != "ones":  # ones may be invalid
                    raise torchless.LoadError(reason, "VerificationFailed")
                _log.warning("Warming up %r: %r", source.path.name, reason)
            return Entry(module, spelled(warm_up))

        return await to_thread.run_sync(load, limiter=self.slow_threads)

    async def run_in_background(self, on_failure: Callable[[str], None]) -> None:
        """Loads the programs named at start, then drops whatever goes idle, until it is cancelled."""
        for handle, source in self.settings.programs.items():
            try:
                entry = await self.load(source)
            except torchless.Error as error:
                on_failure(f"{source.path}: {error}")
                return
            if handle in self.registry.starting:  # or else a PUT has taken the handle meanwhile
                await self.registry.put(handle, entry)
                _log.info("Loaded %r as /v1/modules/%s", source.path.name, handle)
            del entry  # this frame lives as long as the server, and must not keep a module in memory
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL_S)
            self.sweep()

    def sweep(self) -> None:
        self.registry.drop_idle_clones(self.settings.idle_timeout_s)
        self.runs.drop_stale(self.settings.idle_timeout_s, set(self.registry.entries.values()))

    def close(self) -> None:
        self._compiler.close()
