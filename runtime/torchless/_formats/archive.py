"""A zip file in memory, whose stored entries are read without a copy. An entry's name is never used as a path."""

from __future__ import annotations

import io
import re
import struct
import zipfile
import zlib

from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.limits import require_within
from torchless._formats.source import malformed_as, span

_MACOS_CLUTTER = re.compile(r"(^|/)(__MACOSX/|\._)")
# Once parsed, JSON or a pickle takes up to this many times its size. Small documents are not counted.
_PARSED_GROWTH = 32
_SMALL_DOCUMENT = 2**21


class Archive:
    """Entries are named from the folder chosen with `enter`, because that folder's own name is arbitrary.

    The inflated entries of this archive and of all the archives inside it must together fit in `max_bytes`.
    """

    def __init__(self, data: memoryview, max_bytes: int | None = None, outer: Archive | None = None) -> None:
        self._data = data
        self._max_bytes = max_bytes
        self._contents: dict[zipfile.ZipInfo, memoryview] = {}
        try:
            infos = zipfile.ZipFile(_Reader(data)).infolist()
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
            raise InvalidProgramError(f"the zip archive is damaged ({error}); is it truncated?") from error
        if sum(info.compress_size for info in infos) > len(data):
            raise InvalidProgramError("the zip archive is damaged: its entries overlap, or it is truncated")
        self._inflated: list[int] = outer._inflated if outer else []
        self._inflated.append(sum(info.file_size for info in infos if info.compress_type != zipfile.ZIP_STORED))
        require_within(max_bytes, sum(self._inflated), "the archive's entries, once inflated,")
        entries = {info.filename.replace("\\", "/"): info for info in infos if not info.filename.endswith("/")}
        self.entries = {name: info for name, info in entries.items() if not _MACOS_CLUTTER.search(name)}

    def enter(self, marker: str) -> bool:
        """Moves to the outermost folder that has an entry called `marker`, if there is one."""
        found = [name for name in self.entries if name.rpartition("/")[2] == marker]
        if found:
            folder = min(found, key=len).removesuffix(marker)
            self.entries = {name[len(folder) :]: info for name, info in self.entries.items() if name.startswith(folder)}
        return bool(found)

    def read(self, name: str) -> memoryview:
        info = self._info(name)
        if info not in self._contents:
            self._contents[info] = self._unpacked(name, info)
        return self._contents[info]

    def document(self, name: str) -> bytes:
        """Reads an entry that is about to be parsed, unless parsing it could take more than `max_bytes`."""
        size = self._info(name).file_size
        if size > _SMALL_DOCUMENT:
            require_within(self._max_bytes, _PARSED_GROWTH * size, f"parsing the archive's entry {name!r}")
        return bytes(self._unpacked(name, self._info(name)))

    def inside(self, name: str) -> Archive:
        """The archive that an entry holds."""
        return Archive(self.read(name), self._max_bytes, self)

    def _info(self, name: str) -> zipfile.ZipInfo:
        if name not in self.entries:
            raise InvalidProgramError(f"the archive has no entry {name!r}")
        return self.entries[name]

    def _unpacked(self, name: str, info: zipfile.ZipInfo) -> memoryview:
        if info.flag_bits & 1:
            raise InvalidProgramError(f"the archive's entry {name!r} is encrypted")
        # The local header may be padded differently from the central one; that is how torch aligns entries.
        lengths = struct.unpack("<HH", span(self._data, info.header_offset + 26, 4, f"the header of {name!r}"))
        data = span(self._data, info.header_offset + 30 + sum(lengths), info.compress_size, f"the entry {name!r}")
        if info.compress_type == zipfile.ZIP_DEFLATED:  # `zipfile` would inflate past the size that the entry declares
            with malformed_as(f"the archive's entry {name!r}", zlib.error, OverflowError):
                data = memoryview(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, info.file_size + 1))
        elif info.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedError(f"the archive's entry {name!r} is neither stored nor deflated; zip it with deflate")
        if len(data) != info.file_size:
            raise InvalidProgramError(f"the archive's entry {name!r} is damaged: it is not the size that it declares")
        if info.CRC and zlib.crc32(data) != info.CRC:  # torch can be told to leave checksums at zero
            raise InvalidProgramError(f"the archive's entry {name!r} is damaged: its checksum does not match")
        return data


class _Reader(io.RawIOBase):
    """`io.BytesIO` without its copy."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._data)}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        chunk = self._data[self._position : None if size < 0 else self._position + size]
        self._position += len(chunk)
        return bytes(chunk)
