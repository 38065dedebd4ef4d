"""Limits on the memory that a file asks for, checked before it is allocated: a few bytes can declare any amount."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from torchless._core.dtypes import Array
from torchless._core.errors import InvalidProgramError, TooLargeError

MAX_DEPTH = 128


def require_within(max_bytes: int | None, nbytes: int, what: str) -> None:
    if max_bytes is not None and nbytes > max_bytes:
        raise TooLargeError(f"{what} would take {nbytes:,} bytes, and the limit is {max_bytes:,}")


def require_tensors_within(max_bytes: int | None, values: Iterable[object]) -> None:
    """Counts tensors at their full size, which a stride of 0 makes far larger than their data. Tied ones count once."""
    sizes = {identity(value): value.nbytes for value in values if isinstance(value, np.ndarray)}
    require_within(max_bytes, sum(sizes.values()), "the program's weights, buffers and bundled inputs")


def identity(tensor: Array) -> object:
    """A key that is equal for tensors that are the same elements of the same memory."""
    return (np.lib.array_utils.byte_bounds(tensor), tensor.dtype, tensor.shape, tensor.strides)


def max_unfolded(nbytes: int) -> int:
    """The most that a file of `nbytes` may expand to when every reference to a shared part is followed."""
    return 16 * nbytes + 2**20


@dataclass(slots=True)
class Extent:
    """The size and depth of a nested value.

    Both are limited, because hashing a deep tuple crashes Python, and walking shared parts may never end.
    """

    size: int = 1
    depth: int = 0

    def hold(self, parts: Iterable[Extent], max_size: int) -> None:
        """Adds the extents of values that this one contains, and raises if it is then too deep or too large."""
        for part in parts:
            self.size += part.size
            self.depth = max(self.depth, part.depth + 1)
        if self.depth > MAX_DEPTH:
            raise InvalidProgramError(f"the file's values are nested more than {MAX_DEPTH} deep")
        if self.size > max_size:
            raise InvalidProgramError(f"the file's values repeat one another until they number over {max_size:,}")
