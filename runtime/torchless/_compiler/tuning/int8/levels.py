"""Rounds an `[in, out]` weight to int8, with a scale for each column.

Without VNNI, x86 adds each two neighbouring products in 16 bits, and clips the sum. So neighbours are kept within 128
levels together. That costs half a bit at most columns, and every processor gives the same answer.
"""

import numpy as np

from torchless._core.dtypes import FLOAT32, Array

TINY = np.float32(1e-30)
"""The least scale, so that zeros have one to divide by."""

_BLOCK = 64


def scales_of(weight: Array, is_summed_in_pairs: bool = True) -> Array:
    parts = [weight, weight[: len(weight) - 1 : 2] + weight[1::2]] if is_summed_in_pairs else [weight]
    largest = [extreme(part, axis=0, initial=0) for part in parts for extreme in (np.max, np.min)]
    return np.asarray(np.maximum(np.abs(largest).max(axis=0) / 127, TINY), FLOAT32)  # rounding may add the 128th


def levels_of(weight: Array, scales: Array, covariance: Array | None) -> Array:
    """Given the covariance of the inputs, each row's error is made up for by the rows after it, as in GPTQ.

    That takes most of the error away where inputs move together, as neighbouring pixels do.
    """
    exact = np.ascontiguousarray(weight / scales, FLOAT32)
    if covariance is None:
        return np.asarray(np.rint(exact, out=exact), np.int8)
    factor = np.linalg.cholesky(np.linalg.inv(covariance)).T
    spread = (factor / factor.diagonal()[:, None]).astype(FLOAT32)  # how much of row i's error goes to row j
    levels = np.empty_like(exact)
    for start in range(0, len(exact), _BLOCK):
        end = min(start + _BLOCK, len(exact))
        errors = np.empty_like(exact[start:end])
        for row in range(start, end):
            wanted = exact[row] - spread[start:row, row] @ errors[: row - start]
            levels[row] = _nearest(wanted, levels[row - 1] if row % 2 else None)
            errors[row - start] = wanted - levels[row]
        exact[end:] -= spread[start:end, end:].T @ errors
    return levels.astype(np.int8)


def _nearest(wanted: Array, neighbour: Array | None) -> Array:
    levels = np.clip(np.rint(wanted), -127, 127)
    return np.asarray(levels if neighbour is None else np.clip(levels, -128 - neighbour, 128 - neighbour))
