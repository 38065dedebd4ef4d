"""Finds the models of a `--model-repository`. It may be a working directory, so whatever is no model is left alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchless_service._host.settings import Source
from torchless_service._models.programs import SUFFIXES, is_from_torchserve, programs_among

_MAX_HANDLE = 128
_ONNX_FOLDER = "onnx"


class _UnclearError(Exception):
    """A folder has programs, but none can be chosen."""


@dataclass
class Listing:
    programs: dict[str, Source] = field(default_factory=dict)
    """By handle."""
    passed_over: dict[Path, str] = field(default_factory=dict)
    """The files and folders that look like models and are not served, each with the reason."""


def list_repositories(repositories: Sequence[Path], taken: Sequence[str] = ()) -> Listing:
    """`taken` has the handles that are in use already. Of two models with one handle, the first keeps it."""
    listing = Listing()
    for repository in dict.fromkeys(repositories):
        found = _models_in(repository, listing.passed_over)
        if not found:
            listing.passed_over[repository] = f"neither it nor a folder in it has a model ({', '.join(SUFFIXES)})"
        for entry, handle in _handles_of(list(found)).items():
            if len(handle) > _MAX_HANDLE or not handle.isprintable() or not handle.strip():
                listing.passed_over[entry] = f"a handle is a printable name of up to {_MAX_HANDLE} characters"
            elif handle in taken or handle in listing.programs:
                listing.passed_over[entry] = f"another program has the handle {handle!r}; rename one"
            else:
                listing.programs[handle] = found[entry]
    return listing


def programs_in(folder: Path, one_model: bool = False) -> list[Path]:
    """Those that lie directly in it."""
    return programs_among(_visible(folder), one_model)


def data_beside(program: Path) -> list[Path]:
    """For an ExecuTorch program, the `.ptd` of its own name, or else those that share a name with no `.pte`."""
    if _identifier(program) not in (b"ET", b"BP"):
        return []
    own = program.with_suffix(".ptd")
    if own.is_file():
        return [own]
    unclaimed = [path for path in sorted(program.parent.glob("*.ptd")) if not path.with_suffix(".pte").exists()]
    return [path for path in unclaimed if path.is_file() and _identifier(path) == b"FT"]


def _models_in(repository: Path, passed_over: dict[Path, str]) -> dict[Path, Source]:
    """By the file or folder that stands for each."""
    found = {}
    files = programs_in(repository)
    for entry in _visible(repository):
        try:
            program = entry if entry in files else _program_of_model(entry)
            if program:
                found[entry] = Source(program, data_beside(program) or _linked_data(program), is_optional=True)
        except _UnclearError as error:
            passed_over[entry] = str(error)
        except OSError as error:
            passed_over[entry] = f"{error.filename} cannot be read: {error.strerror}"
    return found


def _handles_of(entries: Sequence[Path]) -> dict[Path, str]:
    """A file's handle is its stem, unless another model would have the same."""
    short = {entry: entry.name if entry.is_dir() else entry.stem for entry in entries}
    counts = Counter(short.values())
    return {entry: name if counts[name] == 1 else entry.name for entry, name in short.items()}


def _program_of_model(folder: Path) -> Path | None:
    """That of the highest version that has one, or else the folder's own."""
    if not folder.is_dir():
        return None
    versions = [path for path in _visible(folder) if path.name.isdecimal() and path.is_dir()]
    versions.sort(key=lambda path: int(path.name), reverse=True)
    return next(filter(None, map(_program_of_version, [*versions, folder])), None)


def _program_of_version(folder: Path) -> Path | None:
    programs = programs_in(folder, one_model=True)
    if all(map(is_from_torchserve, programs)) and (folder / _ONNX_FOLDER).is_dir():
        programs = programs_in(folder / _ONNX_FOLDER, one_model=True) or programs
    # The hub keeps variants such as `model_quantized.onnx` beside `model.onnx`.
    if all(path.match("model*.onnx") for path in programs):
        programs = [path for path in programs if path.stem == "model"] or programs
    if len(programs) > 1:
        names = ", ".join(path.name for path in programs[:8])
        raise _UnclearError(f"{programs[0].parent} has several programs ({names}); give each a folder of its own")
    return programs[0] if programs else None


def _linked_data(program: Path) -> list[Path]:
    """A load follows no link to an `.onnx` file's data by itself, and a Hugging Face snapshot has only links."""
    if program.suffix.lower() != ".onnx":
        return []
    prefixes = (f"{program.name}_data", f"{program.name}.data")
    return [path for path in _visible(program.parent) if path.name.startswith(prefixes) and path.is_symlink()]


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _identifier(path: Path) -> bytes:
    """The letters by which a flatbuffer says what it is."""
    with path.open("rb") as file:
        return file.read(6)[4:]
