"""What a running server has, apart from HTTP."""

import asyncio
import logging
from collections.abc import Callable

from torchless_service._host.logs import log
from torchless_service._host.metrics import Metrics
from torchless_service._host.settings import Settings
from torchless_service._inference.runs import Runs
from torchless_service._inference.scheduler import Lane, Scheduler
from torchless_service._models.durable import DurableRegistry
from torchless_service._models.loader import Loader
from torchless_service._models.registry import Registry
from torchless_service._models.store import Store

_UPKEEP_INTERVAL_S = 1.0


class Server:
    """Made, used and closed on the event loop."""

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self.settings, self.metrics = settings, Metrics()
        store = Store(settings.state_dir) if settings.state_dir else None
        self.loader = loader = Loader(settings, self.metrics)
        self.registry = DurableRegistry(settings, loader, clock, store) if store else Registry(settings, loader, clock)
        self.runs = Runs(settings.max_runs, clock)
        self.scheduler = Scheduler(settings.max_queue, settings.call_timeout_s)
        self.slow_lane = Lane(8)
        """For stepping and verifying, which thus cannot take all the threads that calls need."""
        self.draining = False

    async def keep_up(self) -> None:
        """Follows the other processes and drops what has gone idle, until it is cancelled."""
        while True:
            self.sweep()
            await asyncio.sleep(_UPKEEP_INTERVAL_S)
            try:
                await self.registry.refresh(patience_s=0)
            except OSError as error:
                log("The state directory cannot be read", logging.ERROR, reason=error)

    def sweep(self) -> None:
        self.registry.drop_idle_clones()
        self.runs.drop_stale(self.settings.idle_timeout_s, set(self.registry.entries.values()))
        clones = self.registry.count_clones()
        self.metrics.set_levels(len(self.registry.entries) - clones, clones, self.scheduler.queued)

    def close(self) -> None:
        """Stops the calls and loads that are still running."""
        self.scheduler.close()
        self.loader.close()
