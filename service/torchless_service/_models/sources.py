"""Where a program to load may come from: under a model root, or an upload."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from anyio import to_thread
from starlette.datastructures import FormData, UploadFile

from torchless import InvalidArgumentError, NotFoundError
from torchless_service._errors import BusyError, ForbiddenError
from torchless_service._host.settings import SUFFIXES, Source

_FILES, _OPTIONS = ("program", "data"), ("model_name", "methods", "verify", "max_batch", "precision")


def under_root(given: str, roots: Sequence[Path]) -> Path:
    """The path, if it lies under a root once every link is followed. A relative path starts from the roots."""
    if not roots:
        raise ForbiddenError("loading by path is off; upload the file, or start the server with --model-root")
    try:
        candidates = [root / given for root in roots]
        path = next((candidate for candidate in candidates if candidate.exists()), candidates[0])
        # Its folder counts too, because an .onnx file's data is looked for there.
        places = [path.resolve(), *([] if path.is_dir() else [path.parent.resolve()])]
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"{given[:200]!r} is not a usable path") from error
    if not all(any(place.is_relative_to(root.resolve()) for root in roots) for place in places):
        raise ForbiddenError(f"{given[:200]!r} is not under a --model-root")
    return path


def find_by_name(name: str, roots: Sequence[Path]) -> Source:
    """`NAME.pt2` or the like in a root, or as Triton lays it out, the files in `NAME/` or in its highest version."""
    for root in roots:
        files = [path for path in root.iterdir() if name in (path.name, path.stem) and path.is_file()]
        if not files and os.path.isdir(folder := root / name):  # noqa: PTH112  (pathlib raises on a long name)
            versions = [path for path in under_root(str(folder), roots).iterdir() if path.name.isdecimal()]
            folder = max(filter(Path.is_dir, versions), key=lambda path: int(path.name), default=folder)
            files = list(under_root(str(folder), roots).iterdir())
        if files := [path for path in sorted(files) if path.suffix.lower() in (*SUFFIXES, ".ptd")]:
            return source_among([under_root(str(path), roots) for path in files])
    raise NotFoundError(f"no program called {name!r} was named at start, or lies in a --model-root")


def source_among(files: Sequence[Path]) -> Source:
    """The one program among the files, with the rest as its data."""
    programs = [path for path in files if path.suffix.lower() in SUFFIXES or len(files) == 1]
    if len(programs) != 1:
        names = [path.name[:80] for path in files[:8]]
        raise InvalidArgumentError(f"exactly one of {names} must end in {', '.join(SUFFIXES)}")
    return Source(programs[0], [path for path in files if path != programs[0]])


@asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    folder = None
    try:
        yield (folder := Path(await to_thread.run_sync(tempfile.mkdtemp, "", "torchless-upload-")))
    except OSError as error:
        raise BusyError(f"the files cannot be read or kept: {error.strerror}; is TMPDIR full or read-only?") from error
    finally:
        if folder:
            await to_thread.run_sync(shutil.rmtree, folder, True)


def save_upload(form: FormData, folder: Path) -> tuple[Path, list[Path], dict[str, Any]]:
    """The program, its data, and the other fields."""
    if unknown := form.keys() - {*_FILES, *_OPTIONS}:
        raise InvalidArgumentError(f"unknown part {min(unknown)[:40]!r}; the parts are {', '.join(_FILES + _OPTIONS)}")
    if len(programs := form.getlist("program")) != 1:
        raise InvalidArgumentError("an upload has one file called program, as with curl -F program=@model.pt2")
    program, *data = (_save(part, folder / str(index)) for index, part in enumerate([*programs, *form.getlist("data")]))
    fields = {key: form.getlist(key) if key == "methods" else form[key] for key in _OPTIONS if form.get(key)}
    return program, data, fields


def new_file(folder: Path, sent_name: str) -> Path:
    """A place in a new folder. The name matters, since an .onnx file refers to its data by it."""
    name = PureWindowsPath(sent_name).name or "unnamed"  # Windows' rules split on both kinds of slash
    if name == ".." or not name.isprintable() or len(name.encode()) > 255:
        raise InvalidArgumentError(f"{name[:80]!r} is not a usable file name")
    folder.mkdir()
    return folder / name


def _save(part: UploadFile | str, folder: Path) -> Path:
    if not isinstance(part, UploadFile):
        raise InvalidArgumentError("program and data must be files; with curl, put @ before the name")
    with (path := new_file(folder, part.filename or "")).open("wb") as file:
        shutil.copyfileobj(part.file, file)
    return path
