"""Tells programs from the other files that lie among them."""

from collections.abc import Sequence
from pathlib import Path

from torchless_service._host.model_archives import entries_of

_EXPORTED = (".pt2", ".pte", ".bpte", ".ptl", ".onnx")
_SCRIPTED = (".pt", ".pth", ".ts", ".jit", ".torchscript")
SUFFIXES = (*_EXPORTED, ".mar", ".pt")
"""For messages."""


def programs_among(paths: Sequence[Path], one_model: bool = False) -> list[Path]:
    """TorchScript and a `.mar` give way to an export of the same stem, or to any if the files are of `one_model`.

    Such an export has usually been made from them. A link that leads nowhere counts, so that it is reported.
    """
    exported = [path for path in paths if path.suffix.lower() in _EXPORTED and (path.is_file() or not path.exists())]
    if exported and one_model:
        return exported
    stems = {path.stem for path in exported}
    return [path for path in paths if path in exported or (path.stem not in stems and is_from_torchserve(path))]


def is_from_torchserve(path: Path) -> bool:
    """A checkpoint has the same suffixes as TorchScript, and no constants."""
    if path.suffix.lower() in _SCRIPTED:
        return path.is_file() and any(name.endswith("/constants.pkl") for name in entries_of(path))
    return path.suffix.lower() == ".mar" and path.is_file()
