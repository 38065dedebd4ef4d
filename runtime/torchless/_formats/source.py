"""The bytes of a program and of its data files, and the checks with which every reader takes them apart."""

import math
import mmap
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from torchless._core.dtypes import Array, DType
from torchless._core.errors import InvalidProgramError, NotFoundError
from torchless._core.signature import Signature

MAX_RANK = 32
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Source:
    program: memoryview
    data: dict[str, memoryview]
    """The contents of each data file, by its name."""
    model_name: str | None = None
    methods: Sequence[str] | None = None
    max_bytes: int | None = None
    """The most that the files may inflate to, or declare."""

    def chosen(self, available: Collection[str]) -> list[str]:
        """The methods to read, out of those that the file has."""
        unknown = [name for name in self.methods or () if name not in available]
        if unknown:
            raise NotFoundError(f"the program has no method {', '.join(map(repr, unknown))}; it has {list(available)}")
        return [name for name in available if not self.methods or name in self.methods]


def mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")


def span(data: memoryview, offset: int, size: int, what: str) -> memoryview:
    """The `size` bytes at `offset`, which must lie within `data`. `what` names them in the error."""
    if offset < 0 or size < 0 or offset + size > len(data):
        raise InvalidProgramError(f"{what} ends at byte {offset + size}, but there are {len(data)}; is it truncated?")
    return data[offset : offset + size]


def strided(
    data: memoryview, dtype: DType, sizes: Sequence[int], strides: Iterable[int], offset: int, what: str
) -> Array:
    """A view of `data`. The strides and the offset count elements."""
    steps = list(strides)
    if len(steps) != len(sizes) or len(sizes) > MAX_RANK or min(offset, *sizes, *steps, 0) < 0:
        raise InvalidProgramError(f"{what} has sizes {list(sizes)}, strides {steps} and offset {offset}")
    require_addressable(sizes, dtype, what)
    if 0 in sizes:
        return np.empty(sizes, dtype)
    extent = 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
    used = span(data, offset * dtype.itemsize, extent * dtype.itemsize, what)
    require(max(steps, default=0) * dtype.itemsize < 2**63, f"{what} has the strides {steps}")
    return np.ndarray(sizes, dtype, used, strides=[step * dtype.itemsize for step in steps])


def require_addressable(sizes: Sequence[int], dtype: DType, what: str) -> None:
    """Refuses a shape whose size in bytes would overflow, as numpy does even for an empty or broadcast array."""
    if len(sizes) > MAX_RANK or min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) * dtype.itemsize >= 2**63:
        raise InvalidProgramError(f"the file is damaged: {what} has the sizes {list(sizes[: MAX_RANK + 1])}")


def entry(items: Sequence[_Item], index: int, what: str) -> _Item:
    """The item at an index that a file gives. `what` is the name of one item."""
    if not 0 <= index < len(items):
        raise InvalidProgramError(f"the file is damaged: it refers to {what} {index}, and there are {len(items)}")
    return items[index]


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidProgramError(f"the file is damaged: {problem}")


@contextmanager
def malformed_as(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Reports the exceptions `kinds`, with which a library's parser refuses its input, as a damaged file.

    It must not go around code of ours, where the same exceptions would be our bugs.
    """
    try:
        yield
    except kinds as error:
        if isinstance(error, RecursionError):
            raise InvalidProgramError(f"{what} is nested too deeply") from error
        raise InvalidProgramError(f"{what} is damaged ({str(error)[:200]})") from error


def typed(value: object, kind: Any, what: str, strict: bool = True) -> Any:
    """A value from a file, as the type `kind`. Unless `strict`, a number may be given as text."""
    with malformed_as(what, msgspec.ValidationError, RecursionError):
        return msgspec.convert(value, kind, strict=strict)


def well_typed(signature: Signature) -> Signature:
    """Checks that the cache can store and read a signature, whose names and numbers come unchecked from a file."""
    with malformed_as("a method's signature", msgspec.ValidationError, OverflowError, UnicodeError):
        return msgspec.msgpack.decode(msgspec.msgpack.encode(signature), type=Signature)
