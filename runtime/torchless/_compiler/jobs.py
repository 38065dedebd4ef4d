"""Does the compiler's jobs, in whichever process this is."""

import shutil
from pathlib import Path
from typing import Any, cast

import msgspec

from torchless._compiler.checking import Fused
from torchless._compiler.checking.running import Subject
from torchless._compiler.decoding import decoding_of
from torchless._compiler.finishing import finish
from torchless._compiler.front_ends.exported import ExportedProgram
from torchless._compiler.front_ends.mobile import MobileFile
from torchless._compiler.front_ends.onnx_file import OnnxFile
from torchless._compiler.front_ends.segments import compile_segment, infer_types
from torchless._compiler.front_ends.wholes import compile_whole
from torchless._compiler.lowering.custom import custom_operators
from torchless._compiler.profiling import profile
from torchless._compiler.tuning.timing import time_methods
from torchless._compiler.weights import WeightStore
from torchless._core.errors import NotFoundError, refusal
from torchless._core.manifest import Decoding, Manifest, Request
from torchless._core.signature import Bundle
from torchless._engine.compiled import CompiledProgram
from torchless._engine.digests import SEAL, File, seal, seal_parts
from torchless._engine.executable import Executable
from torchless._engine.inputs import described
from torchless._engine.jobs import (
    Build,
    CutIntoSteps,
    Inspect,
    Inspection,
    Job,
    Profile,
    Result,
    TimeMethods,
    TryOut,
    WithPlugins,
)
from torchless._engine.runner import Runner
from torchless._engine.verification import verify
from torchless._formats.detect import format_of
from torchless._formats.mar import program_inside
from torchless._formats.read import read_program
from torchless._formats.source import Source, mapped
from torchless._script.executable import InterpretedProgram
from torchless._script.jobs import CompileSegment, CompileWhole, InferTypes


def perform(job: Job[Result]) -> Result:
    result: object = None
    match job:
        case WithPlugins():
            with custom_operators(job.plugins):
                result = perform(job.job)
        case Inspect():
            result = _inspect(job)
        case Build():
            result = _build(job)
        case TryOut():
            _try_out(job, {})
        case CutIntoSteps():
            _cut_into_steps(job)
        case TimeMethods():
            result = time_methods(job)
        case Profile():
            result = profile(job)
        case InferTypes():
            result = infer_types(job)
        case CompileSegment():
            compile_segment(job)
        case CompileWhole():
            compile_whole(job, _AtOnce())
        case _:
            raise TypeError(f"{type(job).__name__} is not one of the compiler's jobs")
    return cast("Result", result)


class _AtOnce:
    """The `JobRunner` for the calls that the compiler makes itself, as it does to try a `.ptl` out."""

    is_isolated = False

    def run(self, job: Job[Result], options: Any = None) -> Result:
        return perform(job)


def _inspect(job: Inspect) -> Inspection:
    data = {path.name: mapped(path) for path in job.data}
    program = mapped(job.program)
    front_end = _front_end(Source(program_inside(program) or program, data, job.model_name, job.methods))
    return Inspection(
        front_end.format,
        sorted(set(front_end.missing)),
        front_end.signatures,
        frozenset(front_end.stateful),
        {name: [_outline(bundle) for bundle in bundles] for name, bundles in front_end.bundled.items()},
    )


def _outline(bundle: Bundle) -> dict[str, list[str]]:
    parts = {"inputs": bundle.inputs, "expected": bundle.expected}
    return {key: [described(value) for value in values] for key, values in parts.items() if values is not None}


def _build(job: Build) -> dict[str, Runner]:
    """It works from copies of the files, which may be overwritten at any time."""
    folder = job.folder
    copied = {
        name: file.copied_to(shutil.copyfile(path, folder / name), path)
        for name, (path, file) in zip(job.request.files, job.files, strict=True)
    }
    inner = program_inside(mapped(folder / "program"), job.max_bytes)
    if inner is not None:
        (folder / "program").unlink()  # `inner` may be a view of it, so it must not be overwritten
        (folder / "program").write_bytes(inner)
        del copied["program"], inner
    source, copies = _read_copies(folder, job.request, job.max_bytes)
    front_end = _front_end(source)
    if front_end.missing:
        raise refusal(sorted(set(front_end.missing)))
    weights = WeightStore(folder / "weights", copies)
    if isinstance(front_end, MobileFile):
        front_end.find_wholes(job.samples)
    manifest = front_end.save(folder, weights, job.request)

    def fused(name: str) -> Fused:
        graph = manifest.methods[name].graph
        return Fused(graph) if isinstance(front_end, OnnxFile) else front_end.fused(name, graph, folder, weights)

    def decoding(subject: Subject, runner: Runner) -> Decoding | None:
        if not isinstance(front_end, ExportedProgram):
            return None
        return decoding_of(job.request, subject, runner, front_end.for_one_token, weights)

    finished, runners = finish(job, manifest, fused, decoding)
    if isinstance(front_end, MobileFile):
        finished = front_end.published(finished)
    finished.write(folder)
    seal(folder / SEAL, [copied.get(path.name) or File.of(path) for path in folder.iterdir()])
    if job.try_out:
        _try_out(TryOut(folder, job.target), runners)
        return {}
    return runners


def _try_out(job: TryOut, checked: dict[str, Runner]) -> None:
    manifest = Manifest.read(job.folder)
    executable: Executable
    if manifest.is_interpreted:
        executable = InterpretedProgram(job.folder, manifest, job.target, _AtOnce(), checked)
    else:
        executable = CompiledProgram(job.folder, manifest, job.target, checked)
    verify(executable, _AtOnce())


def _cut_into_steps(job: CutIntoSteps) -> None:
    manifest = Manifest.read(job.folder)
    source, copies = _read_copies(job.folder, manifest.request)
    prefix = job.prefix
    weights = WeightStore(prefix.with_suffix(".weights"), copies)
    turned_off = manifest.methods[job.method].graph.turned_off
    plan = ExportedProgram(read_program(source)).cut(job.method, prefix, weights, turned_off)
    prefix.write_bytes(msgspec.msgpack.encode(plan))
    seal_parts(prefix)
    prefix.replace(job.plan)


def _front_end(source: Source) -> ExportedProgram | OnnxFile | MobileFile:
    kind = format_of(source.program)
    if source.model_name is not None and kind != "pt2":
        raise NotFoundError(f"there is no model {source.model_name!r}: only a .pt2 archive holds named models")
    if kind == "onnx":
        return OnnxFile(source)
    if kind in ("ptl", "torchscript"):
        return MobileFile(source, _AtOnce())
    return ExportedProgram(read_program(source))


def _read_copies(folder: Path, request: Request, max_bytes: int | None = None) -> tuple[Source, dict[str, memoryview]]:
    """The entry's copies of the user's files: as a reader takes them, and by their names in the entry."""
    copies = {name: mapped(folder / name) for name in request.files}
    program, *data = copies.values()
    named = dict(zip(request.data_names, data, strict=True))
    return Source(program, named, request.model_name, request.methods, max_bytes), copies
