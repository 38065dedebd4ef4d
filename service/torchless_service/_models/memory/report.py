"""What the metrics say of the modules' memory."""

from collections import Counter
from collections.abc import Iterable

from torchless_service._host.memory_metrics import MemoryMetrics
from torchless_service._host.series import Series
from torchless_service._models.memory.account import Account
from torchless_service._models.memory.budget import Budget


def report_memory(metrics: MemoryMetrics, budget: Budget, accounts: Iterable[tuple[Series, Account]]) -> None:
    """Each account comes with its module's series. Weights count once for a series, however many clones share them."""
    module_bytes = Counter[Series]()
    counted = set()
    asleep = 0
    for series, account in accounts:
        weights = account.weights
        module_bytes[series] += account.state_bytes + account.reserved_bytes
        if not weights.is_awake:
            asleep += 1
        elif (series, weights) not in counted:
            counted.add((series, weights))
            module_bytes[series] += weights.nbytes
    metrics.set(budget.nbytes, module_bytes, asleep, budget.wakes)
