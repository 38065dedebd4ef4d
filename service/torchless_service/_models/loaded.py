"""A module as the server holds it."""

import asyncio
import gc
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Self

from anyio import to_thread

import torchless
from torchless_service._host import heap
from torchless_service._inference.scheduler import Lane

_WIDTH = max(4, torchless.available_cpus())


@dataclass
class Served:
    """One method, and what its calls have shown."""

    meta: torchless.MethodMeta
    lane: Lane
    quick: set[Hashable] = field(default_factory=set)
    """The shapes of inputs for which a call costs less than handing it to a thread."""
    answered: int = 0
    failed: int = 0
    runs: int = 0
    seconds: list[float] = field(default_factory=lambda: [0.0] * 4)
    """The total for each stage."""


class Entry:
    """Use it in a `with` on the event loop, which keeps it open even if it is deleted or replaced meanwhile."""

    def __init__(self, module: torchless.Module, warm_up: dict[str, Any] | None, max_batch: int = 1) -> None:
        """A clone has no `warm_up` of its own."""
        self.module, self.warm_up, self.max_batch, self.is_clone = module, warm_up, max_batch, warm_up is None
        self.format = module.format
        self.label = "unnamed"
        """Its name in metrics."""
        self.claim_state: Callable[[], None] = lambda: None
        """Raises InvalidStateError if its state may not be used in this process."""
        self.state_lane = Lane(1)
        metas = {name: module.method_meta(name) for name in module.method_names}
        self.methods = {name: Served(meta, self._lane_for(meta)) for name, meta in metas.items()}
        self.users = 0
        self.last_used = 0.0
        self._drained: asyncio.Event | None = None

    def __enter__(self) -> Self:
        self.users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.users -= 1
        if self._drained and not self.users:
            self._drained.set()

    @property
    def stateful(self) -> bool:
        return any(method.meta["stateful"] for method in self.methods.values())

    def method(self, name: str) -> Served:
        if name not in self.methods:
            raise torchless.NotFoundError(f"no method {name[:80]!r}; the program has {list(self.methods)}")
        return self.methods[name]

    def meta(self, name: str) -> torchless.MethodMeta:
        return self.method(name).meta

    def notice_state(self, name: str) -> None:
        """Only a call may show that a method of a `.ptl` writes to its state."""
        if not (method := self.methods[name]).meta["stateful"] and self.module.method_meta(name)["stateful"]:
            method.meta["stateful"] = True
            method.lane = self.state_lane

    def describe(self, handle: str) -> dict[str, Any]:
        return {
            "handle": handle,
            "format": self.format,
            "methods": list(self.methods),
            "stateful": self.stateful,
            "max_batch": self.max_batch,
            "label": self.label,
            "warm_up": self.warm_up,
        }

    async def retire(self) -> None:
        """Waits for its requests, then frees its memory."""
        if self.users:
            self._drained = asyncio.Event()
            await self._drained.wait()
        await to_thread.run_sync(self._free)

    def _free(self) -> None:
        self.module.close()
        if not self.is_clone:
            gc.collect()
            heap.give_back()

    def _lane_for(self, meta: torchless.MethodMeta) -> Lane:
        if meta["stateful"]:
            return self.state_lane
        # One run at a time, so that the next batch is whatever arrived during it.
        return Lane(1, self.max_batch) if meta["batchable"] and self.max_batch > 1 else Lane(_WIDTH)
