"""Compiles the methods of a mobile or TorchScript file that can be one graph: at load, or for a call's new types."""

import secrets
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from torchless._compiler.checking import checked
from torchless._compiler.checking.running import Subject
from torchless._compiler.front_ends.exported import ExportedProgram
from torchless._compiler.straight import as_graph, examples
from torchless._compiler.straight.assumptions import Example
from torchless._compiler.straight.symbols import NotStraightError
from torchless._compiler.tuning import for_providers
from torchless._compiler.weights import WeightStore
from torchless._core.manifest import Manifest
from torchless._core.signature import Signature
from torchless._engine.digests import seal_parts
from torchless._engine.jobs import JobRunner
from torchless._engine.placement import session_for
from torchless._engine.target import CPU
from torchless._formats.bytecode import Bytecode
from torchless._formats.read import read_bytecode
from torchless._formats.source import mapped
from torchless._graph import ir
from torchless._script.jobs import CompileWhole
from torchless._script.program import Program


def whole_method(
    bytecode: Bytecode, program: Program, jobs: JobRunner, signature: Signature, given: Sequence[Example], stem: str
) -> ExportedProgram:
    """Raises NotStraightError if the method cannot be one graph. The names of its files start with `stem`."""
    method = as_graph(bytecode, program, jobs, signature, given)
    exported = ExportedProgram(ir.Program("whole", {signature.name: method}), stem)
    if exported.missing:
        raise NotStraightError(str(exported.missing[0]))
    if exported.stateful:
        raise NotStraightError("it changes the module's state")
    return exported


def compile_whole(job: CompileWhole, jobs: JobRunner) -> None:
    folder = job.path.parent
    name = job.method
    manifest = Manifest.read(folder)
    data = mapped(folder / "program")
    program = Program(folder, job.target.on_cpu(), manifest.lowered, jobs)
    draft = job.path.with_name(f"{job.path.name}.{secrets.token_hex(8)}")  # another process may be doing the same
    given = examples.of_call(job.feed) or []
    try:
        exported = whole_method(read_bytecode(data), program, jobs, manifest.methods[name].signature, given, draft.name)
    except NotStraightError as error:
        if not error.is_lasting:
            return
        methods = {}
    else:
        weights = WeightStore(Path(f"{draft}.weights"), {"program": data})
        method = exported.save(folder, weights, manifest.request).methods[name]
        if method.graph.file:
            subject = Subject(method.signature, folder, (), job.target.on_cpu())
            outcome = checked(subject, exported.fused(name, method.graph, folder, weights), [list(job.feed)], "")
            if not outcome.runner.graph.is_checked:
                for path in folder.glob(f"{draft.name}*"):
                    path.unlink()
                return
            method = replace(method, graph=for_providers(outcome.runner.graph, folder, job.target))
        seal_parts(draft)
        if job.try_out and method.graph.file and job.target.names != (CPU,):
            session_for(method.graph, folder, job.target)
        methods = {name: method}
    draft.write_bytes(msgspec.msgpack.encode(replace(manifest, methods=methods)))
    draft.replace(job.path)
