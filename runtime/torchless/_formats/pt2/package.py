"""Finds a model's graph and weights in each layout that torch has used for the archive."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchless._core.dtypes import Array
from torchless._core.errors import InvalidProgramError, NotFoundError, UnsupportedError
from torchless._formats import torch_save
from torchless._formats.archive import Archive
from torchless._formats.pt2 import documents
from torchless._formats.pt2.schema import Json, tensor_type
from torchless._formats.source import malformed_as, require, strided, typed
from torchless._formats.torch_save import Wrapper
from torchless._graph.ir import Layout

_SCHEMAS = range(5, 9)
_FLAT_GRAPH = "serialized_exported_program.json"

Tensors = dict[str, Array | Wrapper | UnsupportedError]


@dataclass(frozen=True)
class Package:
    program: Json
    tensors: Tensors
    """Parameters, buffers and constants by name. One that cannot be read matters only if the graph takes it."""
    samples: Any
    """The example `(args, kwargs)`, or None."""


def open_package(archive: Archive, model_name: str | None) -> Package:
    if archive.enter(_FLAT_GRAPH):  # torch 2.7 and earlier
        _choose(["model"], model_name)
        program = _graph(archive, _FLAT_GRAPH)
        saved = [_saved(archive, name) for name in ("serialized_state_dict.pt", "serialized_constants.pt")]
        return Package(program, saved[0] | saved[1], _samples(archive, "serialized_example_inputs.pt"))
    if not archive.enter("archive_format"):
        raise _not_an_export(archive)
    if "byteorder" in archive.entries and bytes(archive.read("byteorder")) != b"little":
        raise UnsupportedError("the archive was written on a big-endian machine")
    names = [
        name.removeprefix("models/").removesuffix(".json")
        for name in archive.entries
        if name.startswith("models/") and name.endswith(".json")
    ]
    if not names:
        raise _not_an_export(archive)
    name = _choose(names, model_name)
    program = _graph(archive, f"models/{name}.json")
    tensors = _tensors(archive, "weights", name) | _tensors(archive, "constants", name)
    return Package(program, tensors, _samples(archive, f"data/sample_inputs/{name}.pt"))


def _choose(names: list[str], wanted: str | None) -> str:
    if wanted is None and len(names) > 1 and "model" not in names:
        raise UnsupportedError(
            f"the archive holds several models, {names}; choose one with model_name", "InvalidArgument"
        )
    if wanted is not None and wanted not in names:
        raise NotFoundError(f"the archive has no model {wanted!r}; it has {names}")
    return wanted or ("model" if "model" in names else names[0])


def _json(archive: Archive, entry: str, kind: Any) -> Any:
    """Parses an entry, and checks that it has the type `kind`.

    Only Python's own parser takes the bare `Infinity` that torch has written. It also takes lone surrogates, which are
    refused here.
    """
    data = archive.document(entry)
    with malformed_as(f"the archive's entry {entry!r}", ValueError, RecursionError):
        text = data.decode()
        document = json.loads(text)
        if re.search(r"\\u[dD]", text):
            json.dumps(document, ensure_ascii=False).encode()  # which raises on a lone surrogate
    typed(document, kind, f"the archive's entry {entry!r}")
    return document


def _graph(archive: Archive, entry: str) -> Json:
    program: Json = _json(archive, entry, documents.Versioned)
    version = program.get("schema_version", 1)
    major = version["major"] if isinstance(version, dict) else version
    if major < _SCHEMAS[0]:
        raise UnsupportedError(
            f"export schema {major} is from torch 2.2 or earlier; export again with torch 2.3 or later"
        )
    if major not in _SCHEMAS:
        raise UnsupportedError(
            f"export schema {major} is newer than this torchless reads ({_SCHEMAS[-1]}); upgrade torchless"
        )
    typed(program, documents.Program, f"the archive's entry {entry!r}")
    return program


def _tensors(archive: Archive, kind: str, model: str) -> Tensors:
    config = f"data/{kind}/{model}_{kind}_config.json"
    if config not in archive.entries:  # torch 2.8
        return _saved(archive, f"data/{kind}/{model}.pt")
    payloads = _json(archive, config, documents.Payloads)["config"]
    tensors: Tensors = {}
    sharing: dict[str, list[Json]] = defaultdict(list)
    for payload in payloads.values():
        sharing[payload["path_name"]].append(payload.get("tensor_meta"))
    for name, payload in payloads.items():
        is_alone = all(meta == payload.get("tensor_meta") for meta in sharing[payload["path_name"]])
        try:
            tensors[name] = _payload(name, payload, archive, f"data/{kind}/{payload['path_name']}", is_alone)
        except UnsupportedError as error:
            tensors[name] = error
    return tensors


def _payload(name: str, payload: Json, archive: Archive, entry: str, is_alone: bool) -> Array | Wrapper:
    """Reads one weight. `is_alone` says that no other view of the same storage is read from `entry`."""
    if payload["use_pickle"]:
        tensor = None if payload.get("tensor_meta") is None else torch_save.load(archive.inside(entry))
        if not isinstance(tensor, np.ndarray | Wrapper):
            raise UnsupportedError("it is a pickled object, not a tensor")
        return tensor
    require(payload.get("tensor_meta"), f"the weight {name} has no type")
    meta = tensor_type(payload["tensor_meta"])
    data = archive.read(entry)
    if meta.layout is None:
        raise InvalidProgramError(f"the weight {name} has no fixed size")
    if not len(data) and 0 not in meta.layout.sizes:
        raise UnsupportedError("it was saved without values; export a model with real weights, not fake or meta ones")
    layout = meta.layout
    if meta.device != "cpu" and is_alone and len(data) == math.prod(layout.sizes) * meta.dtype.itemsize:
        layout = _copied_to_cpu(layout)
    return strided(data, meta.dtype, layout.sizes, layout.strides, layout.offset, f"the weight {name}")


def _copied_to_cpu(layout: Layout) -> Layout:
    """The layout of `weight.cpu()`, whose bytes torch saves with the offset and strides of the weight on its device.

    The copy has no gaps, and its dimensions keep their order in memory. One that was expanded keeps its place.
    """
    places = [axis for axis, stride in enumerate(layout.strides) if stride]
    by_stride = sorted(places, key=lambda axis: (-layout.strides[axis], -layout.sizes[axis]))
    moved = dict(zip(places, by_stride, strict=True))
    strides = [0] * len(layout.sizes)
    step = 1
    for place in reversed(range(len(strides))):
        axis = moved.get(place, place)
        strides[axis] = step
        step *= layout.sizes[axis]
    return Layout(layout.sizes, tuple(strides))


def _has(archive: Archive, entry: str) -> bool:
    return entry in archive.entries and archive.entries[entry].file_size > 0


def _samples(archive: Archive, entry: str) -> Any:
    """Reads the example inputs, or returns None if they cannot be read, as when they use the user's own classes."""
    if not _has(archive, entry):
        return None
    archive.read(entry)  # a wrong checksum still means that the file is damaged
    try:
        return torch_save.load(archive.inside(entry))
    except (InvalidProgramError, UnsupportedError):
        return None


def _saved(archive: Archive, entry: str) -> Tensors:
    saved = torch_save.load(archive.inside(entry)) if _has(archive, entry) else {}
    require(isinstance(saved, dict), f"{entry} holds no tensors by name")
    return {name: tensor for name, tensor in saved.items() if isinstance(tensor, np.ndarray | Wrapper)}


def _not_an_export(archive: Archive) -> UnsupportedError | InvalidProgramError:
    export = "export the model with `torch.export.save(torch.export.export(model, example_inputs), 'model.pt2')`"
    if any("data/aotinductor/" in name for name in archive.entries):
        return UnsupportedError(f"this is an AOTInductor package, which holds native code and no graph; {export}")
    inner = [name for name in archive.entries if name.endswith((".pt2", ".pte", ".ptl", ".onnx"))]
    if inner:
        return InvalidProgramError(f"this is a zip file with {inner[0]!r} inside it; unzip it first")
    if archive.enter("data.pkl"):
        return InvalidProgramError(f"this is a `torch.save` checkpoint, which holds no graph; {export}")
    return InvalidProgramError(f"this zip file is not a .pt2 archive with an exported program in it; {export}")
