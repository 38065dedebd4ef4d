"""The reader for each format. It ends in the IR, or in bytecode."""

from torchless._formats import pt2, pte, torchscript
from torchless._formats.archive import Archive
from torchless._formats.bytecode import Bytecode
from torchless._formats.detect import format_of
from torchless._formats.limits import require_tensors_within, require_within
from torchless._formats.ptl import flat, zipped
from torchless._formats.soundness import require_sound
from torchless._formats.source import Source, well_typed
from torchless._graph.ir import Program, values_in

_READERS = {"pt2": pt2.read, "pte": pte.read}


def read_program(source: Source) -> Program:
    kind = format_of(source.program)
    program = _READERS[kind](source)
    for method in program.methods.values():
        method.signature = well_typed(method.signature)
        require_sound(method.body)
    _require_room(program, source.max_bytes)
    return program


def read_bytecode(data: memoryview, max_bytes: int | None = None) -> Bytecode:
    """A mobile file's bytecode, or that of a TorchScript file's source."""
    if data[4:8] == flat.IDENTIFIER:
        bytecode = flat.read(data)
    else:
        archive = Archive(data, max_bytes)
        bytecode = zipped.read(archive) if archive.enter("bytecode.pkl") else torchscript.read(archive)
    require_tensors_within(max_bytes, bytecode.weights)
    for inputs in bytecode.traced_inputs.values():
        require_tensors_within(max_bytes, inputs)
    return bytecode


def _require_room(program: Program, max_bytes: int | None) -> None:
    """Refuses a program that needs more than `max_bytes`. Readers make only views, so nothing is allocated yet."""
    held: list[object] = []
    for name, method in program.methods.items():
        planned = method.signature.memory_planned_buffer_sizes or ()
        require_within(max_bytes, sum(max(size, 0) for size in planned), f"the memory that is planned for {name}")
        held += [value.data for value in (*values_in(method.body), *method.attributes.values())]
        held += [value for bundle in method.bundled for value in (*bundle.inputs, *(bundle.expected or ()))]
    require_tensors_within(max_bytes, held)
