"""Runs several calls of one method as one, where that cannot change what any of them gets."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from torchless._core.errors import Error
from torchless._core.manifest import CompiledMethod
from torchless._core.signature import Signature, Value
from torchless._engine.inputs import MOST_SIZE, check_inputs, shape_at_bounds

Inputs: TypeAlias = Sequence[Value]
Run: TypeAlias = Callable[[Inputs], list[Value]]
Outcome: TypeAlias = list[Value] | Error


def run_batch(method: CompiledMethod, run: Run, calls: Sequence[Inputs], max_rows: int) -> list[Outcome]:
    """`run` checks and runs one call. The outputs of calls that were joined are separate parts of the same arrays."""
    outcomes: dict[int, Outcome] = {}
    if method.traits.batchable and len(calls) > 1:
        for rows in _batches(method, calls, max_rows):
            joined = _run_joined(method.signature, run, [calls[index] for index in rows], list(rows.values()))
            outcomes.update(zip(rows, joined, strict=True))
    return [outcomes[index] if index in outcomes else _run_alone(run, call) for index, call in enumerate(calls)]


def batch_key(method: CompiledMethod, call: Inputs) -> Hashable | None:
    """A call that the graph does not admit has none, since it would take its whole batch along to float32."""
    place = _group_and_rows(method, call) if method.traits.batchable else None
    return place[0] if place and method.graph.admits(call) else None


def _batches(method: CompiledMethod, calls: Sequence[Inputs], max_rows: int) -> Iterator[dict[int, int]]:
    """The index of each call of a batch, with its number of rows. Calls that cannot be joined are in none."""
    bounds = [spec.max_shape[0] for spec in method.signature.inputs if spec.max_shape]
    most = min(max_rows, MOST_SIZE, *filter(None, bounds))
    groups: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    seen: dict[object, tuple[Hashable, int] | None] = {}
    for index, call in enumerate(calls):
        # Whether a call is accepted depends on nothing but this, and most calls look alike.
        outline = tuple([(v.dtype, v.shape) if type(v) is np.ndarray else (type(v), repr(v)) for v in call])
        if outline not in seen:
            seen[outline] = _group_and_rows(method, call)
        place = seen[outline]
        if place and method.graph.admits(call):
            groups[place[0]].append((index, place[1]))
    for group in groups.values():
        batch = dict[int, int]()
        total = 0
        for index, rows in group:
            if batch and total + rows > most:
                yield batch
                batch = {}
                total = 0
            batch[index] = rows
            total = total + rows
        yield batch


def _group_and_rows(method: CompiledMethod, call: Inputs) -> tuple[Hashable, int] | None:
    """What other calls must have in common with this one, and its number of rows."""
    tensors = [value for value in call if isinstance(value, np.ndarray)]
    if not _accepts(method.signature, call) or len({len(tensor) for tensor in tensors}) > 1:
        return None
    if not all(type(tensor) is np.ndarray and 0 < tensor.size <= MOST_SIZE for tensor in tensors):
        return None
    if method.traits.only_at_bounds:
        shapes = [shape_at_bounds(spec) for spec in method.signature.inputs if spec.tag == "Tensor"]
        sizes = (pair for t, shape in zip(tensors, shapes, strict=True) for pair in zip(t.shape, shape, strict=True))
        if any(bound not in (-1, size) for size, bound in sizes):
            return None
    return tuple(value.shape[1:] if isinstance(value, np.ndarray) else repr(value) for value in call), len(tensors[0])


def _run_joined(signature: Signature, run: Run, calls: Sequence[Inputs], rows: Sequence[int]) -> list[Outcome]:
    if len(calls) == 1:
        return [_run_alone(run, calls[0])]
    columns = zip(*calls, strict=True)
    joined = [np.concatenate(column) if isinstance(column[0], np.ndarray) else column[0] for column in columns]
    outputs = _run_alone(run, joined)
    if not isinstance(outputs, Error):
        outcomes: list[Outcome] = []
        end = 0
        for count in rows:
            start = end
            end = end + count
            outcomes.append([value[start:end] if isinstance(value, np.ndarray) else value for value in outputs])
        return outcomes
    if _accepts(signature, joined):  # it failed on someone's data
        return [_run_alone(run, call) for call in calls]
    halves = slice(len(calls) // 2), slice(len(calls) // 2, None)  # a guard of the export's forbids this many rows
    return [outcome for half in halves for outcome in _run_joined(signature, run, calls[half], rows[half])]


def _run_alone(run: Run, call: Inputs) -> Outcome:
    try:
        return run(call)
    except Error as error:
        return error


def _accepts(signature: Signature, call: Inputs) -> bool:
    try:
        check_inputs(signature, call)
    except Error:
        return False
    return True
