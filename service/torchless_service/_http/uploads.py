"""Programs that arrive as a multipart form."""

import shutil
from pathlib import Path, PureWindowsPath
from typing import Any

from starlette.datastructures import FormData, UploadFile

from torchless import InvalidArgumentError
from torchless_service._host.assets import NAMES, POOLING
from torchless_service._host.settings import LoadOptions
from torchless_service._models.scratch import new_file

_OPTIONS = LoadOptions.__struct_fields__
_PARTS = ("program", "data", "assets", "samples", *_OPTIONS)
_POOLING_BYTES = 2048


def save_upload(form: FormData, folder: Path) -> tuple[Path, list[Path], dict[str, Any]]:
    """Saves the form's files in the folder. Returns the program, its data, and the form's other fields.

    The assets go in the program's parent folder, where a load finds them.
    """
    if unknown := form.keys() - _PARTS:
        raise InvalidArgumentError(f"unknown part {min(unknown)[:40]!r}; the parts are {', '.join(_PARTS)}")
    if len(form.getlist("program")) != 1:
        raise InvalidArgumentError("an upload has one file called program, as with curl -F program=@model.pt2")
    parts = [form["program"], *form.getlist("data")]
    program, *data = (_save(_file(part), folder / str(index)) for index, part in enumerate(parts))
    for part in form.getlist("assets"):
        _save_asset(_file(part), folder)
    for part in form.getlist("samples"):
        _save(_file(part), program.with_suffix(".samples"))
    fields = {key: form.getlist(key) if key == "methods" else form[key] for key in _OPTIONS if form.get(key)}
    return program, data, fields


def _file(part: UploadFile | str) -> UploadFile:
    if not isinstance(part, UploadFile):
        raise InvalidArgumentError("program, data, assets and samples must be files; with curl, put @ before the name")
    return part


def _save_asset(part: UploadFile, folder: Path) -> None:
    name = _asset_name(part)
    path = folder / name
    if path.exists():
        raise InvalidArgumentError(f"two of the assets are {name}")
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(part.file, file)


def _asset_name(part: UploadFile) -> str:
    """curl and browsers send a file's name without its folder, so the pooling's is also known by its content."""
    sent = PureWindowsPath(part.filename or "")
    name = sent.name.lower()
    if name not in NAMES:
        raise InvalidArgumentError(f"{sent.name[:80]!r} is not an asset; the assets are {', '.join(NAMES)}")
    start = part.file.read(_POOLING_BYTES + 1)
    part.file.seek(0)
    has_pooling = len(start) <= _POOLING_BYTES and b'"pooling_mode' in start and b'embedding_dimension"' in start
    return POOLING if name == "config.json" and (has_pooling or sent.match(POOLING)) else name


def _save(part: UploadFile, folder: Path) -> Path:
    path = new_file(folder, part.filename or "")
    if path.exists():
        raise InvalidArgumentError(f"two of the samples are called {path.name[:80]}")
    with path.open("wb") as file:
        shutil.copyfileobj(part.file, file)
    return path
