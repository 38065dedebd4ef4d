"""Which of the cache's folders are in use. A file in each is locked, as NFS shares no lock on a directory."""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK = "lock"


class Pin:
    """Keeps every process from evicting a folder for as long as this object lives. Raises FileNotFoundError."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder / LOCK, os.O_RDONLY | os.O_CREAT, 0o644)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        status = os.fstat(descriptor)
        if not os.path.samestat(status, (folder / LOCK).stat()):  # evicted and rebuilt while we waited
            raise FileNotFoundError(folder)
        self.inode = status.st_ino
        """Tells the folder from one that is rebuilt in its place."""
        with suppress(OSError):  # the cache may be read-only
            os.utime(folder)


@contextmanager
def exclusively(path: Path, flags: int) -> Iterator[None]:
    """Opens `path` with `flags` and locks it. Raises BlockingIOError if anyone else has a lock on it."""
    descriptor = os.open(path, flags, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep the lock
        os.close(descriptor)
