"""Several calls of one method."""

from collections.abc import Callable, Sequence

from torchless._engine.manifest import CompiledMethod
from torchless._errors import Error
from torchless._signature import Value


def run_batch(
    method: CompiledMethod,
    run: Callable[[Sequence[Value]], list[Value]],
    calls: Sequence[Sequence[Value]],
    max_rows: int,
) -> list[list[Value] | Error]:
    outcomes: list[list[Value] | Error] = []
    for inputs in calls:
        try:
            outcomes.append(run(inputs))
        except Error as error:
            outcomes.append(error)
    return outcomes
