"""What the state directory holds for one version of a handle."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

import torchless
from torchless_service._host.assets import NAMES, Assets
from torchless_service._host.settings import LoadOptions, Source

_ASSET_FOLDER = "00"
"""The program's folder is `0`, and those of its data count up from there."""
_ASSET_NAMES = {f"{_ASSET_FOLDER}/{name}": name for name in NAMES}


class File(msgspec.Struct, frozen=True):
    path: Annotated[str, msgspec.Meta(pattern=r"\A\d+(/(?!\.\.(/|\Z))[^/\0]+)+\Z")]
    """The file's place inside the record's folder."""
    sha256: str


class Record(LoadOptions, frozen=True, forbid_unknown_fields=True):
    """A version's files, followed by the options that they were loaded with."""

    handle: str
    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")] = msgspec.field(name="version")
    """The name of the folder that has its files."""
    kind: Literal["stored", "named", "gone", "deleted"]
    """The last three concern a program that a start finds by itself.

    It has been read again, has left its repository, or has been deleted by a request. Only the last outlasts a start.
    """
    generated: bool = False
    """Whether the server chose the handle."""
    files: tuple[File, ...] = ()
    """The program, then its data."""
    companions: tuple[File, ...] = ()
    """The files that loading finds by itself beside the program, and its assets."""

    def fields(self) -> dict[str, object]:
        """Leaves out `task` unless it is set, since release 0.1.0 refuses a record with a field that it lacks."""
        fields: dict[str, object] = msgspec.to_builtins(self)
        if self.task is None:
            del fields["task"]
        return fields

    @classmethod
    def of_copy(cls, handle: str, source: Source, folder: Path) -> Self:
        """Copies the source's files into `folder`, and flushes them to disk."""
        program = source.path
        given = [program, *dict.fromkeys(source.data)]
        for path in given:
            if not (path.is_file() and os.access(path, os.R_OK)):
                raise torchless.NotFoundError(f"no such file, or it cannot be read: {path}")
        files = tuple(_copy(path, folder, f"{index}/{path.name}") for index, path in enumerate(given))
        given_names = {path.name for path in given}
        beside = [path for path in torchless.companions(program) if path.name not in given_names]
        companions = tuple(_copy(path, folder, f"0/{path.relative_to(program.parent)}") for path in beside)
        companions += _copy_assets(source.find_assets(), folder)
        fsync(*(path for path in folder.rglob("*") if path.is_dir()))
        options = msgspec.structs.asdict(source.options)
        return cls(handle, folder.name, "stored", False, files, companions, **options)

    def source(self, folder: Path) -> Source:
        """It reads the assets, to find any that have been damaged."""
        program, *data = (folder / file.path for file in self.files)
        options = msgspec.convert(msgspec.structs.asdict(self), LoadOptions)
        return Source(program, data, options, self._assets(folder))

    def require_intact(self, folder: Path) -> None:
        for file in (*self.files, *self.companions):
            if file.path not in _ASSET_NAMES and _digest(folder / file.path) != file.sha256:
                raise torchless.LoadError(f"the stored file {file.path!r} is damaged", "InvalidProgram")

    def _assets(self, folder: Path) -> Assets:
        stored = {_ASSET_NAMES[file.path]: file for file in self.companions if file.path in _ASSET_NAMES}
        assets = Assets({name: folder / file.path for name, file in stored.items()})
        return assets.without({name: fault for name, file in stored.items() if (fault := _fault_of(file, folder))})


def fsync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _copy(original: Path, folder: Path, place: str) -> File:
    copy = folder / place
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(original, copy)
    fsync(copy)
    return File(place, _digest(copy))


def _copy_assets(assets: Assets, folder: Path) -> tuple[File, ...]:
    """An asset that cannot be used is stored as an empty file, so that it costs its task wherever it is loaded."""
    originals = dict(assets.files) | dict.fromkeys(assets.faults, Path(os.devnull))
    return tuple(_copy(path, folder, f"{_ASSET_FOLDER}/{name}") for name, path in originals.items())


def _fault_of(asset: File, folder: Path) -> str | None:
    path = folder / asset.path
    if not path.is_file() or _digest(path) != asset.sha256:
        return "is damaged in the state directory"
    return None if path.stat().st_size else "was empty, too large or out of reach when it was stored"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
