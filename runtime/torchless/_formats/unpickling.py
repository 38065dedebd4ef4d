"""The unpickler for `torch.save` and mobile files. Python's own trusts its input, so the opcodes are checked first."""

import inspect
import io
import pickle
import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torchless._core.errors import InvalidProgramError
from torchless._formats.limits import Extent, max_unfolded
from torchless._formats.source import malformed_as, require

# These opcodes change a value that is already on the stack.
_MUTATING = frozenset("APPEND APPENDS SETITEM SETITEMS ADDITEMS BUILD".split())
_PUTS = frozenset("PUT BINPUT LONG_BINPUT MEMOIZE".split())
_GETS = frozenset("GET BINGET LONG_BINGET".split())
# No pickler of torch's writes these. An extension code can name a global without going through `find_class`.
_UNUSED = frozenset("EXT1 EXT2 EXT4 INST OBJ DUP STRING UNICODE".split())
# How the unpickler says that an opcode cannot take the values on its stack.
_REFUSALS = (pickle.UnpicklingError, EOFError, TypeError, ValueError, LookupError, AttributeError, OverflowError)
_UNDERFLOW = "a pickle takes more values than it has made"


class Unpickler(pickle.Unpickler):
    """Checks a pickle before it loads it. A subclass's `find_class` says which globals are allowed."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(_checked(data)))

    def load(self) -> Any:
        try:
            return super().load()
        except _REFUSALS as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise  # it comes from a function of ours that the pickle called, and those check their arguments
            raise InvalidProgramError(f"a pickle is damaged ({str(error)[:200]})") from error


def fresh(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function for a pickle to call. The wrapper is new each time, since BUILD may set its attributes."""

    def call(*arguments: Any) -> Any:
        if isinstance(function, type):
            with malformed_as("a pickle", TypeError, ValueError):
                return function(*arguments)
        signature = inspect.signature(function)
        with malformed_as("a pickle", TypeError):
            signature.bind(*arguments)
        return function(*arguments)

    return call


@dataclass(slots=True)
class _Item(Extent):
    """Stands for one value of the pickle while it is simulated."""

    is_shared: bool = False
    """The value has been fetched from the memo, so changing it now could make it contain itself."""
    is_literal: bool = False
    """It is a number or a string."""


def _checked(data: bytes) -> bytes:
    """Simulates the pickle, tracking only the size and depth of each value, and returns bytes that are safe to load.

    `levels` is the pickle's stack, split at each MARK.
    """
    checked = bytearray(data)
    max_size = max_unfolded(len(data))
    levels: list[list[_Item]] = [[]]
    memo: dict[Any, _Item] = {}
    bare_calls = []
    for opcode, argument, position in _opcodes(data):
        name = opcode.name
        if name in _PUTS:
            if argument is not None and not 0 <= argument <= len(data):  # the unpickler allocates that many entries
                raise InvalidProgramError(f"a pickle of {len(data)} bytes stores its value number {argument}")
            require(levels[-1], _UNDERFLOW)
            memo[len(memo) if argument is None else argument] = levels[-1][-1]
        elif name in _GETS:
            require(argument in memo, "a pickle refers to a value that it has not stored")
            memo[argument].is_shared = True
            levels[-1].append(memo[argument])
        elif name == "MARK":
            levels.append([])
        elif name == "FRAME":
            # A frame that ends inside an opcode would make the unpickler read other opcodes than those checked here.
            # Frames are only a hint for buffering, so each one's length is set to 0.
            start = (position or 0) + 1
            checked[start : start + 8] = bytes(8)
        elif name in _UNUSED:
            raise InvalidProgramError(f"a pickle has the opcode {name}, which torch never writes")
        elif opcode.stack_before:
            if name == "REDUCE" and levels[-1] and levels[-1][-1].is_literal:
                bare_calls.append(position or 0)
            _combine(opcode, levels, max_size)
        elif opcode.stack_after:
            content = _encoded(argument) if isinstance(argument, str) else argument
            size = 1 + len(content) // 64 if isinstance(content, bytes) else 1  # 64 bytes count as one more value
            levels[-1].append(_Item(size, is_literal=argument is not None and name != "GLOBAL"))
    # TorchScript calls an enum's class with a bare value, where Python's unpickler needs a tuple.
    return pickle.TUPLE1.join(checked[start:stop] for start, stop in pairwise([0, *bare_calls, len(data)]))


def _opcodes(data: bytes) -> Iterator[tuple[pickletools.OpcodeInfo, Any, int | None]]:
    with malformed_as("a pickle", ValueError):
        yield from pickletools.genops(data)


def _encoded(text: str) -> bytes:
    with malformed_as("a pickle", UnicodeEncodeError):  # a lone surrogate
        return text.encode()


def _combine(opcode: pickletools.OpcodeInfo, levels: list[list[_Item]], max_size: int) -> None:
    """Simulates an opcode that takes values from the stack, to build a container or add to one."""
    if pickletools.markobject in opcode.stack_before:
        require(len(levels) > 1, _UNDERFLOW)
        parts = levels.pop()
    else:
        count = len(opcode.stack_before)
        if opcode.name in _MUTATING:
            count -= 1  # the value that is changed stays on the stack
        require(len(levels[-1]) >= count, _UNDERFLOW)
        parts = [levels[-1].pop() for _ in range(count)]
    if opcode.name in _MUTATING:
        require(levels[-1], _UNDERFLOW)
        if levels[-1][-1].is_shared:
            raise InvalidProgramError("a pickle has a value that contains itself")
    elif opcode.stack_after:
        levels[-1].append(_Item())
    else:
        return
    levels[-1][-1].hold(parts, max_size)
