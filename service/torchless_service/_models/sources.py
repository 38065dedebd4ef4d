"""Finding a program's files under the model roots."""

import dataclasses
import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from torchless import InvalidArgumentError, NotFoundError
from torchless_service._errors import ForbiddenError
from torchless_service._host.assets import Assets
from torchless_service._host.settings import Source
from torchless_service._models.programs import SUFFIXES, programs_among
from torchless_service._models.repository import version_folders
from torchless_service._models.version_policy import VersionPolicy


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


def find_by_name(name: str, roots: Sequence[Path], policy: VersionPolicy | None) -> dict[int, Source]:
    """`NAME.pt2` or the like in a root, or as Triton lays it out, the files in `NAME/` or in its versions."""
    for root in roots:
        listed = {1: [path for path in root.iterdir() if name in (path.name, path.stem) and path.is_file()]}
        folder = root / name
        if not listed[1] and os.path.isdir(folder):  # noqa: PTH112  (pathlib raises on a long name)
            folders = version_folders(under_root(str(folder), roots)) or {1: folder}
            listed = {number: list(under_root(str(path), roots).iterdir()) for number, path in folders.items()}
            policy = policy or VersionPolicy.in_folder(folder)
        found = {number: files for number, paths in listed.items() if (files := _program_and_data(paths))}
        if found:
            selected = (policy or VersionPolicy()).select(found)
            return _sources_under_root(selected, roots)
    raise NotFoundError(f"no program called {name!r} was named at start, or lies in a --model-root")


def _program_and_data(paths: Sequence[Path]) -> list[Path]:
    programs = programs_among(paths, one_model=True)
    return [path for path in sorted(paths) if path in programs or path.suffix.lower() == ".ptd"]


def _sources_under_root(versions: dict[int, list[Path]], roots: Sequence[Path]) -> dict[int, Source]:
    """Only the highest version must be clear. An older one that is not is left out."""
    sources = {}
    for number, files in versions.items():
        with nullcontext() if number == max(versions) else suppress(InvalidArgumentError, ForbiddenError):
            source = source_among([under_root(str(path), roots) for path in files])
            sources[number] = dataclasses.replace(source, assets=assets_under_root(source.path, roots))
    return sources


def source_among(files: Sequence[Path]) -> Source:
    """The one program among the files, with the rest as its data."""
    programs = files if len(files) == 1 else programs_among(files, one_model=True)
    if len(programs) != 1:
        names = [path.name[:80] for path in files[:8]]
        raise InvalidArgumentError(f"exactly one of {names} must end in {', '.join(SUFFIXES)}")
    return Source(programs[0], [path for path in files if path != programs[0]])
