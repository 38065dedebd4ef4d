"""The bytes of a program and of its data files."""

import mmap
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from torchless._dtypes import Array, DType
from torchless._errors import Error, InvalidProgramError, LoadError, NotFoundError
from torchless._signature import Signature

MAX_RANK = 32


@dataclass(frozen=True)
class Source:
    program: memoryview
    data: dict[str, memoryview]
    """By file name."""
    model_name: str | None = None
    methods: Sequence[str] | None = None
    max_bytes: int | None = None
    """The most that the files may inflate to, or declare."""

    def chosen(self, available: Collection[str]) -> list[str]:
        """The methods to read, out of those that the file has."""
        if unknown := [name for name in self.methods or () if name not in available]:
            raise NotFoundError(f"the program has no method {', '.join(map(repr, unknown))}; it has {list(available)}")
        return [name for name in available if not self.methods or name in self.methods]


def mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")


def span(data: memoryview, offset: int, size: int, what: str) -> memoryview:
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
    if 0 in sizes:
        return np.empty(sizes, dtype)
    extent = 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
    used = span(data, offset * dtype.itemsize, extent * dtype.itemsize, what)
    return np.ndarray(sizes, dtype, used, strides=[step * dtype.itemsize for step in steps])


@contextmanager
def malformed_as(what: str) -> Iterator[None]:
    """Reports the errors that come of trusting a file's structure as damage to the file."""
    try:
        yield
    except (Error, OSError):
        raise
    except RecursionError as error:
        raise InvalidProgramError(f"{what} is nested too deeply") from error
    except MemoryError as error:
        raise LoadError(f"{what} needs more memory than there is; is it damaged?", "OutOfResources") from error
    except Exception as error:
        raise InvalidProgramError(f"{what} is damaged ({type(error).__name__}: {str(error)[:200]})") from error


def well_typed(signature: Signature) -> Signature:
    """A reader passes on names and numbers as it finds them. This raises unless the cache can store and read them."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(signature), type=Signature)
