"""When glibc's `malloc` gives freed memory back to the system. With another C library these do nothing."""

import ctypes

_LIBC = ctypes.CDLL(None)
# The numbers of the options of `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def keep_room_for_bodies() -> None:
    """Has glibc reuse large freed blocks. Fresh pages for a body of a few megabytes cost as much as parsing it.

    These are the highest thresholds that glibc would reach by itself.
    """
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        _LIBC.mallopt(_TRIM_THRESHOLD, 64 * 2**20)


def give_back() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
