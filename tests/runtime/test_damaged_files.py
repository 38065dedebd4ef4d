"""Whatever is wrong with a file, reading it ends in a report or a refusal, never in an internal error."""

import gc
import pickle
import struct
import zipfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchless
from tests.mutations import no_internal_errors, unzipped, zipped
from tests.programs import FIXTURES, arguments, program

NAMES = ["mlp-pt2", "mlp-pte", "mlp-onnx", "mlp-ptd", "cnn-xnnpack", "control-pte", "counter-pte"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("share", [0.001, 0.1, 0.5, 0.97])
def test_a_truncated_file_is_refused(name, share, tmp_path):
    data = program(name).read_bytes()
    (tmp_path / "model").write_bytes(data[: int(len(data) * share)])
    with pytest.raises(torchless.LoadError) as refused:
        torchless.load(tmp_path / "model", **arguments(name))
    assert refused.value.code in ("InvalidProgram", "NotSupported")


@pytest.mark.parametrize(("name", "file"), [("mlp-ptd", "model.ptd"), ("mlp-onnx", "model.onnx.data")])
def test_truncated_data_is_refused(name, file, tmp_path):
    (tmp_path / file).write_bytes((FIXTURES / name / file).read_bytes()[:-900])
    with pytest.raises(torchless.LoadError, match="truncated"):
        torchless.inspect(program(name), [tmp_path / file])


def test_a_flipped_bit_in_an_archives_weights_is_noticed(tmp_path):
    data = bytearray(program("mlp-pt2").read_bytes())
    with zipfile.ZipFile(program("mlp-pt2")) as archive:
        weight = archive.read(next(name for name in archive.namelist() if name.endswith("weight_0")))
    data[data.index(weight)] ^= 1
    (tmp_path / "model.pt2").write_bytes(data)
    with pytest.raises(torchless.LoadError, match="checksum"):
        torchless.load(tmp_path / "model.pt2")


def inspect_damaged(path, **options):
    with no_internal_errors(), suppress(torchless.LoadError):
        report = torchless.inspect(path, **options)
        assert report["runnable"] == (not report["missing"])


EDITS = st.lists(st.tuples(st.integers(0, 6000), st.integers(0, 255)), min_size=1, max_size=3)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=60)
@given(edits=EDITS)
def test_changed_bytes_raise_only_our_errors(name, edits, tmp_path_factory):
    data, path = bytearray(program(name).read_bytes()), tmp_path_factory.mktemp("damaged") / "model"
    for position, byte in edits:
        data[position % len(data)] = byte
    path.write_bytes(data)
    inspect_damaged(path, **arguments(name))


@pytest.mark.parametrize("name", ["control-pt2", "counter-pt2", "pair-pt2"])
@settings(max_examples=60)
@given(position=st.integers(0, 10**6), replacement=st.sampled_from([b"-7", b"99999", b"null", b'"x"', b"[]", b"{}"]))
def test_a_changed_graph_raises_only_our_errors(name, position, replacement, tmp_path_factory):
    path = tmp_path_factory.mktemp("damaged") / "model"
    with zipfile.ZipFile(program(name)) as old, zipfile.ZipFile(path, "w") as new:
        for entry in old.namelist():
            data = old.read(entry)
            if entry.endswith("models/model.json"):
                digits = [at for at in range(len(data)) if data[at - 1 : at] == b" " and data[at : at + 1].isdigit()]
                at = digits[position % len(digits)]
                data = data[:at] + replacement + data[at:].lstrip(b"0123456789")
            new.writestr(entry, data)
    inspect_damaged(path)


def edited(path, entry, old, new, folder):
    entries = unzipped(path.read_bytes())
    (name,) = (name for name in entries if name.endswith(entry))
    assert old in entries[name]
    (folder / "model").write_bytes(zipped(entries | {name: entries[name].replace(old, new)}))
    return folder / "model"


@pytest.mark.parametrize(
    ("old", "new", "match"),
    [
        (b'"gain"', rb'"\ud800"', "surrogate"),
        (b'"mul": {', b'"other": {', "no type for output_0"),
        (b'{"as_int": 3}', b'{"as_int": 3' + b"0" * 20 + b"}", "damaged"),
        (b'{"as_int": 3}', b'{"as_int": [3]}', "damaged"),
    ],
    ids=["half a character", "an output with no type", "a huge number", "a list for a number"],
)
def test_a_signature_that_could_not_be_served_is_refused(old, new, match, tmp_path):
    with pytest.raises(torchless.LoadError, match=match):
        torchless.load(edited(program("scalars-pt2"), "models/model.json", old, new, tmp_path))


def test_samples_that_are_no_values_are_left_out(tmp_path):
    entries = unzipped(program("counter-pt2").read_bytes())
    samples = zipped({"archive/data.pkl": pickle.dumps(((2**64, 0), {}), 2)})
    (tmp_path / "model").write_bytes(zipped(entries | {"model/data/sample_inputs/model.pt": samples}))
    assert torchless.load(tmp_path / "model").bundled_inputs() == {}


def test_a_refusal_leaves_nothing_that_crashes_the_garbage_collector(tmp_path):
    """Python 3.11 crashes if it collects a memoryview before an iterator over it, which a traceback may hold."""
    data = (FIXTURES / "mobile/counter-flatbuffer.ptl").read_bytes()
    (tmp_path / "model").write_bytes(data.replace(struct.pack("<BxHi", 12, 0, 0), struct.pack("<BxHi", 200, 0, 0)))
    for _ in range(3):
        with pytest.raises(torchless.LoadError, match="opcode 200") as caught:
            torchless.inspect(tmp_path / "model")
        caught.value.itself = caught.value
        del caught
        gc.collect()


def test_a_view_with_too_many_elements_fails_the_call(tmp_path):
    old, new = b'"b", "arg": {"as_int": 2}', b'"b", "arg": {"as_int": 255}'
    module = torchless.load(edited(FIXTURES / "releases/torch-2.3.pt2", "program.json", old, new, tmp_path))
    with pytest.raises(torchless.InvalidArgumentError):
        module.forward(*module.example_inputs())


def test_bytecode_cannot_build_a_tuple_too_deep_to_hash(tmp_path):
    def fields(**named):
        return tuple(named.items())

    # x = None; for _ in range(10**6): x = (x,); return {x: None}
    listing = """DROP 0 0, LOADC 0 0, LOADC 1 0, LOADC 2 0, LOADC 3 0, LOOP 7 3, STOREN 1 2, LOADC 2 0, MOVE 2 0,
        TUPLE_CONSTRUCT 1 0, DROPR 1 0, JMP -6 0, LOADC 3 0, DICT_CONSTRUCT 0 2, RET 0 0"""
    instructions = [line.split() for line in listing.split(",")]
    code = fields(instructions=instructions, operators=(), constants=(0, 10**6, True, None), types=())
    anything = [fields(name="", type="Any", default_value=None)]
    bytecode = pickle.dumps((8, ("__torch__.Counter.forward", code, fields(arguments=anything, returns=anything))), 2)
    entries = unzipped((FIXTURES / "mobile/counter.ptl").read_bytes())
    (tmp_path / "model").write_bytes(zipped(entries | {"archive/bytecode.pkl": bytecode}))
    with pytest.raises(torchless.InvalidArgumentError, match="nested"):
        torchless.load(tmp_path / "model").forward()
