"""Chooses the layers that stay in float, by measuring what each does to the outputs."""

import bisect
from collections.abc import Callable, Sequence

import numpy as np

from torchless._dtypes import Array

_MAX_GROUPS = 48  # each takes a run, and neighbours share one beyond that, so the time stays linear in the layers
_MAX_FLOAT_SHARE = 0.5  # past this, int8 would be float32 under another name


def sensitive_layers(costs: Sequence[int], error_of: Callable[[Array, int | None], float], goal: float) -> list[int]:
    """The cheapest layers to keep in float for the error to meet `goal`, or to come as near as half the cost can.

    `error_of` takes whether each layer is in int8, and how many of the samples to run: one is enough to rank.
    """
    indices, weights = np.arange(len(costs)), np.array(costs)
    groups = np.array_split(indices, min(len(costs), _MAX_GROUPS))
    # Independent errors add as their squares.
    groups.sort(key=lambda group: -(error_of(np.isin(indices, group), 1) ** 2) / weights[group].sum())
    choices: list[list[int]] = [[]]
    for group in groups:
        if weights[kept := choices[-1] + group.tolist()].sum() <= _MAX_FLOAT_SHARE * weights.sum():
            choices.append(kept)
    enough = bisect.bisect_left(choices[:-1], True, key=lambda kept: error_of(~np.isin(indices, kept), None) <= goal)
    return sorted(choices[enough])
