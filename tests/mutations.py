"""Damages the fixtures in ways that get past their checksums and their syntax, to the code that trusts their values."""

import io
import json
import logging
import pickletools
import re
import struct
import zipfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from logging.handlers import BufferingHandler

import onnx
from google.protobuf.message import DecodeError, Message

from tests.graphs import sampler
from tests.programs import FIXTURES

NUMBERS = [0, 1, 2, 3, 4, 7, 64, 255, 1000, 2**16, 2**24, 2**31 - 1, 2**40, 2**63 - 1, -1, -2, -7, -(2**31), -(2**63)]
EXPRESSIONS = ["s0", "s0*s1", "1/0", "9**9**9", "1e999", "sqrt(-1)", "(-1)**0.5", "min(1)", "-" * 400 + "1", "\ud800"]
SEEDS = {
    "pt2": "*-pt2/*.pt2 releases/*.pt2",
    "pte": "*-pte/*.pte *-bpte/*.bpte *-ptd/*.pte *-unplanned/*.pte",
    "xnnpack": "*-xnnpack/*.pte",
    "ptl": "mobile/*.ptl",
    "torchscript": "torchscript/*.pt",
    "onnx": "*-onnx/*.onnx",
}


@dataclass(frozen=True)
class Part:
    """A file of a program, an entry of an archive at any depth, or a delegate's graph."""

    files: dict
    """By name, with the program first."""
    route: tuple
    data: bytes

    def replaced(self, data):
        return self.files | {self.route[0]: _replaced(self.files[self.route[0]], self.route[1:], data)}

    def mutated(self, data, random):
        """`data`, which is this part's or an earlier mutation of it, with one more change."""
        suffix = str(self.route[-1]).rpartition(".")[2]
        with suppress(ValueError, IndexError, DecodeError, RecursionError):  # an earlier change broke its syntax
            return {"json": mutated_json, "pkl": _pickle, "onnx": _protobuf, "py": _source}.get(suffix, mutated_word)(
                data, random
            )
        return data[: random.randrange(len(data) + 1)]


def parts(parser):
    programs, found = [{"model.onnx": sampler().SerializeToString()}] if parser == "onnx" else [], []
    for path in sorted(path for pattern in SEEDS[parser].split() for path in FIXTURES.glob(pattern)):
        companions = [*path.parent.glob("*.ptd"), *path.parent.glob("*.data")]
        programs.append({item.name: item.read_bytes() for item in (path, *companions)})
    for files in programs:
        for name, content in files.items():
            inner = _delegates(content) if parser == "xnnpack" else _entries(content)
            found += [Part(files, (name, *route), data) for route, data in inner]
    return found


def damaged(seeds, random):
    """The files of a program with one to three changes in one of the `seeds`."""
    (part,) = random.choices(seeds, [len(seed.data) ** 0.5 for seed in seeds])
    data = part.data
    for _ in range(random.choice([1, 1, 2, 3])):
        data = part.mutated(data, random)
    return part.replaced(data)


@contextmanager
def no_internal_errors():
    """Raises the cause of any internal error in its body, even of one that ended as a warning or a line of a report."""
    handler = BufferingHandler(capacity=2**31)
    log = logging.getLogger("torchless")
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        for record in handler.buffer:
            if record.msg == "Internal error":
                raise record.exc_info[1]


def zipped(entries, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _entries(data):
    yield (), data
    for name, content in unzipped(data).items() if data.startswith(b"PK") else ():
        if name.endswith((".json", ".pkl", ".pt")) and content:
            yield from (((name, *route), inner) for route, inner in _entries(content))


def _delegates(data):
    for header in re.finditer(b"XH00", data):
        offset, size = struct.unpack_from("<II", data, header.start() + 6)
        place = slice(header.start() - 4, header.start() - 4 + offset + size)
        yield (place,), data[place]


def _replaced(whole, route, data):
    if not route:
        return data
    if isinstance(place := route[0], slice):
        size = place.stop - place.start
        return whole[: place.start] + data[:size].ljust(size, b"\0") + whole[place.stop :]
    entries = unzipped(whole)
    return zipped(entries | {place: _replaced(entries[place], route[1:], data)})


def mutated_word(data, random):
    size = random.choice([1, 2, 4, 4, 4, 8])
    at = random.randrange(len(data) // size) * size
    number = random.choice(
        [*NUMBERS, *[int.from_bytes(data[at : at + size], "little") + d for d in (1, -1, 4, -4)] * 3]
    )
    return data[:at] + (number % 256**size).to_bytes(size, "little") + data[at + size :]


def mutated_json(data, random):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            if key != "metadata":
                yield node, key
                yield from places(node[key])

    everything = list(places(root := json.loads(data)))
    node, key = random.choice(everything)
    namesakes = [other[name] for other, name in everything if name == key]
    fitting = NUMBERS if isinstance(node[key], int) else EXPRESSIONS if key == "expr_str" else namesakes
    if random.random() < 0.1:
        del node[key]
    else:
        values = random.choice([fitting, fitting, namesakes, [None, "", [], {}, 0.5, True, *EXPRESSIONS]])
        node[key] = json.loads(json.dumps(random.choice(values)))
    return json.dumps(root).encode()


def _pickle(data, random):
    starts = [at for _, _, at in pickletools.genops(data)]
    opcodes = [data[start:stop] for start, stop in zip(starts, [*starts[1:], len(data)], strict=True)]
    at = random.randrange(len(opcodes))
    number = b"\x8a\x08" + random.choice(NUMBERS).to_bytes(8, "little", signed=True)
    namesake = random.choice([opcode for opcode in opcodes if opcode[0] == opcodes[at][0]])
    fitting = [number, namesake] if opcodes[at][:1] in b"JKM" else [namesake]
    opcodes[at] = random.choice([*fitting * 4, number, b"N", b"]", b"", random.choice(opcodes)])
    return b"".join(opcodes)


def _source(data, random):
    """Changes one word of TorchScript's source, so that it mostly still parses."""
    pieces = re.split(rb"(\w+)", data)
    words = pieces[1::2]
    pieces[random.randrange(len(words)) * 2 + 1] = random.choice([*words, b"None", b"-1", b"[]", b"2.5", b"''", b"()"])
    return b"".join(pieces)


def _protobuf(data, random):
    def places(message):
        for field, value in message.ListFields():
            items = value if field.is_repeated else [value]
            for index, item in enumerate(items):
                yield message, field, index, item
                if isinstance(item, Message):
                    yield from places(item)

    everything = list(places(model := onnx.load_model_from_string(data)))
    message, field, index, item = random.choice(everything)
    namesake = random.choice([value for _, other, _, value in everything if other is field])
    new = random.choice([*NUMBERS, namesake]) if isinstance(item, int) else namesake
    if random.random() < 0.1:
        message.ClearField(field.name)
    elif isinstance(item, Message):
        item.ParseFromString(new.SerializeToString())
    elif field.is_repeated:
        getattr(message, field.name)[index] = new
    else:
        setattr(message, field.name, new)
    return model.SerializeToString()
