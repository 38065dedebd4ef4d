"""Which task a module has. It follows from the assets and the signature, unless the load names one."""

import logging
from collections.abc import Callable

from torchless_service._host.assets import AssetError, Assets
from torchless_service._host.logs import log
from torchless_service._host.settings import Source
from torchless_service._models.loaded import LoadedModule

_BUILDERS: dict[str, Callable[[LoadedModule, Assets], object]] = {}


def attach_tasks(loaded: LoadedModule, source: Source) -> None:
    """Fills in the module's `tasks`, or its `warnings`. It runs on the thread that loads."""
    assets = source.find_assets()
    name = loaded.options.task
    try:
        name = name or _task_of(loaded, assets)
        if name in _BUILDERS:
            loaded.tasks[name] = _BUILDERS[name](loaded, assets)
    except AssetError as error:
        loaded.warnings.append(f"the module has no task{f' {name}' if name else ''}: {error}")
        log("The module serves tensors only", logging.WARNING, file=source.path.name, task=name, reason=str(error))


def _task_of(loaded: LoadedModule, assets: Assets) -> str | None:
    return None
