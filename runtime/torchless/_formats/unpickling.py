"""What both kinds of pickle share. Python's unpickler trusts its input, so the opcodes are looked over first."""

import io
import pickle
import pickletools
from dataclasses import dataclass
from typing import Any

from torchless._errors import InvalidProgramError
from torchless._formats.limits import Extent, max_unfolded

_CHANGES = frozenset("APPEND APPENDS SETITEM SETITEMS ADDITEMS BUILD".split())
_PUTS, _GETS = frozenset("PUT BINPUT LONG_BINPUT MEMOIZE".split()), frozenset("GET BINGET LONG_BINGET".split())
# No pickler of torch's writes these. An extension code can name a global without going through `find_class`.
_UNUSED = frozenset("EXT1 EXT2 EXT4 INST OBJ DUP STRING UNICODE".split())


class Unpickler(pickle.Unpickler):
    """A subclass says which globals there are."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(_checked(data)))

    def load(self) -> Any:
        try:
            return super().load()
        except pickle.UnpicklingError as error:
            raise InvalidProgramError(f"a pickle is damaged ({error})") from error


@dataclass(slots=True)
class _Item(Extent):
    is_shared: bool = False


def _checked(data: bytes) -> bytearray:
    """Runs the pickle on the extents of its values. `levels` is its stack, cut at each mark."""
    checked, max_size = bytearray(data), max_unfolded(len(data))
    levels: list[list[_Item]] = [[]]
    memo: dict[Any, _Item] = {}
    for opcode, argument, position in pickletools.genops(data):
        name = opcode.name
        if name in _PUTS:
            if argument is not None and not 0 <= argument <= len(data):  # the unpickler allocates that many entries
                raise InvalidProgramError(f"a pickle of {len(data)} bytes stores its value number {argument}")
            memo[len(memo) if argument is None else argument] = levels[-1][-1]
        elif name in _GETS:
            memo[argument].is_shared = True
            levels[-1].append(memo[argument])
        elif name == "MARK":
            levels.append([])
        elif name == "FRAME":  # where a frame ends inside an opcode, the unpickler would read other opcodes than these
            start = (position or 0) + 1
            checked[start : start + 8] = bytes(8)
        elif name in _UNUSED:
            raise InvalidProgramError(f"a pickle has the opcode {name}, which torch never writes")
        elif opcode.stack_before:
            _combine(opcode, levels, max_size)
        elif opcode.stack_after:
            content = argument.encode() if isinstance(argument, str) else argument  # which raises on a lone surrogate
            levels[-1].append(_Item(1 + len(content) // 64 if isinstance(content, bytes) else 1))
    return checked


def _combine(opcode: pickletools.OpcodeInfo, levels: list[list[_Item]], max_size: int) -> None:
    if pickletools.markobject in opcode.stack_before:
        parts = levels.pop()
    else:
        parts = [levels[-1].pop() for _ in range(len(opcode.stack_before) - (opcode.name in _CHANGES))]
    if opcode.name in _CHANGES:
        if levels[-1][-1].is_shared:
            raise InvalidProgramError("a pickle has a value that contains itself")
    elif opcode.stack_after:
        levels[-1].append(_Item())
    else:
        return
    levels[-1][-1].hold(parts, max_size)
