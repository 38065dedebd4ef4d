"""TorchServe's model archive: a zip with a manifest, a model, and a handler's Python, which is never run."""

import msgspec

from torchless._core.errors import InvalidProgramError
from torchless._formats.archive import Archive
from torchless._formats.source import malformed_as

MANIFEST = "MAR-INF/MANIFEST.json"


class _Model(msgspec.Struct, rename="camel"):
    serialized_file: str | None = None
    model_file: str | None = None


class _Manifest(msgspec.Struct):
    model: _Model


def program_inside(data: memoryview, max_bytes: int | None = None) -> memoryview | None:
    """None unless the file is a model archive."""
    archive = Archive(data, max_bytes) if bytes(data[:4]) == b"PK\x03\x04" else None
    if archive is None or MANIFEST not in archive.entries:
        return None
    with malformed_as("the archive's manifest", msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        model = msgspec.json.decode(archive.document(MANIFEST), type=_Manifest).model
    if model.model_file:
        raise _eager(f"its model is the Python in {model.model_file[:80]}")
    if not model.serialized_file:
        raise _eager("only its handler knows how to make its model")
    if model.serialized_file.endswith((".safetensors", ".bin")) and "config.json" in archive.entries:
        raise InvalidProgramError(
            "this .mar holds a Hugging Face checkpoint, and no graph; where PyTorch is, unzip it to a folder and run "
            "`torchless export FOLDER DIR`"
        )
    return archive.read(model.serialized_file)


def _eager(reason: str) -> InvalidProgramError:
    return InvalidProgramError(
        f"this .mar holds no graph, since {reason}. Unzip it where PyTorch is, make the model, and run "
        "`model.load_state_dict(torch.load(checkpoint))` and "
        "`torch.export.save(torch.export.export(model.eval(), example_inputs), 'model.pt2')`"
    )
