"""Runs variants of a method's graph on sample inputs, and measures how far they lie from float32 on the CPU."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from torchless._compiler.checking import samples
from torchless._compiler.checking.running import NoVerdictError, Series, Subject, shows_anything, watched_state
from torchless._compiler.checking.samples import Inputs
from torchless._compiler.tuning.gaps import Gap, calls_lacking, gap_between, has_lone_score
from torchless._core.dtypes import Array
from torchless._core.errors import Error, InvalidArgumentError, UnsupportedError
from torchless._core.manifest import StoredBundle
from torchless._core.signature import Value
from torchless._engine.inputs import is_varied
from torchless._engine.runner import Runner
from torchless._engine.samples import Sample

_NUM_MADE_UP = 4
_MAX_BUNDLED = 16
_HELD_OUT_EVERY = 4
_LEAST_CORRELATION = 0.3
_MADE_UP_TIMEOUT_S = 60.0
_NO_TIMEOUT_S = 24 * 3600.0


class Trial:
    """A method's samples, with the answers of its float32 `runner`. `calls` is empty if it takes none that we have."""

    def __init__(
        self, subject: Subject, runner: Runner, bundled: Sequence[StoredBundle], supplied: Sequence[Sample]
    ) -> None:
        self._subject = subject
        self._runner = runner
        # Rounding shows in a cache's rows no more than in the next call's outputs.
        self._watched = watched_state(runner.graph, subject.start, largest_cache=0)
        self.calls: list[Inputs] = []
        self._expected: list[list[Array]] = []
        if supplied:
            self.source = "supplied"
            self._take_supplied(supplied)
        elif self._take_bundled(bundled):
            self.source = "bundled"
        else:
            self.source = "made up"
            self._take_made_up()

    def require_measurable(self, precision: str, advice: str) -> None:
        name = self._subject.signature.name
        if not self.calls:
            raise UnsupportedError(f"{name} takes no made-up inputs, so {precision} cannot be measured; {advice}")
        if has_lone_score(self._expected):
            raise UnsupportedError(f"the samples give {name} one number, too few to measure {precision} by; {advice}")

    def gap(self, runner: Runner, *extra: Value, num_calls: int | None = None) -> Gap:
        """How far `runner` is from float32 over the first `num_calls` calls, or all. `extra` is added to each call."""
        series = Series(self._subject, runner, self._watched, _NO_TIMEOUT_S)
        return gap_between([series.call(inputs, *extra) for inputs in self.calls[:num_calls]], self._expected)

    def why_unfit_to_calibrate(self) -> str | None:
        """Ranges that were found on noise say nothing of real inputs, and the guard would not see that on noise."""
        if self.source == "made up":
            return "there are no samples"
        if self.source == "bundled" and any(_is_noise(value) for inputs in self.calls for value in inputs):
            return "there are no samples, and the file's example is noise"
        return None

    @property
    def calibration_calls(self) -> list[Inputs]:
        """One call in four is held out, so that the guard sees inputs which the ranges were not fitted to."""
        count = len(self.calls)
        held_out = range(count - 1, 0, -_HELD_OUT_EVERY)
        return [inputs for index, inputs in enumerate(self.calls) if index not in held_out]

    def calibration_results(self, runner: Runner) -> list[list[Array]]:
        series = Series(self._subject, runner, (), _NO_TIMEOUT_S)
        return [series.call(inputs) for inputs in self.calibration_calls]

    def _take_supplied(self, supplied: Sequence[Sample]) -> None:
        signature = self._subject.signature
        self.calls = [samples.in_order(sample, signature) for sample in supplied]
        series = Series(self._subject, self._runner, self._watched, _NO_TIMEOUT_S)
        try:
            self._expected = [series.call(inputs) for inputs in self.calls]
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"a sample for {signature.name} does not fit: {error}") from error

    def _take_bundled(self, bundled: Sequence[StoredBundle]) -> bool:
        calls = [list(bundle.read(self._subject.folder).inputs) for bundle in bundled[:_MAX_BUNDLED]]
        calls = [inputs for inputs in calls if is_varied(inputs)]
        if len(calls) == 1 and self._runner.graph.updates:
            calls *= 2  # the second call shows what the first has left
        if not calls or not self._take(calls):
            return False
        # An export's example gives a scorer a number or two, which show little of how its scores spread.
        return self._add_calls(samples.shuffled(self._subject.signature, calls[0]))

    def _take_made_up(self) -> None:
        for series in samples.made_up(self._subject.signature):
            if self._take(itertools.islice(series, _NUM_MADE_UP)):
                self._add_calls(series)
                return

    def _add_calls(self, series: Iterator[Inputs]) -> bool:
        """Adds enough calls to show how the method's scores spread. Returns False if the method refuses them."""
        count = calls_lacking(self._expected)
        return not count or self._take([*self.calls, *itertools.islice(series, count)])

    def _take(self, calls: Iterable[Inputs]) -> bool:
        """Makes these the trial's calls, if the method takes them all."""
        calls = list(calls)
        series = Series(self._subject, self._runner, self._watched, _MADE_UP_TIMEOUT_S)
        try:
            expected = [series.call(inputs) for inputs in calls]
        except (Error, NoVerdictError):
            return False
        if not all(map(shows_anything, expected)):
            return False
        self.calls = calls
        self._expected = expected
        return True


def _is_noise(value: Value) -> bool:
    """In a picture or a sound, neighbouring values are alike. Tokens cannot be told so, and count as noise."""
    if not isinstance(value, np.ndarray) or value.size < 2 or value.min() == value.max():
        return False
    if value.dtype.kind in "ibc":
        return value.dtype.kind != "b"
    centered = value.astype(np.float64).ravel() - value.mean(dtype=np.float64)
    return not centered[1:] @ centered[:-1] > _LEAST_CORRELATION * (centered @ centered)
