"""Finds the models of a `--model-repository`. It may be a working directory, so whatever is no model is left alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torchless import InvalidArgumentError
from torchless_service._host.settings import Source
from torchless_service._models.handles import MAX_HANDLE, is_valid_handle, version_number
from torchless_service._models.programs import SUFFIXES, is_from_torchserve, programs_among
from torchless_service._models.version_policy import VersionPolicy

_ONNX_FOLDER = "onnx"


class _Selection(NamedTuple):
    selected: dict[int, Source]
    unselected: dict[int, Source]


@dataclass
class Listing:
    programs: dict[str, dict[int, Source]] = field(default_factory=dict)
    """By handle, and then by version."""
    unselected: dict[str, dict[int, Source]] = field(default_factory=dict)
    """Likewise, the versions that a policy leaves out."""
    passed_over: dict[Path, str] = field(default_factory=dict)
    """The files and folders that look like models and are not served, each with the reason."""
    faults: dict[tuple[str, int | None], str] = field(default_factory=dict)
    """The reasons that concern a model's own folder, by its name and the version. None is for all its versions."""

    def faults_of(self, handle: str) -> dict[int | None, str]:
        return {number: reason for (name, number), reason in self.faults.items() if name == handle}

    @contextmanager
    def passing_over(self, model: Path, number: int | None = None, path: Path | None = None) -> Iterator[None]:
        """Notes why a model cannot be listed, or why the version of it at `path` cannot."""
        try:
            yield
        except (InvalidArgumentError, OSError) as error:
            reason = f"{error.filename} cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error)
            self.passed_over[path or model] = reason
            self.faults[model.name, number] = reason


def list_repositories(
    repositories: Sequence[Path], taken: Sequence[str] = (), policy: VersionPolicy | None = None
) -> Listing:
    """`taken` has the handles that are in use already. Of two models with one handle, the first keeps it.

    A `policy` takes the place of the one in each model's `config.pbtxt`.
    """
    listing = Listing()
    for repository in dict.fromkeys(repositories):
        found = _models_in(repository, listing, policy)
        if not found:
            listing.passed_over[repository] = f"neither it nor a folder in it has a model ({', '.join(SUFFIXES)})"
        for entry, handle in _handles_of(list(found)).items():
            if not is_valid_handle(handle):
                listing.passed_over[entry] = f"a handle is a printable name of up to {MAX_HANDLE} characters"
            elif handle in taken or handle in listing.programs:
                listing.passed_over[entry] = f"another program has the handle {handle!r}; rename one"
            else:
                listing.programs[handle], listing.unselected[handle] = found[entry]
    return listing


def programs_in(folder: Path, one_model: bool = False) -> list[Path]:
    """Those that lie directly in it."""
    return programs_among(_visible(folder), one_model)


def version_folders(folder: Path) -> dict[int, Path]:
    """The numbered folders in a model's folder."""
    folders: dict[int, Path] = {}
    for path in _visible(folder):
        number = version_number(path.name)
        if number is not None and path.is_dir() and folders.setdefault(number, path) != path:
            raise InvalidArgumentError(f"{folders[number]} and {path} are both version {number}; rename one")
    return folders


def data_beside(program: Path) -> list[Path]:
    """For an ExecuTorch program, the `.ptd` of its own name, or else those that share a name with no `.pte`."""
    if _identifier(program) not in (b"ET", b"BP"):
        return []
    own = program.with_suffix(".ptd")
    if own.is_file():
        return [own]
    unclaimed = [path for path in sorted(program.parent.glob("*.ptd")) if not path.with_suffix(".pte").exists()]
    return [path for path in unclaimed if path.is_file() and _identifier(path) == b"FT"]


def _models_in(repository: Path, listing: Listing, policy: VersionPolicy | None) -> dict[Path, _Selection]:
    """The versions of each, by the file or folder that stands for it."""
    found = {}
    files = programs_in(repository)
    for entry in _visible(repository):
        with listing.passing_over(entry):
            versions = {1: _source_of(entry)} if entry in files else _versions_in(entry, listing)
            if versions:
                selected = (policy or VersionPolicy.in_folder(entry)).select(versions)
                found[entry] = _Selection(selected, {number: versions[number] for number in versions.keys() - selected})
    return found


def _handles_of(entries: Sequence[Path]) -> dict[Path, str]:
    """A file's handle is its stem, unless another model would have the same."""
    short = {entry: entry.name if entry.is_dir() else entry.stem for entry in entries}
    counts = Counter(short.values())
    return {entry: name if counts[name] == 1 else entry.name for entry, name in short.items()}


def _versions_in(folder: Path, listing: Listing) -> dict[int, Source]:
    """The numbered folders that have a program, or else the folder's own program as version 1."""
    if not folder.is_dir():
        return {}
    versions = {}
    numbered = version_folders(folder)
    for number, path in numbered.items():
        with listing.passing_over(folder, number, path):
            if program := _program_in(path):
                versions[number] = _source_of(program)
    if versions or listing.passed_over.keys() & numbered.values():
        return versions
    program = _program_in(folder)
    return {1: _source_of(program)} if program else {}


def _source_of(program: Path) -> Source:
    return Source(program, data_beside(program) or _linked_data(program), is_optional=True)


def _program_in(folder: Path) -> Path | None:
    programs = programs_in(folder, one_model=True)
    if all(map(is_from_torchserve, programs)) and (folder / _ONNX_FOLDER).is_dir():
        programs = programs_in(folder / _ONNX_FOLDER, one_model=True) or programs
    # The hub keeps variants such as `model_quantized.onnx` beside `model.onnx`.
    if all(path.match("model*.onnx") for path in programs):
        programs = [path for path in programs if path.stem == "model"] or programs
    if len(programs) > 1:
        names = ", ".join(path.name for path in programs[:8])
        raise InvalidArgumentError(f"{programs[0].parent} has several programs ({names}); give each its own folder")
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
