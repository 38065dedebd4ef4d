"""Runs work in a child process, so that a crash or a hang is the outcome of one item."""

import ctypes
import faulthandler
import multiprocessing
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_LIMITS_S = {signal.ITIMER_PROF: 15, signal.ITIMER_REAL: 300}
"""For one item, on the CPU and by the clock. The signal that each timer sends ends the process."""
_M_PERTURB = -6


@dataclass(frozen=True)
class Died:
    cause: str


def isolated(function: Callable, items: Sequence, start_method: str = "forkserver") -> list:
    """`function(item)` for each item, or `Died`. One child serves until it dies, and then another takes over."""
    context = multiprocessing.get_context(start_method)
    context.set_forkserver_preload(["torchless._compiler.jobs", "tests.operators.replay"])
    results = []
    while len(results) < len(items):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(function, items[len(results) :], sender), daemon=True)
        child.start()
        sender.close()
        with receiver:
            try:
                while len(results) < len(items):
                    results.append(receiver.recv())
            except EOFError:
                child.join()
                results.append(Died(_cause(child.exitcode)))
        child.join()
    return results


def _serve(function, items, sender):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        # New memory is then never zero, so a kernel that leaves its output unwritten cannot be right by luck.
        ctypes.CDLL(None).mallopt(_M_PERTURB, 0xA5)
    for item in items:
        for timer, seconds in _LIMITS_S.items():
            signal.setitimer(timer, seconds)
        sender.send(function(item))


def _cause(status: int) -> str:
    if -status in (signal.SIGPROF, signal.SIGALRM):
        return "it hung"
    return signal.strsignal(-status) if status < 0 else f"exit status {status}"
