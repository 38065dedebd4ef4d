"""Computes all that depends on the position alone, such as rotary angles and masks, once for every position.

However a model spells these, a table then stands for them, and what a mask admits is seen and not inferred.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchless._compiler.decoding.one_token import Kind, OneToken, TakesTurnsError, copied, shape_of
from torchless._compiler.lowering.graphs import Traced
from torchless._compiler.weights import WeightStore
from torchless._core.dtypes import BOOL, Array
from torchless._core.errors import InvalidArgumentError
from torchless._core.manifest import Graph
from torchless._engine import optimizers
from torchless._engine.session import Session
from torchless._engine.target import Target
from torchless._trace import Builder

_MASKED = -1e9


@dataclass(frozen=True)
class Tables:
    context_length: int
    """How many positions there are before the first at which the model fails."""
    values: dict[ir.Value, Array]
    """Each has the positions as its first dimension."""
    windows: dict[ir.Value, int]
    """For each mask, how many of the latest tokens it admits."""


def tabulate(
    model: OneToken,
    values: Sequence[ir.Value],
    masks: Sequence[ir.Value],
    capacity: int,
    path: Path,
    weights: WeightStore,
) -> Tables:
    """`path` is for a scratch file. Raises TakesTurnsError unless each mask is causal."""
    failures = [value for value in model.failures if model.kind(value) is not Kind.TOKEN]
    wanted = list(dict.fromkeys([*values, *masks, *failures]))
    session = _session(model, wanted, path, weights)
    names = [f"output_{index}" for index in range(len(wanted))]
    feed = {str(value.name): np.zeros(shape_of(value), value.dtype.numpy()) for value in model.positions}  # type: ignore[union-attr]
    rows: dict[ir.Value, list[Array]] = {value: [] for value in values}
    counts: dict[ir.Value, list[int]] = {mask: [] for mask in masks}
    length = 0
    while length < capacity:
        for array in feed.values():
            array.fill(length)
        try:
            results = dict(zip(wanted, session.run(names, feed), strict=True))
        except InvalidArgumentError:
            break
        if any(results[value] < len(model.traced.graph.checks) for value in failures):
            break
        for value, table in rows.items():
            table.append(results[value].copy())
        for mask, admitted in counts.items():
            admitted.append(_num_admitted(results[mask].ravel(), length))
        length += 1
    if not length:
        raise TakesTurnsError("it fails on a single token")
    windows = {mask: _window(admitted) for mask, admitted in counts.items()}
    return Tables(length, {value: np.stack(table) for value, table in rows.items()}, windows)


def _session(model: OneToken, wanted: Sequence[ir.Value], path: Path, weights: WeightStore) -> Session:
    with Builder() as builder:
        known = {
            value: builder.input(value.dtype.numpy(), shape_of(value), value.name)  # type: ignore[union-attr]
            for value in model.positions
        }
        for index, value in enumerate(wanted):
            builder.output(copied(value, known), f"output_{index}")
        Traced(builder.finish(), Graph(None, (), ()), {}).save(path, weights)
    try:
        return Session(path, Target.of(None, 1), [optimizers.ALL_OPTIMIZERS])
    finally:
        path.unlink()


def _num_admitted(mask: Array, position: int) -> int:
    """How many keys the mask admits. They must be consecutive, and end at `position`."""
    admitted = mask if mask.dtype == BOOL else mask == 0
    count = int(np.count_nonzero(admitted))
    if mask.dtype != BOOL and count + np.count_nonzero(mask <= _MASKED) < mask.size:
        raise TakesTurnsError("its attention adds a bias to the scores")
    if not 0 < count <= position + 1 or not admitted[position + 1 - count : position + 1].all():
        raise TakesTurnsError("its attention mask is not causal")
    return count


def _window(counts: Sequence[int]) -> int:
    window = max(counts)
    if not np.array_equal(counts, np.minimum(np.arange(len(counts)) + 1, window)):
        raise TakesTurnsError("its attention mask is neither causal nor a sliding window")
    return window
