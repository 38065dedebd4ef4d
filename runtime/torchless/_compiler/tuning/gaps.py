"""Measures of how far a reduced precision's outputs lie from float32's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchless._compiler.checking.comparing import Results
from torchless._core.dtypes import Array

_NARROW = 4
"""An output with at most this many values per row holds scores. Each has its own offset, so a cosine says little."""
_ROWS_FOR_SCORES = 32
_ROWS_FOR_A_MEAN = 8
_MASKED = 1e8  # values beyond this stand for infinity


@dataclass(frozen=True)
class Gap:
    """Each measure at its worst over all outputs. A measure is None if there is no output of its kind."""

    cosine_similarity: float | None = None
    largest_error: float | None = None
    share_equal: float | None = None
    centered_similarity: float | None = None
    same_top_choice: float | None = None
    relative_error: float = 0.0
    centered_error: float = 0.0
    """The error of all samples together, relative to how far their values lie from the shared offset."""


@dataclass(frozen=True)
class _FloatGap:
    cosine_similarity: float
    largest_error: float
    relative_error: float
    centered_similarity: float
    centered_error: float
    same_top_choice: float


_BROKEN = _FloatGap(0.0, math.inf, math.inf, 0.0, math.inf, 0.0)


def gap_between(found: Results, expected: Results) -> Gap:
    """`found` may cover only the first few calls. All of `expected` is still used to estimate the outputs' offsets."""
    floats = []
    shares = []
    for got, wanted in zip(zip(*found, strict=True), zip(*expected, strict=True), strict=True):
        if wanted[0].dtype.kind == "f":
            floats.append(_float_gap(got, wanted))
        else:
            shares.append(_share_equal(got, wanted[: len(got)]))
    share = min(shares, default=None)
    error_of_integers = 0.0 if share is None else math.sqrt(2 * (1 - share))
    if not floats:
        return Gap(share_equal=share, relative_error=error_of_integers)
    return Gap(
        cosine_similarity=min(gap.cosine_similarity for gap in floats),
        largest_error=max(gap.largest_error for gap in floats),
        share_equal=share,
        centered_similarity=min(gap.centered_similarity for gap in floats),
        same_top_choice=min(gap.same_top_choice for gap in floats),
        relative_error=max(gap.relative_error for gap in floats) or error_of_integers,
        centered_error=max(gap.centered_error for gap in floats),
    )


def calls_lacking(expected: Results) -> int:
    """How many more calls like these it takes to see how the scores among the outputs spread."""
    lacking = 0
    for results in zip(*expected, strict=True):
        rows = _rows(results)
        if rows.dtype.kind == "f" and rows.size and rows.shape[1] <= _NARROW:
            lacking = max(lacking, math.ceil(_ROWS_FOR_SCORES * len(results) / len(rows)) - len(results))
    return lacking


def _share_equal(found: Sequence[Array], expected: Sequence[Array]) -> float:
    pairs = zip(found, expected, strict=True)
    equal = sum(np.count_nonzero(got == wanted) for got, wanted in pairs if got.shape == wanted.shape)
    total = sum(wanted.size for wanted in expected)
    return float(equal / total) if total else 1.0


def _float_gap(found: Sequence[Array], expected: Sequence[Array]) -> _FloatGap:
    """Compares one output over all calls. Whatever is not finite must be the same in both."""
    pairs = list(zip(found, expected, strict=False))
    if not all(_have_same_form(got, wanted) for got, wanted in pairs):
        return _BROKEN
    all_wanted = _rows(expected, like=expected)
    got_rows = _rows(found, like=expected)
    wanted_rows = all_wanted[: len(got_rows)]
    centered = _compared_without_offsets(got_rows, wanted_rows, _column_means(all_wanted))

    by_call = [_compared(got[np.isfinite(wanted)], wanted[np.isfinite(wanted)]) for got, wanted in pairs]
    similarities, largest_errors, relative_errors = zip(*by_call, strict=True)
    # The cosine of one number with another is 1 whenever their signs agree.
    is_one_number = all_wanted.shape[1] == 1
    return _FloatGap(
        cosine_similarity=min(*similarities, centered[0] if is_one_number else 1.0),
        largest_error=max(largest_errors),
        relative_error=max(relative_errors),
        centered_similarity=centered[0],
        centered_error=centered[2],
        same_top_choice=_share_of_same_choice(got_rows, wanted_rows),
    )


def _have_same_form(got: Array, wanted: Array) -> bool:
    is_finite = np.isfinite(wanted)
    if got.shape != wanted.shape or not np.array_equal(is_finite, np.isfinite(got)):
        return False
    return np.array_equal(got[~is_finite], wanted[~is_finite], equal_nan=True)


def _rows(results: Sequence[Array], like: Sequence[Array] | None = None) -> Array:
    """One output's values from all calls, as a matrix. A vector counts as a score for each item of a batch."""
    widths = {result.shape[-1] if result.ndim > 1 else 1 for result in like or results}
    width = max(widths.pop(), 1) if len(widths) == 1 else 1
    return np.concatenate([result.reshape(-1, width) for result in results])


def _column_means(rows: Array) -> Array:
    """The offset that all samples share, or zeros if there are too few rows to tell it from the answers."""
    if len(rows) < (2 if rows.shape[1] <= _NARROW else _ROWS_FOR_A_MEAN):
        return np.zeros(rows.shape[1])
    return np.asarray(_unmasked(rows).mean(axis=0, dtype=np.float64))


def _compared_without_offsets(got: Array, wanted: Array, column_means: Array) -> tuple[float, float, float]:
    """Wide rows are compared once more without their own means, which in logits are large and decide nothing."""
    pair = [_unmasked(rows) - column_means for rows in (got, wanted)]
    measures = [_compared(*(rows.ravel() for rows in pair))]
    if wanted.shape[1] > _NARROW:
        for rows in pair:
            rows -= rows.mean(axis=1, keepdims=True)
        measures.append(_compared(*(rows.ravel() for rows in pair)))
    return min(measures)


def _unmasked(rows: Array) -> Array:
    return np.where(np.abs(rows) < np.float32(_MASKED), rows, 0)


def _compared(got: Array, wanted: Array) -> tuple[float, float, float]:
    """The cosine similarity, the largest error and the relative error of two vectors."""
    got = got.astype(np.float64, copy=False)
    wanted = wanted.astype(np.float64, copy=False)
    error = got - wanted
    if not error.any():
        return 1.0, 0.0, 0.0
    lengths = [math.sqrt(vector @ vector) for vector in (got, wanted)]
    similarity = min(float(got @ wanted) / math.prod(lengths), 1.0) if all(lengths) else 0.0
    return similarity, float(np.abs(error).max()), math.sqrt(error @ error) / max(lengths)


def _share_of_same_choice(got: Array, wanted: Array) -> float:
    """The share of rows with the same argmax. A lone score is compared with 0.5 if all lie in [0, 1], else with 0."""
    if not wanted.size:
        return 1.0
    if wanted.shape[1] > 1:
        return float(np.mean(got.argmax(axis=1) == wanted.argmax(axis=1)))
    threshold = 0.5 if 0 <= wanted.min() <= wanted.max() <= 1 else 0.0
    return float(np.mean((got > threshold) == (wanted > threshold)))


def has_lone_score(expected: Results) -> bool:
    """Whether a float output has only one row of scores in all, so that nothing tells its offset from its signal."""
    outputs = [_rows(results) for results in zip(*expected, strict=True)]
    return any(rows.dtype.kind == "f" and rows.shape == (1, 1) for rows in outputs)
