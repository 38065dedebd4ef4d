"""Records the answers of a method's plain graph, and tells whether a faster graph gives the same ones.

A twin is a temporary copy of a graph with a change from `twins`, such as fixed seeds. A shaken run is a run of a twin
whose results are disturbed in their last bits, which shows how far apart two correct graphs may be.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from torchless._compiler import editing
from torchless._compiler.checking import samples, twins
from torchless._compiler.checking.comparing import Results, are_close, are_within_noise
from torchless._compiler.checking.running import Series, Subject, watched_state
from torchless._compiler.checking.samples import Inputs
from torchless._compiler.repairs import Repaired
from torchless._core.dtypes import Array
from torchless._core.errors import Error
from torchless._core.manifest import Graph
from torchless._engine.inputs import is_varied
from torchless._engine.optimizers import ALL_OPTIMIZERS, PREPACKING
from torchless._engine.runner import Runner

TIMEOUT_S = 120.0
LOOP_TIMEOUT_S = 30.0
"""A graph with a loop gets less time, since made-up inputs may keep the loop going for ever."""

_Change = Callable[[ir.Model], None]


class Reference:
    """Runs the plain graph with no optimiser. `calls` has the inputs of each call that is compared.

    `calls` is empty if the graph refuses all the inputs that we have, or answers them with nothing but NaN.
    Every method raises NoVerdictError if a call runs out of time or memory.
    """

    def __init__(self, subject: Subject, plain: Repaired, given: Sequence[Inputs]) -> None:
        self._subject = subject
        self._timeout_s = LOOP_TIMEOUT_S if "Loop" in plain.operators else TIMEOUT_S
        self._watched = watched_state(plain.graph, subject.start)
        self._rounds_activations = "MatMulNBits" in plain.operators and "Round" in plain.operators
        self._seeding: list[_Change] = [twins.seed] if twins.may_be_random(plain.operators) else []
        # Without prepacking, MatMulNBits expands all its weights on every call.
        turned_off = (ALL_OPTIMIZERS,) if "MatMulNBits" in plain.operators else (ALL_OPTIMIZERS, PREPACKING)
        self._plain = replace(plain.graph, turned_off=turned_off)
        self._size_names = [plain.size_names.get(name or "", ()) for name in plain.graph.inputs]
        self._shaken: list[Results] = []
        self.calls: list[Inputs] = []
        self._expected: list[list[Array]] = []
        self._find_calls(given)
        if self._seeding and self.calls:
            self._expected = self._replay_twin(self._plain)

    def agrees(self, runner: Runner) -> bool:
        """Whether the runner completes each of `calls`, and gives the plain graph's answers."""
        try:
            found = self._replay_twin(runner.graph) if self._seeding else self._replay(runner)
            if are_close(found, self._expected):
                return True
            if not any(are_within_noise(found, self._expected, runs) for runs in self._more_shaken_runs()):
                return False
            # Over many layers, the noise from rounding activations can reach a tenth, and could hide a fault.
            if self._rounds_activations:
                return are_close(self._replay_twin(runner.graph, twins.remove_rounding), self._unrounded)
        except Error:
            return False
        return True

    def _find_calls(self, given: Sequence[Inputs]) -> None:
        """Fills `calls` and `_expected`, and then adds the first call again at other sizes.

        The given inputs are preferred, then made-up ones, and last any given ones that are constant, such as zeros.
        """
        signature = self._subject.signature
        runner = self._subject.runner(self._plain)
        varied = [inputs for inputs in given if is_varied(inputs)]
        first_of_each_guess = map(next, samples.made_up(signature))
        guesses = ([inputs] for inputs in first_of_each_guess if self._has_consistent_sizes(inputs))
        for calls in itertools.chain([varied], guesses, [given]):
            series = self._series(runner)
            self.calls = []
            self._expected = []
            for inputs in calls:
                self._add_first_accepted(series, [inputs])
            if any(_has_a_number(results) for results in self._expected):
                break
        else:
            self.calls = []
            return
        first = self.calls[0]
        self._add_first_accepted(series, filter(self._has_consistent_sizes, samples.at_other_sizes(signature, first)))
        shapes = [_shapes(inputs) for inputs in self.calls]
        smallest = itertools.takewhile(lambda call: _shapes(call) not in shapes, samples.at_size_one(signature, first))
        self._add_first_accepted(series, filter(self._has_consistent_sizes, smallest))
        if len(self.calls) == 1 and self._plain.updates:  # a second call shows the state that the first has left
            self._add_first_accepted(series, [first])

    def _has_consistent_sizes(self, inputs: Inputs) -> bool:
        """Whether sizes of one name are equal. Optimisers may assume so, where the plain graph would broadcast."""
        sizes: dict[str, int] = {}
        for names, value in zip(self._size_names, inputs, strict=False):
            for name, size in zip(names, getattr(value, "shape", ()), strict=False):
                if name and sizes.setdefault(name, size) != size:
                    return False
        return True

    def _add_first_accepted(self, series: Series, candidates: Iterable[Inputs]) -> None:
        """Records the first candidate that the plain graph runs without an error, and its results."""
        for inputs in candidates:
            try:
                self._expected.append(series.call(inputs))
            except Error:
                continue
            self.calls.append(inputs)
            return

    def _more_shaken_runs(self) -> Iterator[Sequence[Results]]:
        """Yields one shaken run, and then that and its opposite. Each is made on demand, as one is usually enough."""
        for count, direction in enumerate((1, -1), 1):
            if len(self._shaken) < count:
                self._shaken.append(self._replay_twin(self._plain, functools.partial(twins.shake, direction=direction)))
            yield self._shaken[:count]

    @functools.cached_property
    def _unrounded(self) -> Results:
        return self._replay_twin(self._plain, twins.remove_rounding)

    def _replay_twin(self, graph: Graph, *changes: _Change) -> list[list[Array]]:
        folder = self._subject.folder
        path = folder / str(graph.file)
        model = editing.editable(editing.read_typed(path), folder)
        for change in (*self._seeding, *changes):
            change(model)
        twin = path.with_suffix(".twin.onnx")
        editing.write(model, twin)
        try:
            return self._replay(self._subject.runner(replace(graph, file=twin.name)))
        finally:
            twin.unlink()

    def _replay(self, runner: Runner) -> list[list[Array]]:
        series = self._series(runner)
        return [series.call(inputs) for inputs in self.calls]

    def _series(self, runner: Runner) -> Series:
        return Series(self._subject, runner, self._watched, self._timeout_s)


def _has_a_number(results: Sequence[Array]) -> bool:
    """False if every result is all NaN, which proves nothing, since a wrong graph could give that too."""
    return not results or any(not result.size or not np.isnan(result).all() for result in results)


def _shapes(inputs: Inputs) -> list[object]:
    return [getattr(value, "shape", None) for value in inputs]
