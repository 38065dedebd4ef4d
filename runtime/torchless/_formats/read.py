"""The reader for each format that ends in the IR."""

from torchless._formats import pt2, pte
from torchless._formats.detect import format_of
from torchless._formats.source import Source, malformed_as
from torchless._graph.ir import Program

_READERS = {"pt2": pt2.read, "pte": pte.read}


def read_program(source: Source) -> Program:
    kind = format_of(source.program)
    with malformed_as(f"the .{kind} file"):
        return _READERS[kind](source)
