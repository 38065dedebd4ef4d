"""What the metrics say of the modules' memory."""

from collections import Counter
from collections.abc import Iterable

from torchless_service._host.memory_metrics import MemoryMetrics
from torchless_service._models.memory.account import Account
from torchless_service._models.memory.budget import Budget


def report_memory(metrics: MemoryMetrics, budget: Budget, accounts: Iterable[tuple[str, Account]]) -> None:
    """Each account comes with its module's label. Weights count once for a label, however many clones share them."""
    module_bytes = Counter[str]()
    counted = set()
    asleep = 0
    for label, account in accounts:
        weights = account.weights
        module_bytes[label] += account.state_bytes + account.reserved_bytes
        if not weights.is_awake:
            asleep += 1
        elif (label, weights) not in counted:
            counted.add((label, weights))
            module_bytes[label] += weights.nbytes
    metrics.set(budget.nbytes, module_bytes, asleep, budget.wakes)
