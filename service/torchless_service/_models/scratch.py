"""The temporary files that hold a program which has arrived in a request."""

import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path, PureWindowsPath

from anyio import to_thread

from torchless import InvalidArgumentError
from torchless_service._errors import BusyError


@asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    folder = None
    try:
        folder = Path(await to_thread.run_sync(lambda: tempfile.mkdtemp(prefix="torchless-upload-")))
        yield folder
    except OSError as error:
        raise BusyError(f"the files cannot be read or kept: {error.strerror}; is TMPDIR full or read-only?") from error
    finally:
        if folder:
            await to_thread.run_sync(lambda: shutil.rmtree(folder, ignore_errors=True))


def new_file(folder: Path, sent_name: str) -> Path:
    """Makes the folder, and returns a path in it. The name is kept, since an .onnx file refers to its data by name."""
    name = PureWindowsPath(sent_name).name or "unnamed"  # Windows' rules split on both kinds of slash
    if name == ".." or not name.isprintable() or len(name.encode()) > 255:
        raise InvalidArgumentError(f"{name[:80]!r} is not a usable file name")
    folder.mkdir(exist_ok=True)
    return folder / name
