"""What a running server has, apart from its transports."""

import asyncio
import logging
from collections.abc import Callable

from torchless_service._errors import BusyError
from torchless_service._host import upkeep
from torchless_service._host.access import Access
from torchless_service._host.logs import log
from torchless_service._host.metrics import Metrics
from torchless_service._host.observer import Observer
from torchless_service._host.series import Series
from torchless_service._host.settings import MB, Settings
from torchless_service._inference.bodies import BodyTracker
from torchless_service._inference.infer import Inference
from torchless_service._inference.queues import Queue, Share
from torchless_service._inference.runs import Runs
from torchless_service._inference.scheduler import Scheduler
from torchless_service._models.changes import Changes
from torchless_service._models.loader import Loader
from torchless_service._models.memory.report import report_memory
from torchless_service._models.memory_store import MemoryStore
from torchless_service._models.registry import Registry
from torchless_service._models.reloading import Reloads
from torchless_service._models.store import Store
from torchless_service._models.watching import Watcher
from torchless_service._tasks.detection import attach_tasks
from torchless_service._tasks.generation.generating import Generation
from torchless_service._tasks.handlers.plugins import handlers_of
from torchless_service._tasks.handlers.serving import Handlers
from torchless_service._tasks.samples import samples_of
from torchless_service._tasks.tasks import Tasks


class Server:
    """Made, used and closed on the event loop."""

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self.settings = settings
        self.metrics = Metrics()
        store = Store(settings.state_dir) if settings.state_dir else MemoryStore()
        self.loader = Loader(settings, self.metrics, attach_tasks, samples_of)
        self.registry = Registry(settings, self.loader, clock, store)
        self.changes = Changes(settings, self.loader, self.registry)
        self.reloads = Reloads(settings, self.registry, self.changes)
        self.watcher = Watcher(settings, self.loader, self.registry, self.reloads, clock)
        self.access = Access(settings)
        self.bodies = BodyTracker(settings.stall_timeout_s, settings.max_body_mb * MB, self.loader.budget.nbytes)
        self.observer = Observer(settings, self.metrics)
        self.scheduler = Scheduler(settings.max_queue, settings.call_timeout_s)
        self.inference = Inference(self.registry, self.scheduler, self.metrics)
        self.tasks = Tasks(self.scheduler, self.inference)
        functions = handlers_of(settings.plugins)
        self.handlers = Handlers(functions, self.scheduler, self.inference, self.tasks)
        self.generation = Generation(self.scheduler, self.inference, self.metrics)
        self.runs = Runs(settings.max_runs, clock)
        self.utility_queue = Queue(Share(threads=8), concurrency=8)
        """For work that is no one program's, such as parsing a body that names its model."""
        self.draining = False
        for path, reason in settings.passed_over.items():
            log("Passed over", logging.WARNING, path=str(path), reason=reason)

    async def run_upkeep(self) -> None:
        """Follows the other processes and the repositories, and drops what has gone idle, until it is cancelled."""
        async with asyncio.TaskGroup() as chores:
            chores.create_task(upkeep.repeat(sweep=self.sweep, refresh=lambda: self.registry.refresh(timeout_s=0)))
            if self.settings.watch:  # on its own, since it waits for its loads
                chores.create_task(upkeep.repeat(watch=self.watcher.look))

    def why_unready(self) -> str | None:
        """It is ready from when what was named or stored at start has loaded, until a shutdown begins."""
        if self.draining:
            return "shutting down"
        starting = self.registry.starting()
        return f"programs still loading: {len(starting)}" if starting else None

    def require_ready(self) -> None:
        if reason := self.why_unready():
            raise BusyError(reason, "InvalidState")

    def sweep(self) -> None:
        """Drops idle clones, stale runs and the metrics of what has been unloaded, and updates the gauges."""
        registry = self.registry
        registry.clones.drop_idle()
        modules = [loaded for _, loaded in registry.modules()]
        self.runs.drop_stale(self.settings.idle_timeout_s, set(modules))
        self.metrics.set_gauges(len(registry.main_modules()), len(registry.clones.modules), self.scheduler.queued)
        versions = registry.versions()
        self.metrics.keep_only({Series(handle, str(number), each.origin.id) for handle, number, each in versions})
        accounts = [(loaded.program.series, loaded.memory) for loaded in modules]
        report_memory(self.metrics.budget, self.loader.budget, accounts)

    def close(self) -> None:
        """Stops the calls and loads that are still running."""
        self.scheduler.close()
        self.loader.close()
