"""Recognises a format by its bytes, and the files that belong with it."""

import os
import re
from pathlib import Path

from torchless._core.errors import InvalidProgramError
from torchless._formats.archive import Archive

_GIT_LFS = b"version https://git-lfs"
_BYTECODE = re.compile(r"(.*/)?bytecode\.pkl")
_SOURCE = re.compile(r"(.*/)?code/.*\.py")
# An entry of a tensor's `external_data` in protobuf's encoding: the key, then the value's length.
_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x01-\x7f])")
_SCRIPT_DATA = ("constants.pkl", "model.json")  # the second is from before PyTorch 1.3
_CHUNK = 2**22
_LONGEST_LOCATION = 2**15


def format_of(program: memoryview) -> str:
    """`pt2`, `pte`, `ptl`, `torchscript` or `onnx`."""
    head = bytes(program[:32])
    if head.startswith(b"PK\x03\x04"):
        entries = Archive(program).entries
        if any(map(_BYTECODE.fullmatch, entries)):
            return "ptl"
        is_script = any(map(_SOURCE.fullmatch, entries)) and any(name.endswith(_SCRIPT_DATA) for name in entries)
        return "torchscript" if is_script else "pt2"
    if head[4:8] == b"PTMF":
        return "ptl"
    if head[4:6] in (b"ET", b"BP") and head[6:8].isdigit():
        return "pte"
    if head[4:8] == b"FT01":
        raise InvalidProgramError(
            "this is a .ptd data file; load the .pte that goes with it, and pass this as its data"
        )
    if _is_onnx(head):
        return "onnx"
    if head.startswith(_GIT_LFS):
        raise InvalidProgramError("this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    found = f"it starts with {head[:8]!r}" if head else "it is empty"
    raise InvalidProgramError(f"the file is not a .pt2, .pte, .ptl, TorchScript, .mar or .onnx program: {found}")


def onnx_companions(program: Path) -> list[Path]:
    """The files in an `.onnx` program's own folder that it names as external data. Links may not lead out of it.

    This only searches the bytes, so that a load from the cache never imports onnx.
    """
    names: set[bytes] = set()
    with program.open("rb") as file:  # a mapping would kill this process if the file were overwritten meanwhile
        window = file.read(8)
        is_onnx = _is_onnx(window)
        while is_onnx and (chunk := file.read(_CHUNK)):
            window = window[-_LONGEST_LOCATION:] + chunk
            for match in _ONNX_LOCATION.finditer(window):
                length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
                if match.end() + length <= len(window):
                    names.add(window[match.end() : match.end() + length])
    locations = [Path(os.fsdecode(name)) for name in sorted(names) if b"\0" not in name]
    paths = [program.parent / name for name in locations if not name.is_absolute() and ".." not in name.parts]
    files = filter(os.path.isfile, paths)  # `Path.is_file` would raise on a name that is too long
    return [path for path in files if path.resolve().is_relative_to(program.parent.resolve())]


def _is_onnx(head: bytes) -> bool:
    """Whether a file starts as a ModelProto does, with its IR version.

    A flatbuffer may have the same first byte, but its second is then 0, which an IR version never is.
    """
    return head.startswith(b"\x08") and head[1:2] != b"\0"
