"""Keeps a full disk from killing workers through the files in which they share their metrics.

prometheus_client maps sparse files, and a write to a page that the disk has no room for raises SIGBUS. It has no
public hook for its files, so their class is replaced.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path

from prometheus_client import values
from prometheus_client.mmap_dict import MmapedDict

from torchless_service._host.logs import log
from torchless_service._host.metrics import FOLDER_VARIABLE

_FIRST_BYTES = 2**18
_BYTES_BESIDE_A_KEY = 32  # its length, padding, a value and a time


def reserve_metric_files() -> None:
    """Must be called before the process makes its first metric."""
    if hasattr(os, "posix_fallocate"):
        values.MmapedDict = _ReservedFile  # type: ignore[attr-defined, assignment]
        with suppress(OSError):  # this file would otherwise be made at the first call, when there may be no room
            _reserve(Path(os.environ[FOLDER_VARIABLE], f"counter_{os.getpid()}.db"), _FIRST_BYTES)


def _reserve(path: Path, size: int) -> None:
    with path.open("ab") as file:
        os.posix_fallocate(file.fileno(), 0, size)


class _ReservedFile:
    """Reserves a key's room on the disk before it is written. A value that has no room waits here until there is."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._file: MmapedDict | None = None
        self._keys: set[str] = set()
        self._used_bytes = 0
        self._waiting: dict[str, tuple[float, float]] = {}

    def read_value(self, key: str) -> tuple[float, float]:
        if key in self._keys or (key not in self._waiting and self._add(key)):
            return self._open().read_value(key)  # type: ignore[no-any-return]
        return self._waiting.setdefault(key, (0.0, 0.0))

    def write_value(self, key: str, value: float, timestamp: float) -> None:
        if key in self._keys:
            self._open().write_value(key, value, timestamp)
        else:
            self._waiting[key] = value, timestamp
        while self._waiting and self._add(oldest := next(iter(self._waiting))):
            self._open().write_value(oldest, *self._waiting.pop(oldest))

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self) -> MmapedDict:
        self._file = self._file or MmapedDict(str(self._path))
        return self._file

    def _add(self, key: str) -> bool:
        """Gives the key a place in the file, and returns whether that could be done."""
        used_bytes = self._used_bytes + len(key.encode()) + _BYTES_BESIDE_A_KEY
        try:
            _reserve(self._path, max(used_bytes, _FIRST_BYTES))
            self._open().read_value(key)
        except OSError as error:
            if not self._waiting:
                log("Some metrics are left out until TMPDIR can be written", logging.WARNING, reason=error)
            return False
        self._used_bytes = used_bytes
        self._keys.add(key)
        return True
