"""What the state directory holds for one handle."""

import dataclasses
import hashlib
import os
import shutil
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

import torchless
from torchless_service._host.settings import Source


class File(msgspec.Struct, frozen=True):
    path: Annotated[str, msgspec.Meta(pattern=r"\A\d+(/(?!\.\.(/|\Z))[^/\0]+)+\Z")]
    """Inside the version's folder."""
    sha256: str


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    handle: str
    version: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    kind: Literal["stored", "named", "deleted"]
    """The last two are for the handle of a program named at start: it serves that program, or nothing."""
    generated: bool = False
    """The server chose the handle."""
    files: tuple[File, ...] = ()
    """The program, then its data."""
    companions: tuple[File, ...] = ()
    """What loading finds by itself beside the program."""
    model_name: str | None = None
    methods: list[str] | None = None
    verify: bool = False
    max_batch: int | None = None
    precision: str | None = None

    @classmethod
    def decode(cls, text: bytes) -> Self:
        try:
            record = msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise torchless.LoadError(f"its record is damaged ({error})", "InvalidProgram") from error
        if record.kind == "stored" and not record.files:
            raise torchless.LoadError("its record names no file", "InvalidProgram")
        return record

    @classmethod
    def of_copy(cls, handle: str, generated: bool, source: Source, folder: Path) -> Self:
        """Copies the source's files into `folder`, and syncs them."""
        program, given = source.path, [source.path, *dict.fromkeys(source.data)]
        for path in given:
            if not (path.is_file() and os.access(path, os.R_OK)):
                raise torchless.NotFoundError(f"no such file, or it cannot be read: {path}")
        files = tuple(_copy(path, folder, f"{index}/{path.name}") for index, path in enumerate(given))
        beside = [path for path in torchless.companions(program) if path.name not in {each.name for each in given}]
        companions = tuple(_copy(path, folder, f"0/{path.relative_to(program.parent)}") for path in beside)
        sync(*(path for path in folder.rglob("*") if path.is_dir()))
        options = {name: getattr(source, name) for name in _OPTIONS}
        return cls(handle, folder.name, "stored", generated, files, companions, **options)

    def source(self, folder: Path) -> Source:
        program, *data = (folder / file.path for file in self.files)
        return Source(program, data, **{name: getattr(self, name) for name in _OPTIONS})

    def require_intact(self, folder: Path) -> None:
        for file in (*self.files, *self.companions):
            if _digest(folder / file.path) != file.sha256:
                raise torchless.LoadError(f"the stored file {file.path!r} is damaged", "InvalidProgram")


_OPTIONS = [field.name for field in dataclasses.fields(Source) if field.name not in ("path", "data")]


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _copy(original: Path, folder: Path, place: str) -> File:
    (copy := folder / place).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(original, copy)
    sync(copy)
    return File(place, _digest(copy))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
