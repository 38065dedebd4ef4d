"""`Tasks`, through which routes and handlers use a module's task."""

from typing import TypeVar

import torchless
from torchless_service._host.metrics import Metrics
from torchless_service._inference.infer import Inference
from torchless_service._inference.scheduler import Scheduler
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.registry import Registry

_Task = TypeVar("_Task")


def task_of(loaded: LoadedModule, kind: type[_Task], name: str) -> _Task:
    """The module's task of that name. Raises InvalidArgumentError, with the reason, if it has none."""
    task = loaded.tasks.get(name)
    if isinstance(task, kind):
        return task
    if loaded.tasks:
        reason = f"its task is {', '.join(loaded.tasks)}"
    else:
        reason = "; ".join(loaded.warnings) or "it was loaded without assets, such as tokenizer.json and config.json"
    raise torchless.InvalidArgumentError(f"this model cannot {name}: {reason}", "NotSupported")


class Tasks:
    """Used only on the event loop."""

    def __init__(self, registry: Registry, scheduler: Scheduler, inference: Inference, metrics: Metrics) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._inference = inference
        self._metrics = metrics
