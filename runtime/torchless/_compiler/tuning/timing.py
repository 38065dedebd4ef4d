"""Times a finished program on its samples, so that `auto` can compare one setting with another."""

import time

from torchless._compiler.checking.running import Subject
from torchless._compiler.tuning.trials import Trial
from torchless._core.manifest import Manifest
from torchless._engine.jobs import TimeMethods
from torchless._engine.runner import start_state

_MIN_ROUNDS = 3
_SECONDS = 0.5
_MAX_CALLS = 3


def time_methods(job: TimeMethods) -> float | None:
    """The seconds of one call of each method that has a graph and takes some inputs, or None if there is none.

    Each call counts at its best, since other work on the machine can only slow it.
    """
    manifest = Manifest.read(job.folder)
    total = None
    for name, method in manifest.methods.items():
        if method.graph.file is None:
            continue
        subject = Subject(method.as_whole().signature, job.folder, manifest.state, job.target)
        runner = subject.runner(method.graph)
        calls = Trial(subject, runner, method.bundled, job.samples.get(name, ())[:_MAX_CALLS]).calls[:_MAX_CALLS]
        rounds: list[list[float]] = []
        deadline = time.monotonic() + _SECONDS
        while calls and (len(rounds) < _MIN_ROUNDS or time.monotonic() < deadline):
            state = start_state(manifest.state, job.folder, [runner.graph]) if runner.graph.state else []
            rounds.append([])
            for inputs in calls:
                start = time.perf_counter()
                runner.run(inputs, state)
                rounds[-1].append(time.perf_counter() - start)
        if calls:
            total = (total or 0.0) + sum(map(min, zip(*rounds, strict=True))) / len(calls)
    return total
