"""The stored exports: an archive for each family of cases, and an index that says what each was made from."""

import hashlib
import json
import lzma
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy the name "bfloat16")
import msgspec
import numpy as np

STORE = Path(__file__).parent / "store"
CONFORMANCE = Path(__file__).parents[2] / "conformance"
_INDEX = STORE / "index.json"


class Array(msgspec.Struct, array_like=True):
    dtype: str
    shape: list[int]
    data: bytes


Stored = Array | bool | int | float | str | None


class Call(msgspec.Struct, omit_defaults=True):
    inputs: list[Stored]
    outputs: list[Stored] | None
    """PyTorch's answer, or None if it rejects the inputs."""
    lenient: bool = False
    """Whether an InvalidArgumentError is as good as the answer, and a result without elements as a rejection."""


class Recording(msgspec.Struct, omit_defaults=True):
    """An exported program, and what must come of loading and calling it."""

    name: str
    program: bytes
    calls: list[Call]
    refused: str | None = None
    """Part of the message of a load that must fail."""
    precision: str = "float32"
    rounded: bool = False
    """Whether it computes on quantised values, so that its results are only near PyTorch's."""


def packed(values: list) -> list[Stored]:
    return [Array(v.dtype.name, list(v.shape), v.tobytes()) if isinstance(v, np.ndarray) else v for v in values]


def unpacked(values: list[Stored]) -> list:
    return [np.frombuffer(v.data, v.dtype).reshape(v.shape).copy() if isinstance(v, Array) else v for v in values]


def families() -> list[str]:
    return sorted(path.stem for path in (CONFORMANCE / "cases").glob("[!_]*.py"))


def source_digest(family: str) -> str:
    """Changes with the family's rows, with the inputs that they draw, and with the exporters' versions."""
    sources = [f"cases/{family}.py", "case.py", "requirements.txt"]
    return hashlib.sha256(b"".join((CONFORMANCE / source).read_bytes() for source in sources)).hexdigest()[:16]


def read_index() -> dict[str, dict]:
    """For each stored family, its `source` digest and the names of its `cases`."""
    return json.loads(_INDEX.read_text()) if _INDEX.exists() else {}


def stale_families() -> list[str]:
    """Those that were added, changed or removed since they were stored."""
    stored = {family: entry["source"] for family, entry in read_index().items() if _archive(family).exists()}
    current = {family: source_digest(family) for family in families()}
    return sorted(family for family in stored.keys() | current.keys() if stored.get(family) != current.get(family))


def read(family: str) -> list[Recording]:
    return msgspec.msgpack.decode(lzma.decompress(_archive(family).read_bytes()), type=list[Recording])


def write(family: str, recordings: list[Recording]) -> None:
    STORE.mkdir(exist_ok=True)
    _archive(family).write_bytes(lzma.compress(msgspec.msgpack.encode(recordings)))
    entry = {"source": source_digest(family), "cases": [recording.name for recording in recordings]}
    _write_index(read_index() | {family: entry})


def remove(family: str) -> None:
    _archive(family).unlink()
    _write_index({name: entry for name, entry in read_index().items() if name != family})


def _archive(family: str) -> Path:
    return STORE / f"{family}.msgpack.xz"


def _write_index(index: dict[str, dict]) -> None:
    _INDEX.write_text(json.dumps(dict(sorted(index.items())), indent=1) + "\n")
