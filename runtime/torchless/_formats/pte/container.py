"""Where a program's bytes are: its data segments, its constants, and the named data in it and in `.ptd` files."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.flatbuffer import Table
from torchless._formats.source import entry, span


@dataclass(frozen=True)
class Blob:
    """An entry of named data. A tensor's has its ScalarType, sizes and dim order; a delegate's has no layout."""

    file: str
    data: memoryview
    layout: tuple[int, list[int], list[int]] | None = None


class Container:
    def __init__(self, data: memoryview, data_files: Mapping[str, memoryview]) -> None:
        if bytes(data[4:6]) == b"BP":
            _require_identifier(data, b"BP08")
            data = Table.root(data).raw(2)
        _require_identifier(data, b"ET12")
        self.root = Table.root(data)
        version = self.root.number(0)
        if version:
            raise UnsupportedError(f"the program's schema version is {version}, and only 0 is known")
        base = 0
        if bytes(data[8:12]) == b"eh00":
            size, base = struct.unpack("<QQ", span(data, 16, 16, "the program's header"))
            span(data, 0, size, "the program")
        self._segments = _segments(data, self.root.tables(4), base)
        self._inline_constants = self.root.tables(2)
        self._inline_delegates = self.root.tables(3)
        self._constants = self._subsegments(self.root.table(5))
        self._start_values = self._subsegments(next(iter(self.root.tables(6)), None))
        self._named: dict[str, list[Blob]] = {}
        for item in self.root.tables(7):
            self._named[item.string(0)] = [Blob("the program", entry(self._segments, item.number(1), "segment"))]
        for name, content in data_files.items():
            for key, blob in _named_data(name, content):
                self._named.setdefault(key, []).append(blob)

    def constant(self, index: int) -> memoryview:
        """The bytes from the start of a constant to the end of the segment or buffer that holds it."""
        segment, offsets = self._constants
        if offsets:
            return segment[entry(offsets, index, "constant") :]
        return entry(self._inline_constants, index, "constant").raw(0)

    def start_value(self, index: int) -> memoryview:
        segment, offsets = self._start_values
        return segment[entry(offsets, index, "start value") :]

    def delegate_data(self, reference: Table) -> memoryview:
        index: int = reference.number(1)
        if reference.number(0, "b"):
            return entry(self._segments, index, "segment")
        return entry(self._inline_delegates, index, "delegate").raw(0)

    def named(self, key: str) -> Blob | None:
        if key not in self._named:
            return None
        first, *others = self._named[key]
        for other in others:
            if other.data != first.data:
                raise InvalidProgramError(
                    f"both {first.file} and {other.file} hold {key}; give only the one that belongs to this program",
                    "InvalidExternalData",
                )
        return first

    def _subsegments(self, table: Table | None) -> tuple[memoryview, list[int]]:
        offsets = table.numbers(1, "Q") if table else []
        # Offset 0 is a placeholder, which is written even when there is no segment.
        if table is None or len(offsets) < 2:
            return memoryview(b""), offsets
        return entry(self._segments, table.number(0), "segment"), offsets


def _require_identifier(data: memoryview, identifier: bytes) -> None:
    found = bytes(data[4:8])
    if found != identifier:
        raise InvalidProgramError(f"the file's identifier is {found!r}, and only {identifier!r} is known")


def _segments(data: memoryview, tables: list[Table], base: int) -> list[memoryview]:
    places = [(base + table.number(0, "Q"), table.number(1, "Q")) for table in tables]
    return [span(data, start if size else 0, size, f"segment {index}") for index, (start, size) in enumerate(places)]


def _named_data(name: str, data: memoryview) -> Iterator[tuple[str, Blob]]:
    """The entries of a `.ptd`: `extension/flat_tensor/serialize/flat_tensor.fbs`."""
    if bytes(data[4:12]) != b"FT01FH01":
        raise InvalidProgramError(
            f"{name} is not a .ptd file: it starts with {bytes(data[:12])!r}", "InvalidExternalData"
        )
    (base,) = struct.unpack("<Q", span(data, 32, 8, f"the header of {name}"))
    root = Table.root(data)
    is_old = root.has(3)  # until ExecuTorch 0.7, tensors and blobs had a list each, under the same identifier
    segments = _segments(data, root.tables(3 if is_old else 1), base)
    for tensor in root.tables(2) if is_old else ():
        layout = tensor.number(1, "b"), tensor.numbers(2, "i"), tensor.numbers(3, "B")
        segment = entry(segments, tensor.number(4), "segment")
        yield tensor.string(0), Blob(name, segment[tensor.number(5, "Q") :], layout)
    for item in root.tables(4 if is_old else 2):
        table = item.table(2)
        described = (table.number(0, "b"), table.numbers(1, "i"), table.numbers(2, "B")) if table else None
        yield item.string(0), Blob(name, entry(segments, item.number(1), "segment"), described)
