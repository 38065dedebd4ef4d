"""When glibc's `malloc` gives freed memory back to the system. With another C library these do nothing."""

import ctypes

_LIBC = ctypes.CDLL(None)
# The numbers of the options of `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_ARENA_MAX = -8

_HEAP_BYTES = 64 * 2**20


def keep_room_for_bodies() -> None:
    """Has glibc reuse large freed blocks. Fresh pages for a body of a few megabytes cost as much as parsing it.

    These are the highest thresholds that glibc would reach by itself.
    """
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        _LIBC.mallopt(_TRIM_THRESHOLD, 64 * 2**20)


def keep_at_most(nbytes: int) -> None:
    """Bounds what `give_back` cannot reach, which is the free end of each heap that glibc has added for a thread."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_ARENA_MAX, 1 + nbytes // _HEAP_BYTES)
        _LIBC.mallopt(_TRIM_THRESHOLD, min(nbytes, _HEAP_BYTES))  # for the heaps that have been added already


def give_back() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
