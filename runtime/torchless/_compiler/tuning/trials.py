"""Runs variants of a method's graph on sample inputs, and measures how far apart their outputs lie."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchless._dtypes import DTYPES, FLOATS, Array
from torchless._engine.executable import Runner, start_state
from torchless._engine.inputs import check_inputs, example_shape, is_varied
from torchless._engine.manifest import CompiledMethod, Manifest
from torchless._engine.target import Target
from torchless._errors import Error, InvalidArgumentError
from torchless._samples import Sample
from torchless._signature import Signature, Spec, Value
from torchless._verification import deadline

_NUM_MADE_UP, _MAX_BUNDLED = 4, 16
_VOCABULARIES = (1000, 100, 10, 2, 0)
_VARYING_SIZE = 32
_MADE_UP_TIMEOUT_S, _MADE_UP_MAX_SIZE = 60.0, 2**25


@dataclass(frozen=True)
class Gap:
    """The worst of every output of every call. A measure is None if there is no output of its kind."""

    cosine_similarity: float | None
    largest_error: float | None
    share_equal: float | None
    relative_error: float


class Trial:
    """A method's samples, with the CPU provider's float32 answers. `calls` is empty if it takes none that we have."""

    def __init__(
        self, folder: Path, manifest: Manifest, method: CompiledMethod, supplied: Sequence[Sample], target: Target
    ) -> None:
        self._folder, self._state, self._signature = folder, manifest.state, method.signature
        self.calls: list[list[Value]] = []
        self._expected: list[list[Array]] = []
        runner = Runner(method.graph, folder, target.on_cpu())
        if supplied:
            self.source, self.calls = "supplied", [_in_order(sample, method.signature) for sample in supplied]
            try:
                self._expected = list(self._outputs(runner))
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"a sample for {method.signature.name} does not fit: {error}") from error
            return
        bundled = [list(bundle.read(folder).inputs) for bundle in method.bundled[:_MAX_BUNDLED]]
        bundled = [inputs for inputs in bundled if is_varied(inputs)]
        if len(bundled) == 1 and method.graph.updates:
            bundled *= 2  # the second call shows what the first has left
        self.source = "bundled"
        if not (bundled and self._accepts(runner, bundled)):
            self.source = "made up"
            if not any(self._accepts(runner, calls) for calls in _made_up(method.signature)):
                self.calls = []

    def gap(self, runner: Runner, *extra: Value, num_calls: int | None = None) -> Gap:
        """`extra` follows each call's own inputs."""
        calls = zip(self._expected[:num_calls], self._outputs(runner, *extra), strict=False)
        by_output = list(zip(*(zip(got, expected, strict=True) for expected, got in calls), strict=True))
        floats = [_compared(*pair) for pairs in by_output for pair in pairs if pair[1].dtype.kind == "f"]
        share = min((_share_equal(pairs) for pairs in by_output if pairs[0][1].dtype.kind != "f"), default=None)
        error_of_integers = 0.0 if share is None else math.sqrt(2 * (1 - share))
        if not floats:
            return Gap(None, None, share, error_of_integers)
        similarities, errors, relative_errors = zip(*floats, strict=True)
        return Gap(min(similarities), max(errors), share, max(relative_errors) or error_of_integers)

    def _accepts(self, runner: Runner, calls: list[list[Value]]) -> bool:
        self.calls = calls
        try:
            with deadline(_MADE_UP_TIMEOUT_S) as stop:
                self._expected = list(self._outputs(runner, options=stop._options))
        except Error:
            return False
        outputs = [output for call in self._expected for output in call if output.size]
        return not any(np.isnan(output).all() for output in outputs)  # that would prove nothing

    def _outputs(self, runner: Runner, *extra: Value, options: object = None) -> Iterator[list[Array]]:
        """The calls are made in order, on one fresh state.

        What they write counts too, since another method may read it. Caches are large, and their rows show in the
        next call, so they count only if the method returns nothing.
        """
        graph = runner.graph
        is_silent = not any(graph.outputs)
        written = sorted({u.state for u in graph.updates if is_silent or (u.indices is None and not u.in_place)})
        state = start_state(self._state, self._folder, [graph])
        for inputs in self.calls:
            check_inputs(self._signature, inputs)
            outputs = [item for item in runner.run([*inputs, *extra], state, options) if item is not None]
            yield [np.array(item) for item in (*outputs, *(state[index] for index in written))]


def _share_equal(pairs: Sequence[tuple[Array, Array]]) -> float:
    equal = sum(np.count_nonzero(got == expected) for got, expected in pairs if got.shape == expected.shape)
    return float(equal / total) if (total := sum(expected.size for _, expected in pairs)) else 1.0


def _compared(got: Array, expected: Array) -> tuple[float, float, float]:
    """Cosine similarity, largest error and relative error. Whatever is not finite must be the same in both."""
    finite = np.isfinite(expected)
    if got.shape != expected.shape or not np.array_equal(finite, np.isfinite(got)):
        return 0.0, math.inf, math.inf
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return 0.0, math.inf, math.inf
    found, wanted = got[finite].astype(np.float64), expected[finite].astype(np.float64)
    if not (error := found - wanted).any():
        return 1.0, 0.0, 0.0
    lengths = math.sqrt(found @ found), math.sqrt(wanted @ wanted)
    similarity = min(float(found @ wanted) / math.prod(lengths), 1.0) if all(lengths) else 0.0
    return similarity, float(np.abs(error).max()), math.sqrt(error @ error) / max(lengths)


def _in_order(sample: Sample, signature: Signature) -> list[Value]:
    if isinstance(sample, list):
        return sample
    if missing := [spec.name for spec in signature.inputs if spec.name not in sample and not spec.frozen]:
        raise InvalidArgumentError(f"a sample for {signature.name} has {list(sample)}, and lacks the inputs {missing}")
    values = [(spec, sample.get(spec.name)) for spec in signature.inputs]
    return [spec.value if v is None else v if spec.tag == "Tensor" or v.ndim else v.item() for spec, v in values]


def _made_up(signature: Signature) -> Iterator[list[list[Value]]]:
    """Guesses at valid calls, the most telling first: noise for floats, tokens for the first integers, ones after."""
    tensors = [spec for spec in signature.inputs if spec.tag == "Tensor"]
    if any(spec.dtype is None or spec.shape is None for spec in tensors):
        return
    tokens = next((spec for spec in tensors if DTYPES[str(spec.dtype)].kind in "iu"), None)
    random = np.random.default_rng(0)

    def value(spec: Spec, shape: Sequence[int], vocabulary: int) -> Array:
        dtype = DTYPES[str(spec.dtype)]
        if dtype in FLOATS:
            return random.standard_normal(shape).astype(dtype)
        integers = random.integers(0, vocabulary, shape) if spec is tokens and vocabulary else np.ones(shape)
        return integers.astype(dtype)

    for shape_of in (_modest_shape, example_shape):
        if sum(math.prod(shape_of(spec)) for spec in tensors) <= _MADE_UP_MAX_SIZE:
            for vocabulary in _VOCABULARIES if tokens else (0,):
                yield [
                    [value(s, shape_of(s), vocabulary) if s.tag == "Tensor" else s.value for s in signature.inputs]
                    for _ in range(_NUM_MADE_UP)
                ]


def _modest_shape(spec: Spec) -> list[int]:
    """The example's shape, except where that is only an upper bound, or for want of one, 1."""
    shape, unknown = spec.shape or (), [None] * len(spec.shape or ())
    sizes = zip(shape, spec.sample_shape or unknown, spec.max_shape or unknown, strict=True)
    return [
        size if size >= 0 else sample or min(_VARYING_SIZE if axis else 2, most or _VARYING_SIZE)
        for axis, (size, sample, most) in enumerate(sizes)
    ]
