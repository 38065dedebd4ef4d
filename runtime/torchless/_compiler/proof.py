"""Holds a fused graph to the plain one, by running both on the same inputs and state."""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from torchless._compiler.graphs import Traced
from torchless._compiler.weights import WeightStore
from torchless._dtypes import DTYPES, FLOATS, Array
from torchless._engine.executable import Runner, start_state
from torchless._engine.inputs import check_inputs, example_inputs, is_varied
from torchless._engine.manifest import Stored
from torchless._engine.target import Target
from torchless._errors import Error
from torchless._signature import Bundle, Signature, Spec, Value

_LIMIT, _QUANTISED_LIMIT = 1e-3, 0.3
"""How far results may differ, in norm. In a graph that quantises, a last bit can move a value by a step, and so on."""
_DEADLINE_S = 30  # made-up inputs may keep a loop going for ever
_FEW = 3


@dataclass(frozen=True)
class Proof:
    folder: Path
    weights: WeightStore
    start: Sequence[Stored]
    max_bytes: int | None

    def holds(self, plain: Traced, fused: Traced, trials: Iterable[Sequence[Value]]) -> bool:
        """Whether `plain` ran on any of the `trials`, and `fused` gave the same."""
        if self.max_bytes is not None and self._bytes_needed(plain) > self.max_bytes:
            return False
        quantises = any(node.op_type == "QuantizeLinear" for node in plain.model.graph.all_nodes())
        options = onnxruntime.RunOptions()
        deadline = threading.Timer(_DEADLINE_S, setattr, (options, "terminate", True))
        deadline.start()
        try:
            pairs = self._results(self._runner(plain), self._runner(fused), trials, options)
            # With state, a second call shows what the first one left there.
            calls = list(itertools.islice(pairs, 2 if plain.graph.updates else 1))
        except Error:
            return False
        finally:
            deadline.cancel()
        limit = _QUANTISED_LIMIT if quantises else _LIMIT
        return bool(calls) and all(_close(found, expected, limit) for call in calls for found, expected in call)

    def _bytes_needed(self, traced: Traced) -> int:
        values = (value for node in traced.model.graph.all_nodes() for value in node.outputs)
        tensors = [(v.shape.numpy(), v.dtype.numpy()) for v in values if v.dtype and v.shape and v.shape.is_static()]
        largest = max((math.prod(shape) * dtype.itemsize for shape, dtype in tensors), default=0)
        return largest + sum(math.prod(stored.shape) * DTYPES[stored.dtype].itemsize for stored in self.start)

    def _runner(self, traced: Traced) -> Runner:
        """Rounding is left out: over many layers it turns a difference in the last bit into one of a tenth."""
        path, rounding = self.folder / "proof.onnx", [n for n in traced.model.graph.all_nodes() if n.op_type == "Round"]
        for node in rounding:
            node.op_type = "Identity"
        try:
            return Runner(traced.save(path, self.weights), self.folder, Target.of(None, None), brief=True)
        finally:
            path.unlink(missing_ok=True)
            for node in rounding:
                node.op_type = "Round"

    def _results(
        self, plain: Runner, fused: Runner, trials: Iterable[Sequence[Value]], options: Any
    ) -> Iterator[list[tuple[Array, Array]]]:
        """Each output and each new tensor of state, from both, for the trials that `plain` runs on."""
        ours, theirs = (start_state(self.start, self.folder, [runner.graph]) for runner in (fused, plain))
        replaced = [update.state for update in plain.graph.updates if update.indices is None]
        for inputs in trials:
            try:
                expected = [*plain.run(inputs, theirs, options), *(theirs[index] for index in replaced)]
            except Error:
                continue
            found = [*fused.run(inputs, ours, options), *(ours[index] for index in replaced)]
            yield [(a, b) for a, b in zip(found, expected, strict=True) if a is not None and b is not None]


def trials(signature: Signature, bundled: Sequence[Bundle]) -> Iterator[Sequence[Value]]:
    """Sets of inputs that the method takes: the file's own, then made-up ones, the smallest first."""
    random = np.random.default_rng(0)

    def made_up(spec: Spec, example: Value, most: float, first: int | None) -> Value:
        if not isinstance(example, np.ndarray):
            return example
        sizes = zip(example.shape, spec.shape or example.shape, strict=True)
        shape = [int(min(size, most)) if fixed < 0 else size for size, fixed in sizes]
        if example.dtype in FLOATS:
            return random.random(shape, np.float32).astype(example.dtype)
        # 0 and 1 are valid as tokens, masks and positions alike.
        integers: Array = random.integers(1 if first is None else 0, 2, shape).astype(example.dtype)
        integers.flat[:1] = 1 if first is None else first
        return integers

    def candidates() -> Iterator[Sequence[Value]]:
        yield from (bundle.inputs for bundle in bundled[:1] if is_varied(bundle.inputs))
        examples = list(zip(signature.inputs, example_inputs(signature), strict=True))
        for most in (_FEW, np.inf):
            yield from ([made_up(*example, most, first) for example in examples] for first in (0, 1, None))
        yield from (bundle.inputs for bundle in bundled[:1])

    for inputs in candidates():
        with suppress(Error):
            check_inputs(signature, inputs)
            yield [value for spec, value in zip(signature.inputs, inputs, strict=True) if not spec.frozen]


def _close(found: Array, expected: Array, limit: float) -> bool:
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return bool(np.count_nonzero(found != expected) <= limit * expected.size)
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return False
    with np.errstate(all="ignore"):
        error, size = (np.square(a[finite], dtype=np.float64).sum() for a in (found - expected, expected))
    return bool(error <= limit**2 * size + 1e-12)
