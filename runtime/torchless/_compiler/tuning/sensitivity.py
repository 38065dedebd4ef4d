"""Chooses the layers to spare a rounding, by measuring what each does to the outputs."""

import bisect
from collections.abc import Callable, Sequence

import numpy as np

from torchless._core.dtypes import Array

_MAX_GROUPS = 48  # each takes a run, and neighbours share one beyond that, so the time stays linear in the layers


def sensitive_layers(
    costs: Sequence[float], error_of: Callable[[Array, int | None], float], goal: float, max_share: float
) -> list[int]:
    """The cheapest layers to spare for the error to meet `goal`, or to come as near as `max_share` of the cost can.

    `error_of` takes whether each layer is rounded, and how many of the samples to run: one is enough to rank.
    """
    indices = np.arange(len(costs))
    weights = np.array(costs)
    groups = np.array_split(indices, min(len(costs), _MAX_GROUPS))
    # Independent errors add as their squares.
    harms = np.array([error_of(np.isin(indices, group), 1) ** 2 for group in groups])
    group_costs = np.array([weights[group].sum() for group in groups])

    def growing_choices(order: Array) -> list[list[int]]:
        choices: list[list[int]] = [[]]
        for position in order:
            kept = choices[-1] + groups[position].tolist()
            if weights[kept].sum() <= max_share * weights.sum() * (1 + 1e-9):
                choices.append(kept)
        return choices

    def harm_left(kept: list[int]) -> float:
        return float(sum(harm for harm, group in zip(harms, groups, strict=True) if group[0] not in kept))

    # Cheap layers can use up the room that one large and harmful layer needs, as a language model's last one does.
    by_value = growing_choices(np.argsort(-harms / group_costs, kind="stable"))
    by_harm = growing_choices(np.argsort(-harms, kind="stable"))
    choices = by_value if harm_left(by_value[-1]) <= max(goal**2, harm_left(by_harm[-1])) else by_harm
    enough = bisect.bisect_left(choices[:-1], True, key=lambda kept: error_of(~np.isin(indices, kept), None) <= goal)
    return sorted(choices[enough])
