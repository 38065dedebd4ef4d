"""What a TorchServe `.mar` holds besides its program."""

import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from torchless_service._host.assets import MAX_BYTES, NAMES, TOO_LARGE, Assets

_MANIFEST = "MAR-INF/MANIFEST.json"
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


class ModelArchive(NamedTuple):
    handler: str
    assets: Assets


class _Model(msgspec.Struct):
    handler: object = None


class _Manifest(msgspec.Struct):
    model: _Model


def is_model_archive(path: Path) -> bool:
    return _MANIFEST in entries_of(path)


def entries_of(path: Path) -> list[str]:
    """The names in a zip file. Any other file has none."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (OSError, ValueError, *_UNREADABLE):
        return []


@contextmanager
def unpacked(path: Path) -> Iterator[ModelArchive]:
    """For an archive that has loaded. Its extra files that are assets lie in a temporary folder meanwhile."""
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
        handler = msgspec.json.decode(archive.read(_MANIFEST), type=_Manifest).model.handler
        files = {name: Path(folder, str(index)) for index, name in enumerate(NAMES) if name in archive.namelist()}
        faults = {name: fault for name, copy in files.items() if (fault := _extract(archive, name, copy))}
        yield ModelArchive(str(handler), Assets(files).without(faults))


def _extract(archive: zipfile.ZipFile, name: str, copy: Path) -> str | None:
    """Returns why that fails, if it does."""
    if archive.getinfo(name).file_size > MAX_BYTES:
        return TOO_LARGE
    try:
        with archive.open(name) as entry:
            copy.write_bytes(entry.read(MAX_BYTES))
    except _UNREADABLE:
        return "is damaged in the .mar"
    return None
