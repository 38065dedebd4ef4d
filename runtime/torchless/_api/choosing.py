"""`precision="auto"`: the fastest provider and precision that pass the guard, chosen once for a kind of processor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from torchless._core.errors import Error, InvalidArgumentError, LoadError
from torchless._core.machine import CPU, OPENVINO, TENSORRT, available_providers, short_name
from torchless._engine import cache
from torchless._engine.executable import Executable
from torchless._engine.jobs import JobRunner, TimeMethods
from torchless._engine.samples import Samples
from torchless._engine.target import Provider, Target

_CHOICE = "choice.json"
_WORTHWHILE = 1.1
"""A setting must be this much faster than a plainer one to be worth having."""


class Setting(NamedTuple):
    providers: Sequence[Provider]
    precision: str

    @property
    def provider(self) -> str:
        first = self.providers[0]
        return short_name(first if isinstance(first, str) else first[0])


class Attempt(msgspec.Struct, omit_defaults=True):
    provider: str
    precision: str
    seconds: float | None = None
    """Of one call of each method."""
    similarity: float | None = None
    refused: str | None = None


class Choice(msgspec.Struct):
    provider: str
    precision: str
    tried: list[Attempt]


def settings_for(providers: Sequence[Provider] | None) -> list[Setting]:
    """The plainest come first. Without `providers`, each that is installed is tried."""
    given = [providers] if isinstance(providers, str) else providers
    others = [given] if given else [[name] for name in available_providers()]
    others = [each for each in others if Setting(each, "").provider != short_name(CPU)]
    return list(_settings(others))


def choose(
    settings: Sequence[Setting],
    opened: Callable[[Setting], tuple[Executable, Target]],
    key: str,
    samples: Samples,
    jobs: JobRunner,
) -> tuple[Executable, dict[str, Any]]:
    """Returns the chosen program, and the report of what was tried. `key` names the choice in the cache."""
    for entry in cache.places_for(key):
        with suppress(OSError, msgspec.DecodeError):
            return _opened_as(entry, settings, opened)

    is_lasting = True
    attempts = []
    for setting in settings:
        attempt = Attempt(setting.provider, setting.precision)
        attempts.append(attempt)
        try:
            _measure(attempt, *opened(setting), samples, jobs)
        except Error as error:
            if setting is settings[0]:
                raise
            attempt.refused = str(error)[:500]
            is_lasting &= error.code != "OutOfResources" and not error.is_temporary
    best = _fastest(attempts)
    choice = Choice(best.provider, best.precision, attempts)
    if not is_lasting:
        return opened(settings[attempts.index(best)])[0], msgspec.to_builtins(choice)
    cache.discard(entry)  # it may be there, and damaged
    with suppress(OSError):
        cache.fill(entry, lambda draft: (draft / _CHOICE).write_bytes(msgspec.json.encode(choice)))
    return _opened_as(entry, settings, opened)  # another process may have been first, and all are to agree


def _settings(others: Sequence[Sequence[Provider]]) -> Iterator[Setting]:
    yield Setting([CPU], "float32")
    for providers in others:
        yield Setting(providers, "float32")
    for providers in others:
        if Setting(providers, "").provider in map(short_name, (OPENVINO, TENSORRT)):
            yield Setting(providers, "bf16")
    yield Setting([CPU], "int8")


def _opened_as(
    entry: Path, settings: Sequence[Setting], opened: Callable[[Setting], tuple[Executable, Target]]
) -> tuple[Executable, dict[str, Any]]:
    choice = msgspec.json.decode((entry / _CHOICE).read_bytes(), type=Choice)
    with suppress(OSError):
        entry.touch()  # so that it is evicted no sooner than the program that it chose
    chosen = (each for each in settings if (each.provider, each.precision) == (choice.provider, choice.precision))
    return opened(next(chosen, settings[0]))[0], msgspec.to_builtins(choice)


def _measure(attempt: Attempt, executable: Executable, target: Target, samples: Samples, jobs: JobRunner) -> None:
    methods = executable.manifest.methods.values()
    deviations = [method.deviation for method in methods if method.deviation and method.deviation.num_samples]
    graphs = [method.graph for method in methods if method.graph.file]
    if attempt.precision != "float32" and not deviations:
        raise LoadError(f"no layer suits {attempt.precision}")
    if graphs and all(graph.declined for graph in graphs):
        raise LoadError(str(graphs[0].declined))
    if deviations:
        attempt.similarity = min(deviation.weakest_measure()[1] for deviation in deviations)
    attempt.seconds = jobs.run(TimeMethods(executable.folder, target, samples))
    if attempt.seconds is None and (attempt.provider, attempt.precision) != (short_name(CPU), "float32"):
        raise InvalidArgumentError("it cannot be timed, for want of a graph or of inputs; give it samples")


def _fastest(attempts: Sequence[Attempt]) -> Attempt:
    best = attempts[0]
    for attempt in attempts:
        if attempt.seconds and best.seconds and attempt.seconds * _WORTHWHILE < best.seconds:
            best = attempt
    return best
