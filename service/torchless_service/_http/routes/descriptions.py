"""What the native API says of a module."""

from typing import Any

from torchless_service._models.loaded import LoadedModule
from torchless_service._models.registry import Registry
from torchless_service._wire.values import json_safe


def describe(registry: Registry, handle: str, loaded: LoadedModule) -> dict[str, Any]:
    """`loaded` is one of the handle's versions, or its clone."""
    versions = registry.handles.get(handle)
    return {
        "handle": handle,
        "version": loaded.program.version,
        "versions": versions.numbers() if versions else [loaded.program.version],
        "traffic": traffic_of(registry, handle),
        "digest": loaded.digest,
        "format": loaded.format,
        "methods": list(loaded.methods),
        "tasks": list(loaded.tasks),
        "warnings": loaded.warnings,
        "stateful": loaded.stateful,
        "max_batch": loaded.max_batch,
        "label": loaded.program.series.module,
        "memory": loaded.memory.describe(),
        "warm_up": json_safe(loaded.warm_up),
    }


def traffic_of(registry: Registry, handle: str) -> dict[str, float]:
    versions = registry.handles.get(handle)
    return {str(number): share for number, share in versions.traffic.items()} if versions else {}
