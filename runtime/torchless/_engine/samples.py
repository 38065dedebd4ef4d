"""The inputs that a user supplies for checking a graph or a provider, and for measuring a reduced precision."""

import glob
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from torchless._core.dtypes import Array
from torchless._core.errors import InvalidArgumentError
from torchless._core.machine import CPU
from torchless._core.manifest import Request
from torchless._core.signature import Bundle, Value

Sample: TypeAlias = list[Value] | dict[str, Array]
"""A call's inputs, in order or by name."""
Samples: TypeAlias = dict[str, list[Sample]]

_SUFFIXES = (".safetensors", ".jpg", ".jpeg", ".png", ".webp", ".txt", ".tsv")

HOW_TO_SUPPLY = "save real inputs, by name, as {folder}/{method}.safetensors beside the program, or pass samples="


def must_be_usable(request: Request) -> bool:
    """Whether samples decide if this load is refused, so that one which cannot be used is an error."""
    return request.precision != "float32" or request.providers != (CPU,)


def samples_for(program: Path, given: Mapping[str, Sequence[Bundle]] | None, strict: bool) -> Samples:
    """Those given, or else the files `METHOD.safetensors` and `METHOD.*.safetensors` in the folder `STEM.samples`.

    A file that cannot be read raises InvalidArgumentError if `strict`, and otherwise counts as a sample with no inputs.
    """
    if given is not None:
        return {method: [list(bundle.inputs) for bundle in bundles] for method, bundles in given.items()}
    found: Samples = {}
    for path in sample_files(program):
        if path.suffix == ".safetensors":
            found.setdefault(path.name.partition(".")[0], []).append(_read(path, strict))
    return found


def sample_files(program: Path) -> list[Path]:
    """Pictures and texts are among them, for a task to read. Links may not lead out of the program's folder."""
    paths = sorted(program.parent.glob(f"{glob.escape(program.stem)}.samples/[!.]*"))
    paths = [path for path in paths if path.suffix.lower() in _SUFFIXES]
    return [path for path in paths if path.is_file() and path.resolve().is_relative_to(program.parent.resolve())]


def digest_of(samples: Samples) -> str:
    digest = hashlib.sha256()
    for method, calls in sorted(samples.items()):
        for number, sample in enumerate(calls):
            for key, value in sorted(sample.items()) if isinstance(sample, dict) else enumerate(sample):
                is_tensor = isinstance(value, np.ndarray)
                array = np.asarray(value if is_tensor else repr(value))
                digest.update(repr((method, number, key, array.dtype, array.shape)).encode() + array.tobytes())
    return digest.hexdigest()


def _read(path: Path, strict: bool) -> dict[str, Array]:
    try:
        return safetensors.numpy.load(path.read_bytes())
    except (safetensors.SafetensorError, KeyError, OSError) as error:
        if not strict:
            return {}
        raise InvalidArgumentError(f"the sample {path} is not a safetensors file that can be read: {error}") from error
