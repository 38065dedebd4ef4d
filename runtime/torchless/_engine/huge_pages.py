"""Moves a session's weights onto Linux's huge pages.

A language model's token reads every weight once and does little with it, so translating the addresses of 4 KB pages
shows in its time. onnxruntime packs weights into memory from `malloc`, so huge pages can only be asked for afterwards.
"""

import ctypes
import mmap
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

_HUGE = mmap.PAGESIZE**2 // 8  # what one page of the page table maps
_MADV_COLLAPSE = 25  # from Linux 6.1; an older one refuses it, and the pages stay as they are
_ANONYMOUS = re.compile(rb"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?$", re.MULTILINE)


@contextmanager
def on_huge_pages() -> Iterator[None]:
    """Applies to the memory that the body fills. Only ranges that are resident throughout move, so none is added."""
    before = _resident_ranges()
    yield
    for start in sorted(_resident_ranges() - before):
        ctypes.CDLL(None).madvise(ctypes.c_size_t(start), ctypes.c_size_t(_HUGE), _MADV_COLLAPSE)


def _resident_ranges() -> set[int]:
    starts: set[int] = set()
    for low, high in _ANONYMOUS.findall(Path("/proc/self/maps").read_bytes() if sys.platform == "linux" else b""):
        first = -(-int(low, 16) // _HUGE)
        stop = int(high, 16) // _HUGE
        if first < stop:
            resident = np.zeros((stop - first, _HUGE // mmap.PAGESIZE), np.uint8)
            span = map(ctypes.c_size_t, (first * _HUGE, (stop - first) * _HUGE, resident.ctypes.data))
            ctypes.CDLL(None).mincore(*span)
            starts.update(((first + np.flatnonzero(resident.all(axis=1))) * _HUGE).tolist())
    return starts
