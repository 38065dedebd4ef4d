"""Work that the server repeats for as long as it runs."""

import asyncio
import inspect
import logging
from collections.abc import Callable

from torchless_service._host.logs import log

_INTERVAL_S = 1.0


async def repeat(**chores: Callable[[], object]) -> None:
    """Runs each chore once a second until it is cancelled. A chore may return an awaitable.

    One that fails stops neither the others nor its own next turn. The log says when it began to fail, and when it
    worked again.
    """
    failing: set[str] = set()
    while True:
        for name, chore in chores.items():
            try:
                outcome = chore()
                if inspect.isawaitable(outcome):
                    await outcome
            except Exception as error:
                if name not in failing:
                    bug = None if isinstance(error, OSError) else error
                    log("Upkeep failed, and will be tried again", logging.ERROR, bug, chore=name, reason=str(error))
                failing.add(name)
            else:
                if name in failing:
                    log("Upkeep works again", chore=name)
                failing.discard(name)
        await asyncio.sleep(_INTERVAL_S)
