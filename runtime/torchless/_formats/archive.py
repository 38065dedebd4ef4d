"""A zip file in memory, whose stored entries are read without a copy."""

import io
import re
import struct
import zipfile
import zlib

from torchless._errors import InvalidProgramError
from torchless._formats.source import span

_MACOS_CLUTTER = re.compile(r"(^|/)(__MACOSX/|\._)")


class Archive:
    """Entries are named from the folder chosen with `enter`, because that folder's own name is arbitrary."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        try:
            self._zip = zipfile.ZipFile(_Reader(data))
        except zipfile.BadZipFile as error:
            raise InvalidProgramError(f"the zip archive is damaged ({error}); is it truncated?") from error
        entries = {info.filename.replace("\\", "/"): info for info in self._zip.infolist() if not info.is_dir()}
        self.entries = {name: info for name, info in entries.items() if not _MACOS_CLUTTER.search(name)}

    def enter(self, marker: str) -> bool:
        """Moves to the outermost folder that has an entry called `marker`, if there is one."""
        found = [name for name in self.entries if name.rpartition("/")[2] == marker]
        if found:
            folder = min(found, key=len).removesuffix(marker)
            self.entries = {name[len(folder) :]: info for name, info in self.entries.items() if name.startswith(folder)}
        return bool(found)

    def read(self, name: str) -> memoryview:
        if name not in self.entries:
            raise InvalidProgramError(f"the archive has no entry {name!r}")
        info = self.entries[name]
        if info.flag_bits & 1:
            raise InvalidProgramError(f"the archive's entry {name!r} is encrypted")
        if info.compress_type != zipfile.ZIP_STORED:
            return memoryview(self._zip.read(info))
        # The local header may be padded differently from the central one; that is how torch aligns entries.
        lengths = struct.unpack("<HH", span(self._data, info.header_offset + 26, 4, f"the header of {name!r}"))
        data = span(self._data, info.header_offset + 30 + sum(lengths), info.file_size, f"the entry {name!r}")
        if info.CRC and zlib.crc32(data) != info.CRC:  # torch can be told to leave checksums at zero
            raise InvalidProgramError(f"the archive's entry {name!r} is damaged: its checksum does not match")
        return data


class _Reader(io.RawIOBase):
    """`io.BytesIO` without its copy."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        chunk = self._data[self._position : None if size < 0 else self._position + size]
        self._position += len(chunk)
        return bytes(chunk)
