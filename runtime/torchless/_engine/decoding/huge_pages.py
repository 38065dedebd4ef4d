"""Moves a session's packed weights into huge pages, on Linux.

Every token reads all the weights, and so misses the TLB once for each 4 kB of them. onnxruntime takes that memory from
malloc, which on most systems asks for no huge pages, and it does not say where the memory is.
"""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

_HUGE_PAGE = 2**21
_MADV_COLLAPSE = 25  # Linux 6.1. It changes no contents, and an older kernel refuses it.
_LARGEST_MAPPING = 2**36  # larger ones are reserves of address space, which would take long to look through
_MAPS = Path("/proc/self/maps")


@contextmanager
def in_huge_pages() -> Iterator[None]:
    """Applies to the spans that the body fills completely, so it takes no more memory."""
    if sys.platform != "linux" or not _MAPS.exists():
        yield
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)  # or freed memory that the body uses again would seem to have been filled before
    before = _filled_spans(libc)
    yield
    for address in _filled_spans(libc) - before:
        libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)


def _filled_spans(libc: ctypes.CDLL) -> set[int]:
    """The addresses of the spans of anonymous memory that have a huge page's size and place, and are all resident."""
    found = set[int]()
    for line in _MAPS.read_bytes().splitlines():
        extent, permissions, _, _, inode, *_ = line.split()
        start, stop = (int(address, 16) for address in extent.split(b"-"))
        start += -start % _HUGE_PAGE
        count = (stop - start) // _HUGE_PAGE
        if permissions != b"rw-p" or inode != b"0" or count < 1 or stop - start > _LARGEST_MAPPING:
            continue
        resident = np.zeros((count, _HUGE_PAGE // mmap.PAGESIZE), np.uint8)
        libc.mincore(ctypes.c_void_p(start), ctypes.c_size_t(count * _HUGE_PAGE), ctypes.c_void_p(resident.ctypes.data))
        found.update(start + _HUGE_PAGE * int(index) for index in np.flatnonzero((resident & 1).all(axis=1)))
    return found
