"""What a running server has, apart from its transports."""

import logging
from collections.abc import Callable

from torchless_service._host import upkeep
from torchless_service._host.logs import log
from torchless_service._host.metrics import Metrics
from torchless_service._host.settings import Settings
from torchless_service._inference.infer import Inference
from torchless_service._inference.queues import Queue, Share
from torchless_service._inference.runs import Runs
from torchless_service._inference.scheduler import Scheduler
from torchless_service._models.durable import DurableRegistry
from torchless_service._models.loader import Loader
from torchless_service._models.memory.report import report_memory
from torchless_service._models.registry import Registry
from torchless_service._models.store import Store
from torchless_service._tasks.detection import attach_tasks
from torchless_service._tasks.generation.generating import Generation
from torchless_service._tasks.handlers.plugins import handlers_of
from torchless_service._tasks.handlers.serving import Handlers
from torchless_service._tasks.tasks import Tasks


class Server:
    """Made, used and closed on the event loop."""

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self.settings = settings
        self.metrics = Metrics()
        store = Store(settings.state_dir) if settings.state_dir else None
        self.loader = Loader(settings, self.metrics, attach_tasks)
        if store:
            self.registry: Registry = DurableRegistry(settings, self.loader, clock, store)
        else:
            self.registry = Registry(settings, self.loader, clock)
        self.scheduler = Scheduler(settings.max_queue, settings.call_timeout_s)
        self.inference = Inference(self.registry, self.scheduler, self.metrics)
        self.tasks = Tasks(self.registry, self.scheduler, self.inference, self.metrics)
        functions = handlers_of(settings.plugins)
        self.handlers = Handlers(functions, self.scheduler, self.inference, self.tasks, self.metrics)
        self.generation = Generation(self.registry, self.scheduler, self.inference, self.metrics)
        self.runs = Runs(settings.max_runs, clock)
        self.utility_queue = Queue(Share(threads=8), concurrency=8)
        """For work that is no one program's, such as parsing a body that names its model."""
        self.draining = False
        for path, reason in settings.passed_over.items():
            log("Passed over", logging.WARNING, path=str(path), reason=reason)

    async def run_upkeep(self) -> None:
        """Follows the other processes' changes and drops what has gone idle, until it is cancelled."""
        await upkeep.repeat(sweep=self.sweep, refresh=lambda: self.registry.refresh(timeout_s=0))

    def sweep(self) -> None:
        """Drops idle clones and stale runs, and updates the gauges."""
        self.registry.drop_idle_clones()
        modules = self.registry.modules()
        self.runs.drop_stale(self.settings.idle_timeout_s, set(modules.values()))
        clones = self.registry.count_clones()
        self.metrics.set_gauges(len(modules) - clones, clones, self.scheduler.queued)
        accounts = [(loaded.label, loaded.memory) for loaded in modules.values()]
        report_memory(self.metrics.budget, self.loader.budget, accounts)

    def close(self) -> None:
        """Stops the calls and loads that are still running."""
        self.scheduler.close()
        self.loader.close()
