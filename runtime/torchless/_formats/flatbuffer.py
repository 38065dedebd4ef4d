"""Reads flatbuffer tables by slot. The `flatbuffers` package has no verifier; here every read is bounds-checked."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from torchless._core.errors import InvalidProgramError
from torchless._formats.limits import max_unfolded
from torchless._formats.source import malformed_as, require, span

_MAX_SLOTS = 64  # more than any schema has


@dataclass
class _Allowance:
    """How many more bytes of one buffer may be decoded. Any number of fields can point at the same long vector."""

    nbytes: int

    def spend(self, data: memoryview) -> memoryview:
        self.nbytes -= len(data)
        if self.nbytes < 0:
            raise InvalidProgramError("a flatbuffer's fields point at the same data over and over")
        return data


class Table:
    """A flatbuffer table. A `kind` is a format character of `struct`. An absent field reads as zero, empty or None."""

    def __init__(self, data: memoryview, position: int, allowance: _Allowance) -> None:
        self._data = data
        self._position = position
        self._allowance = allowance
        vtable = position - self._number("i", position)
        count = max(self._number("H", vtable) // 2 - 2, 0)
        offsets = span(data, vtable + 4, 2 * count, "a flatbuffer's vtable")
        self._offsets = struct.unpack_from(f"<{min(count, _MAX_SLOTS)}H", offsets)

    @classmethod
    def root(cls, data: memoryview) -> Table:
        position = int.from_bytes(span(data, 0, 4, "a flatbuffer's root"), "little")
        return cls(data, position, _Allowance(max_unfolded(len(data))))

    def has(self, slot: int) -> bool:
        return slot < len(self._offsets) and self._offsets[slot] != 0

    def number(self, slot: int, kind: str = "I") -> Any:
        if self.has(slot):
            return self._number(kind, self._position + self._offsets[slot])
        return struct.unpack(f"<{kind}", bytes(struct.calcsize(kind)))[0]

    def table(self, slot: int) -> Table | None:
        if not self.has(slot):
            return None
        return Table(self._data, self._follow(self._position + self._offsets[slot]), self._allowance)

    def union(self, slot: int) -> tuple[int, Table]:
        """The member's number, from 1, and its table. A union takes two slots."""
        table = self.table(slot + 1)
        if table is None:
            raise InvalidProgramError("the file is damaged: a flatbuffer's union has no value")
        return self.number(slot, "B"), table

    def boxed(self, slot: int, kind: str) -> Any:
        """The number in a union whose member is a struct of one field."""
        require(self.has(slot), "a flatbuffer's union has no value")
        return self._number(kind, self._follow(self._position + self._offsets[slot]))

    def raw(self, slot: int, item_size: int = 1) -> memoryview:
        """The bytes of a vector."""
        if not self.has(slot):
            return self._data[:0]
        start = self._follow(self._position + self._offsets[slot])
        return span(self._data, start + 4, self._number("I", start) * item_size, "a flatbuffer's vector")

    def string(self, slot: int) -> str:
        return self._text(self.raw(slot))

    def numbers(self, slot: int, kind: str = "I") -> list[Any]:
        return [number for (number,) in self.structs(slot, kind)]

    def structs(self, slot: int, layout: str) -> list[tuple[Any, ...]]:
        """Reads a vector of structs.

        It returns a list, since Python 3.11 crashes if it collects a memoryview before an iterator over it.
        """
        data = self._allowance.spend(self.raw(slot, struct.calcsize(f"<{layout}")))
        return list(struct.iter_unpack(f"<{layout}", data))

    def tables(self, slot: int) -> list[Table]:
        return [Table(self._data, position, self._allowance) for position in self._items(slot)]

    def strings(self, slot: int) -> list[str]:
        spans = (span(self._data, at + 4, self._number("I", at), "a flatbuffer's string") for at in self._items(slot))
        return [self._text(text) for text in spans]

    def _text(self, data: memoryview) -> str:
        self._allowance.spend(data)
        with malformed_as("a flatbuffer's string", UnicodeDecodeError):
            return str(data, "utf-8")

    def _items(self, slot: int) -> list[int]:
        offsets = self.numbers(slot)
        first = self._follow(self._position + self._offsets[slot]) + 4 if offsets else 0
        return [first + 4 * index + offset for index, offset in enumerate(offsets)]

    def _number(self, kind: str, position: int) -> Any:
        return struct.unpack(f"<{kind}", span(self._data, position, struct.calcsize(kind), "a flatbuffer's field"))[0]

    def _follow(self, position: int) -> int:
        return position + int(self._number("I", position))
