"""From a program's files to a module that is ready for calls."""

import functools
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_thread

import torchless
from torchless_service._errors import BusyError
from torchless_service._host.logs import log
from torchless_service._host.metrics import Metrics
from torchless_service._host.settings import MB, Settings, Source
from torchless_service._models.contents import contents_of
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.memory.account import Account
from torchless_service._models.memory.budget import Budget

_Result = TypeVar("_Result")

NEEDS_ONE_WORKER = "it lives in one process, and this server has several; use a server with --workers 1"


class Loader:
    """Loads programs. It owns the compiler's process and the memory budget."""

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        attach_tasks: Callable[[LoadedModule, Source], None],
        samples_of: Callable[[Source, Callable[[], torchless.Module]], dict[str, list[torchless.Bundle]] | None],
    ) -> None:
        """The last two come from the layer of tasks, which is above this one."""
        self._samples_of = samples_of
        self._attach_tasks = attach_tasks
        self._settings = settings
        self._metrics = metrics
        self._compiler = torchless.Compiler(settings.load_timeout_s)
        self.budget = Budget(settings)
        self._threads = CapacityLimiter(40)
        self._closed = False

    async def in_thread(self, work: Callable[[], _Result]) -> _Result:
        """Does slow work on files. It has threads of its own, so it cannot take those that other requests need."""
        try:
            return await to_thread.run_sync(work, limiter=self._threads)
        except torchless.InvalidStateError as error:
            if self._closed:
                raise BusyError("the server is shutting down") from error
            raise

    def load(self, source: Source) -> LoadedModule:
        start = time.perf_counter()
        settings = self._settings
        options = settings.with_defaults(source.options)
        contents = contents_of(source) if settings.watch else None
        self.budget.make_room_to_load([source.path, *source.data])
        load = functools.partial(
            torchless.load,
            source.path,
            source.data,
            options.model_name,
            methods=options.methods,
            threads=settings.threads,
            min_similarity=settings.min_similarity,
            max_bytes=int(settings.max_memory_mb * MB),
            compiler=self._compiler,
            plugins=settings.plugins,
        )
        samples = None if options.precision == "float32" else self._samples_of(source, load)
        module = load(providers=settings.providers, precision=str(options.precision), samples=samples)
        with ExitStack() as on_failure:
            on_failure.callback(module.close)
            memory = Account(self.budget, module)
            on_failure.callback(memory.close)
            loaded = LoadedModule(module, memory, options, _warm_up(module, memory, source, must_pass=options.verify))
            loaded.program.contents = contents
            self._attach_tasks(loaded, source)
            self._limit_state(loaded)
            on_failure.pop_all()
        self._metrics.load_seconds.observe(time.perf_counter() - start)
        return loaded

    def _limit_state(self, loaded: LoadedModule) -> None:
        # Conversations have caches of their own, so a module that generates is used as a stateless one is.
        generates = "generate" in loaded.tasks
        if generates:
            loaded.memory.weights.sleeps_with_state = True
        if self._settings.workers > 1:
            if loaded.stateful and not generates:
                raise torchless.LoadError(f"the program has state; {NEEDS_ONE_WORKER}", "NotSupported")
            loaded.claim_state = _refuse_state

    def close(self) -> None:
        self._closed = True
        self._compiler.close()
        self.budget.close()


def _warm_up(module: torchless.Module, memory: Account, source: Source, must_pass: bool) -> dict[str, Any]:
    """Runs every method once, and returns the report of `verify`."""
    report = memory.run(module.verify)
    for result in report["results"]:
        if result["status"] != "failed":
            continue
        reason = f"{result['method']} failed on {result['source']} inputs: {result['error']}"
        if must_pass and result["source"] != "ones":  # ones may be invalid inputs
            raise torchless.LoadError(reason, "VerificationFailed")
        log("The warm-up failed", logging.WARNING, file=source.path.name, reason=reason)
    return report


def _refuse_state() -> None:
    raise torchless.InvalidStateError(f"the method uses state; {NEEDS_ONE_WORKER}", "NotSupported")
