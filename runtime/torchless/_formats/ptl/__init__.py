"""Mobile files: a zip of pickles for bytecode 4 to 8, or a flatbuffer for bytecode 9."""

from torchless._formats.archive import Archive
from torchless._formats.limits import require_tensors_within
from torchless._formats.ptl import flat, pickles
from torchless._formats.ptl.bytecode import Bytecode


def read(data: memoryview, max_bytes: int | None = None) -> Bytecode:
    bytecode = flat.read(data) if data[4:8] == flat.IDENTIFIER else pickles.read(Archive(data, max_bytes))
    require_tensors_within(max_bytes, bytecode.weights)
    return bytecode
