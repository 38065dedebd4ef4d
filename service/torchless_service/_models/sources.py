"""Finding a program's files under the model roots."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from torchless import InvalidArgumentError, NotFoundError
from torchless_service._errors import ForbiddenError
from torchless_service._host.assets import Assets
from torchless_service._host.settings import Source
from torchless_service._models.programs import SUFFIXES, programs_among


def under_root(given: str, roots: Sequence[Path]) -> Path:
    """The path, if it lies under a root once every link is followed. A relative path starts from the roots."""
    if not roots:
        raise ForbiddenError("loading by path is off; upload the file, or start the server with --model-root")
    try:
        candidates = [root / given for root in roots]
        path = next((candidate for candidate in candidates if candidate.exists()), candidates[0])
        places = [path.resolve()]
        if not path.is_dir():  # its folder counts too, because an .onnx file's data is looked for there
            places.append(path.parent.resolve())
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"{given[:200]!r} is not a usable path") from error
    if not all(any(place.is_relative_to(root.resolve()) for root in roots) for place in places):
        raise ForbiddenError(f"{given[:200]!r} is not under a --model-root")
    return path


def assets_under_root(program: Path, roots: Sequence[Path]) -> Assets:
    """The program's assets. One that lies outside the roots once every link is followed is never read."""
    assets = Assets.beside(program)
    real_roots = [root.resolve() for root in roots]
    outside = [name for name, path in assets.files.items() if not any(map(path.resolve().is_relative_to, real_roots))]
    return assets.without(dict.fromkeys(outside, "is not under a --model-root"))


def find_by_name(name: str, roots: Sequence[Path]) -> Source:
    """`NAME.pt2` or the like in a root, or as Triton lays it out, the files in `NAME/` or in its highest version."""
    for root in roots:
        files = [path for path in root.iterdir() if name in (path.name, path.stem) and path.is_file()]
        folder = root / name
        if not files and os.path.isdir(folder):  # noqa: PTH112  (pathlib raises on a long name)
            versions = [path for path in under_root(str(folder), roots).iterdir() if path.name.isdecimal()]
            folder = max(filter(Path.is_dir, versions), key=lambda path: int(path.name), default=folder)
            files = list(under_root(str(folder), roots).iterdir())
        programs = programs_among(files, one_model=True)
        files = [path for path in sorted(files) if path in programs or path.suffix.lower() == ".ptd"]
        if files:
            source = source_among([under_root(str(path), roots) for path in files])
            return dataclasses.replace(source, assets=assets_under_root(source.path, roots))
    raise NotFoundError(f"no program called {name!r} was named at start, or lies in a --model-root")


def source_among(files: Sequence[Path]) -> Source:
    """The one program among the files, with the rest as its data."""
    programs = files if len(files) == 1 else programs_among(files, one_model=True)
    if len(programs) != 1:
        names = [path.name[:80] for path in files[:8]]
        raise InvalidArgumentError(f"exactly one of {names} must end in {', '.join(SUFFIXES)}")
    return Source(programs[0], [path for path in files if path != programs[0]])
