"""A module as the server holds it."""

import asyncio
import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from anyio import to_thread

import torchless
from torchless_service._host.series import UNNAMED, Series
from torchless_service._host.settings import LoadOptions
from torchless_service._models.memory.account import Account


@dataclass(eq=False)
class Program:
    """What a loaded module has in common with its clones."""

    version: int = 1
    series: Series = UNNAMED
    """What its calls count under in the metrics."""
    labels: Sequence[str] = ()
    """For a classifier, the name of each class."""
    contents: str | None = None
    """Under `--watch`, a digest of all the files that it was loaded from."""


class LoadedModule:
    """A request uses it in a `with` on the event loop, which keeps it open even if its handle is deleted meanwhile."""

    def __init__(
        self, module: torchless.Module, memory: Account, options: LoadOptions, warm_up: dict[str, Any] | None
    ) -> None:
        """`warm_up` is the report of `verify` at the load. A clone has none."""
        self.module = module
        self.memory = memory
        self.options = options
        self.warm_up = warm_up
        self.is_clone = warm_up is None
        self.program = Program()
        self.format = module.format
        self.digest = module.digest
        self.methods = {name: module.method_meta(name) for name in module.method_names}
        self.tasks: dict[str, object] = {}
        """By name. The layer of tasks makes them, and alone knows what they are."""
        self.warnings: list[str] = []
        """Why the module lacks a task that its assets suggest."""
        self.loaded_at = time.time()
        self.claim_state: Callable[[], None] = lambda: None
        """Raises InvalidStateError if the module's state may not be used in this process."""
        self.active_requests = 0
        self.last_used = 0.0
        self._drained: asyncio.Event | None = None

    def __enter__(self) -> Self:
        self.active_requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.active_requests -= 1
        if self._drained and not self.active_requests:
            self._drained.set()

    @property
    def stateful(self) -> bool:
        return any(meta["stateful"] for meta in self.methods.values())

    @property
    def max_batch(self) -> int:
        return self.options.max_batch or 1

    def meta(self, method: str) -> torchless.MethodMeta:
        if method not in self.methods:
            raise torchless.NotFoundError(f"no method {method[:80]!r}; the program has {list(self.methods)}")
        return self.methods[method]

    def run(
        self,
        method: str,
        *inputs: torchless.Value,
        stop: torchless.Stop | None = None,
        check: Callable[[list[torchless.Value]], object] | None = None,
    ) -> list[torchless.Value]:
        """`Module.run`, under the memory budget. The server runs methods only through this and `run_batch`."""
        return self.memory.run(lambda: self.module.run(method, *inputs, stop=stop, check=check), stop)

    def run_batch(
        self, method: str, calls: Sequence[Sequence[torchless.Value]], stop: torchless.Stop | None = None
    ) -> list[list[torchless.Value] | torchless.Error]:
        with self.memory.awake(stop):
            outcomes = self.module.run_batch(method, calls, max_rows=self.max_batch, stop=stop)
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, torchless.Error) and torchless.Arena.requested_bytes(outcome):
                try:
                    outcomes[index] = self.run(method, *calls[index], stop=stop)
                except torchless.Error as error:
                    outcomes[index] = error
        return outcomes

    def clone(self) -> "LoadedModule":
        clone = LoadedModule(*self.memory.clone(), self.options, warm_up=None)
        clone.program = self.program
        clone.tasks = self.tasks
        clone.warnings = self.warnings
        return clone

    async def unload(self) -> None:
        """Waits for the requests that are using the module, then frees its memory."""
        if self.active_requests:
            self._drained = asyncio.Event()
            await self._drained.wait()
        await to_thread.run_sync(self._free)

    def close(self) -> None:
        self.memory.close()
        self.module.close()

    def _free(self) -> None:
        self.close()
        if not self.is_clone:
            gc.collect()
            self.memory.budget.give_back()
