"""Where a program to load may come from: under a model root, or an upload."""

import shutil
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from starlette.datastructures import FormData, UploadFile

from torchless import InvalidArgumentError
from torchless_service._errors import ForbiddenError
from torchless_service._settings import Source

_PARTS = ("program", "data", "model_name", "methods", "verify")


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


def save_upload(form: FormData, folder: Path) -> Source:
    if unknown := form.keys() - _PARTS:
        raise InvalidArgumentError(f"unknown part {min(unknown)[:40]!r}; the parts are {', '.join(_PARTS)}")
    programs, texts = form.getlist("program"), [*form.getlist("model_name"), *form.getlist("methods")]
    if len(programs) != 1 or not all(isinstance(text, str) for text in texts):
        raise InvalidArgumentError(
            "an upload has one file called program (curl -F program=@model.pt2), and text options"
        )
    program, *data = (_save(part, folder / str(index)) for index, part in enumerate([*programs, *form.getlist("data")]))
    model_name = str(form.get("model_name") or "") or None
    methods = [str(name) for name in form.getlist("methods")] or None
    if (verify := str(form.get("verify", "false")).lower()) not in ("true", "false", "1", "0"):
        raise InvalidArgumentError(f"verify must be true or false, not {verify[:40]!r}")
    return Source(program, data, model_name, methods, verify in ("true", "1"))


def _save(part: UploadFile | str, folder: Path) -> Path:
    if not isinstance(part, UploadFile):
        raise InvalidArgumentError("program and data must be files; with curl, put @ before the name")
    # The name matters, since an .onnx file refers to its data by it. Windows' rules split on both kinds of slash.
    name = PureWindowsPath(part.filename or "").name or "unnamed"
    if name == ".." or "\0" in name or len(name.encode(errors="replace")) > 255:
        raise InvalidArgumentError(f"{name[:80]!r} is not a usable file name")
    folder.mkdir()
    with (folder / name).open("wb") as file:
        shutil.copyfileobj(part.file, file)
    return folder / name
