"""The jobs that a compiler takes: inspecting a program, and filling its cache entry."""

import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from torchless._compiler.checking import Fused
from torchless._compiler.finishing import finish
from torchless._compiler.mobile_files import MobileFile
from torchless._compiler.onnx_files import OnnxFile
from torchless._compiler.programs import Translation
from torchless._compiler.stretches import compile_stretch, infer
from torchless._compiler.weights import WeightStore
from torchless._engine.digests import SEAL, File, seal, seal_parts
from torchless._engine.executable import Runner
from torchless._engine.inputs import described
from torchless._engine.manifest import Manifest, Request
from torchless._engine.target import Target
from torchless._errors import NotFoundError, refusal
from torchless._formats.detect import format_of
from torchless._formats.source import Source, mapped
from torchless._meta import MethodMeta
from torchless._opening import module_of, open_executable
from torchless._samples import Samples
from torchless._signature import Bundle

__all__ = ["build", "build_and_try_out", "compile_stretch", "cut", "infer", "inspect", "try_out"]


def inspect(
    program: Path, data: Sequence[Path], model_name: str | None, methods: Sequence[str] | None
) -> dict[str, Any]:
    opened = _open(Source(mapped(program), {path.name: mapped(path) for path in data}, model_name, methods))
    missing = sorted(set(opened.missing))
    return {
        "format": opened.format,
        "runnable": not missing,
        "missing": [{"kind": item.kind, "name": item.name, "reason": item.reason} for item in missing],
        "methods": {name: MethodMeta(s, None, name in opened.stateful) for name, s in opened.signatures.items()},
        "bundled_inputs": {name: [*map(_outline, bundles)] for name, bundles in opened.bundled.items()},
    }


def build(
    folder: Path,
    files: Sequence[tuple[Path, File]],
    request: Request,
    target: Target,
    samples: Samples,
    max_bytes: int | None,
) -> dict[str, Runner]:
    """Fills `folder`, and returns the sessions that are ready to serve.

    It works from copies of the files, which may be overwritten at any time.
    """
    copied = {
        name: file.copied_to(shutil.copyfile(path, folder / name), path)
        for name, (path, file) in zip(request.files, files, strict=True)
    }
    source, copies = _copies(folder, request, max_bytes)
    opened = _open(source)
    if opened.missing:
        raise refusal(sorted(set(opened.missing)))
    weights = WeightStore(folder / "weights", copies)
    manifest = opened.save(folder, weights, request)

    def fused(name: str) -> Fused:
        graph = manifest.methods[name].graph
        return opened.fused(name, graph, folder, weights) if isinstance(opened, Translation) else Fused(graph)

    program = Path(files[0][1].name)
    finished, runners = finish(folder, manifest, fused, target, samples, program, max_bytes)
    finished.write(folder)
    seal(folder / SEAL, [copied.get(path.name) or File.of(path) for path in folder.iterdir()])
    return runners


def build_and_try_out(
    folder: Path,
    files: Sequence[tuple[Path, File]],
    request: Request,
    target: Target,
    samples: Samples,
    max_bytes: int | None,
) -> None:
    """For a child process, whose sessions cannot serve its parent."""
    try_out(folder, target, build(folder, files, request, target, samples, max_bytes))


def cut(folder: Path, method: str, script: Path) -> None:
    """Adds a method's instructions to a finished entry, each as a graph of its own, and then `script`."""
    manifest = Manifest.read(folder)
    source, copies = _copies(folder, manifest.request)
    prefix = folder / f"steps-{secrets.token_hex(8)}"  # another process may be doing the same
    weights = WeightStore(prefix.with_suffix(".weights"), copies)
    pieces = Translation(source).cut(method, prefix, weights, manifest.methods[method].graph.turned_off)
    prefix.write_bytes(msgspec.msgpack.encode(pieces))
    seal_parts(prefix)
    prefix.replace(script)


def try_out(folder: Path, target: Target, runners: Mapping[str, Runner] | None = None) -> None:
    """Makes each method's session and warms it up, so that what would crash onnxruntime does it here."""
    module_of(open_executable(folder, target, None, runners), None).verify()


def _outline(bundle: Bundle) -> dict[str, list[str]]:
    parts = {"inputs": bundle.inputs, "expected": bundle.expected}
    return {key: [*map(described, values)] for key, values in parts.items() if values is not None}


def _open(source: Source) -> Translation | OnnxFile | MobileFile:
    kind = format_of(source.program)
    if source.model_name is not None and kind != "pt2":
        raise NotFoundError(f"there is no model {source.model_name!r}: only a .pt2 archive holds named models")
    return OnnxFile(source) if kind == "onnx" else MobileFile(source) if kind == "ptl" else Translation(source)


def _copies(folder: Path, request: Request, max_bytes: int | None = None) -> tuple[Source, dict[str, memoryview]]:
    copies = {name: mapped(folder / name) for name in request.files}
    program, *data = copies.values()
    named = dict(zip(request.data_names, data, strict=True))
    return Source(program, named, request.model_name, request.methods, max_bytes), copies
