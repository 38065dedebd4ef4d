"""Mobile files: a zip of pickles for bytecode 4 to 8, or a flatbuffer for bytecode 9."""

from torchless._formats.ptl import flat, pickles
from torchless._formats.ptl.bytecode import Bytecode
from torchless._formats.source import malformed_as


def read(data: memoryview) -> Bytecode:
    with malformed_as("the .ptl file"):
        return flat.read(data) if data[4:8] == flat.IDENTIFIER else pickles.read(data)
