"""Decides whether two graphs gave the same answers, up to rounding."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from torchless._core.dtypes import Array

Results: TypeAlias = Sequence[Sequence[Array]]
"""Each result of each call."""

_OF_SPREAD = 1e-3
"""How far a value may be off, as a share of its tensor's standard deviation, which no shared offset inflates."""
_OF_VALUE = 1e-4
_MASKED = 1e8  # values beyond this stand for infinity, and say nothing about the spread of the others
_SPREAD_SAMPLE = 2**16


def are_close(found: Results, expected: Results) -> bool:
    return all(_is_close(*pair) for pair in _pairs(found, expected))


def are_within_noise(found: Results, expected: Results, shaken: Sequence[Results]) -> bool:
    """Whether each output is close, or no further off than it is in the runs that were `shaken` in their last bits."""
    for index in range(len(expected[0])):
        wanted = [results[index] for results in expected]
        got = [results[index] for results in found]
        if all(map(_is_close, got, wanted)):
            continue
        noises = [_errors([results[index] for results in run], wanted) for run in shaken]
        if not _is_explained(_errors(got, wanted), noises):
            return False
    return True


def _pairs(found: Results, expected: Results) -> list[tuple[Array, Array]]:
    return [pair for call in zip(found, expected, strict=True) for pair in zip(*call, strict=True)]


def _is_close(found: Array, expected: Array) -> bool:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    allowed = _OF_SPREAD * _spread(expected)
    with np.errstate(all="ignore"):
        if np.abs(found - expected).max(initial=0) <= allowed:  # this settles most, in a tenth of the time
            return True
        return bool(np.isclose(found, expected, _OF_VALUE, allowed, equal_nan=True).all())


def _spread(values: Array) -> float:
    some = values.ravel()[:: values.size // _SPREAD_SAMPLE | 1].astype(np.float64)
    ordinary = some[np.abs(some) < _MASKED]
    return float(ordinary.std()) if ordinary.size else 0.0


def _errors(found: Sequence[Array], expected: Sequence[Array]) -> Array:
    """How far each value is off, over all calls. It is infinite where only one is finite, or where shapes differ."""
    errors = []
    for got, wanted in zip(found, expected, strict=True):
        if got.shape != wanted.shape:
            error = np.full(max(wanted.size, 1), np.inf)
        elif wanted.dtype.kind != "f":
            error = (got != wanted).astype(np.float64)
        else:
            with np.errstate(all="ignore"):
                distance = np.nan_to_num(np.abs(got.astype(np.float64) - wanted), nan=np.inf, posinf=np.inf)
            error = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, distance)
        errors.append(error.ravel() if error.size else np.zeros(1))
    return np.concatenate(errors)


def _is_explained(errors: Array, noises: Sequence[Array]) -> bool:
    is_defined = np.isfinite(noises).all(axis=0)
    if not is_defined.any():
        return True
    errors = errors[is_defined]
    noises = [noise[is_defined] for noise in noises]
    # Two draws of the same noise are alike in size only when they have many values.
    margin = 2 + 8 / math.sqrt(errors.size)
    in_norm = np.linalg.norm(errors) <= margin * max(float(np.linalg.norm(noise)) for noise in noises)
    at_worst = errors.max() <= 2 * margin * max(noise.max() for noise in noises)
    return bool(in_norm and at_worst)
