"""The compiler's part in running mobile bytecode: the types of one operator's results, and the graph of a segment."""

import functools
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from torchless._compiler.checking import Fused, checked
from torchless._compiler.checking.running import Subject
from torchless._compiler.lowering.graphs import trace
from torchless._compiler.lowering.lowerer import Lowerer, as_list, to_number
from torchless._compiler.lowering.misuse import call_lowering
from torchless._compiler.tuning import for_providers
from torchless._compiler.weights import WeightStore
from torchless._core.dtypes import DTYPES
from torchless._core.errors import Error, InternalError, OutOfMemoryError, UnsupportedError
from torchless._core.signature import Signature, Spec
from torchless._engine.digests import seal_parts
from torchless._engine.placement import session_for
from torchless._engine.target import CPU
from torchless._formats.bytecode import Bytecode
from torchless._formats.read import read_bytecode
from torchless._formats.source import mapped
from torchless._graph.aliasing import functional_form
from torchless._graph.functionalize import functionalize
from torchless._graph.ir import Instruction, Node, Region, TensorType, Value
from torchless._ops import lowering_of
from torchless._script.jobs import CompileSegment, InferTypes
from torchless._script.plans import Kernel, Operand, Plan, filled, operands_in
from torchless._trace import Builder

_MAX_STORED = 1024
_MAX_STORED_BYTES = 2**31


def infer_types(job: InferTypes) -> Kernel | str:
    """Traces one operator's lowering to find its results' types. Returns the reason if it refuses the arguments."""
    op = job.op
    pattern = job.pattern
    types = list(operands_in(pattern))
    name, _ = functional_form(op) or (op, 0)
    lowering = lowering_of(name)
    if lowering is None:
        return f"it needs {name}, which is not supported"
    try:
        with Builder() as builder:
            lowerer = Lowerer(builder)
            operands = (lowerer.add_input(_value(kind), f"input_{index}") for index, kind in enumerate(types))
            found = call_lowering(name, lowering, filled(pattern, operands), {})
            tensors = map(to_number, as_list(found))
            results = tuple(
                Operand(tensor.dtype.name, tuple(size if isinstance(size, int) else None for size in tensor.shape))
                for tensor in tensors
            )
        if any(size is not None and size < 0 for result in results for size in result.shape):
            raise UnsupportedError("its result would have a negative size")
    except (InternalError, OutOfMemoryError):
        raise
    except Error as error:
        given = ", ".join(f"{kind.dtype}{list(kind.shape)}" for kind in types if kind.dtype)
        return f"it cannot take {given or 'these arguments'}: {error}"
    return Kernel(op, pattern, results, all(None not in result.shape for result in results))


def compile_segment(job: CompileSegment) -> None:
    plan = job.plan
    path = job.path
    target = job.target
    folder = path.parent
    program, bytecode = _opened(folder)
    region, _ = functionalize(_region(plan, bytecode))
    traced = trace(region, {}, [])
    if not traced.complete:
        raise UnsupportedError("; ".join(map(str, traced.missing)))
    draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}")  # another process may be doing the same
    graph = traced.save(Path(f"{draft}.onnx"), WeightStore(Path(f"{draft}.weights"), {"program": program}))
    if graph.file:
        subject = Subject(_signature(plan), folder, (), target.on_cpu())
        outcome = checked(subject, Fused(graph), [list(job.feed)], "it was compiled during a call that failed")
        graph = for_providers(outcome.runner.graph, folder, target)
        graph = msgspec.structs.replace(graph, warning=outcome.warning, timed_out=outcome.timed_out)
    seal_parts(draft)
    _trim(path)
    if job.try_out and graph.file and target.names != (CPU,):
        session_for(graph, folder, target)
    draft.write_bytes(msgspec.msgpack.encode(graph))
    draft.replace(path)


def _signature(plan: Plan) -> Signature:
    specs = []
    for index, (operand, weight) in enumerate(plan.inputs):
        if weight is None:
            shape = tuple(-1 if size is None else size for size in operand.shape)
            specs.append(Spec(f"input_{index}", "Tensor", operand.dtype or "float64", shape))
    return Signature("a code segment", tuple(specs), (), {}, len(plan.nodes))


@functools.lru_cache(maxsize=2)
def _opened(folder: Path) -> tuple[memoryview, Bytecode]:
    program = mapped(folder / "program")
    return program, read_bytecode(program)


def _value(kind: Operand) -> Value:
    return Value("value", float if kind.dtype is None else TensorType(DTYPES[kind.dtype], kind.shape))


def _region(plan: Plan, bytecode: Bytecode) -> Region:
    inputs = [
        _value(kind) if weight is None else Value.constant(f"weight {weight}", bytecode.weights[weight])
        for kind, weight in plan.inputs
    ]
    results: list[Value] = []

    def numbered(number: int) -> Any:
        return results[number] if number >= 0 else inputs[-1 - number]

    nodes = []
    for index, (kernel, operands) in enumerate(plan.nodes):
        args = filled(kernel.pattern, map(numbered, operands))
        outputs = [_value(result) for result in kernel.results]
        nodes.append(Node(kernel.op, args, {}, outputs, Instruction(index, kernel.op)))
        results += outputs
    fed = [value for value in inputs if value.data is None]
    return Region(fed, nodes, [numbered(number) for number in plan.outputs])


def _trim(newest: Path) -> None:
    """Removes the oldest segments from the cache entry, which a stream of new shapes would otherwise grow forever."""
    with suppress(FileNotFoundError):  # another process is doing the same
        segments: dict[str, list[Path]] = {}
        for file in sorted(newest.parent.glob("segment-*"), key=lambda file: -file.stat().st_mtime):
            segments.setdefault(file.name.partition(".")[0], []).append(file)
        room = _MAX_STORED_BYTES
        for count, (name, files) in enumerate(segments.items()):
            room -= sum(file.stat().st_size for file in files)
            if name != newest.name and (room < 0 or count >= _MAX_STORED):
                for file in sorted(files):  # the one that names the others goes first
                    file.unlink()
