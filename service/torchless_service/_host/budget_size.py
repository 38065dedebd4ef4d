"""How large the memory budget is."""

import torchless
from torchless_service._host.settings import MB, Settings

_DEFAULT_SHARE = 0.8  # the rest is for the compiler's processes, and for what the estimates miss


def budget_bytes(settings: Settings) -> int:
    """One worker's part. Every worker loads every handle and gets the same mix of calls, so the parts are equal."""
    chosen = settings.memory_budget_mb
    in_all = _DEFAULT_SHARE * torchless.available_memory() if chosen is None else chosen * MB
    return int(in_all / settings.workers)
