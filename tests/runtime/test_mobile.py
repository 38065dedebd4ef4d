import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchless
from tests.programs import FIXTURES, assert_same, plain

MOBILE = FIXTURES / "mobile"
ANSWERS = json.loads((MOBILE / "answers.json").read_text())
ROW = np.array([1, 2], np.float32)


def load(name, **options):
    return torchless.load(MOBILE / f"{name}.ptl", **options)


def segments(cache):
    return len(list(cache.glob("*/segment-*.onnx")))


def with_entry(name, path, entry, change):
    with zipfile.ZipFile(MOBILE / f"{name}.ptl") as source, zipfile.ZipFile(path, "w") as target:
        for each in source.namelist():
            target.writestr(each, change(source.read(each)) if each.endswith(entry) else source.read(each))
    return path


@pytest.mark.parametrize("name", [*ANSWERS, "counter-flatbuffer"])
def test_gives_the_lite_interpreters_answers(name):
    module = load(name)
    assert module.format == "ptl"
    for call in ANSWERS[name.removesuffix("-flatbuffer")]:
        assert_same(module.run(call["method"], *plain(call["inputs"])), plain(call["outputs"]))


def test_a_traced_network_is_one_graph_for_all_shapes(empty_cache):
    module = load("prepacked")
    for batch in (1, 1, 3, 1, 3):
        module.forward(np.ones((batch, 2, 4, 4), np.float32))
    assert segments(empty_cache) == 0
    assert module.method_meta()["batchable"]


def test_a_damaged_graph_is_compiled_again(empty_cache):
    with load("methods") as module:
        module.forward(ROW)
    for path in empty_cache.glob("*/segment-*.onnx"):
        path.write_bytes(b"damaged")
    assert_same(load("methods").forward(ROW), [ROW * 2, 1])


def test_a_float_input_compiles_nothing_new(empty_cache):
    module = load("methods")
    for gain in (0.5, 1.0, -3.25):
        assert_same(module.forward(ROW, gain), [ROW * gain, 1])
    assert segments(empty_cache) == 1


def test_a_server_runs_it_without_importing_the_compiler(empty_cache):
    code = f"""
import sys, numpy, torchless
with torchless.Compiler() as compiler:
    module = torchless.load({str(MOBILE / "methods.ptl")!r}, compiler=compiler)
    print(module.forward(numpy.ones(1, "float32"))[0], "onnx" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[2.] False\n"


def test_metadata_has_what_the_schema_records():
    module = load("methods")
    x, gain, shift = module.method_meta()["inputs"]
    assert (x["tag"], x["dtype"], x["shape"], x["nbytes"]) == ("Tensor", None, None, None)
    assert gain == {"name": "gain", "tag": "Double", "default": 2.0}
    assert (shift["nullable"], shift["default"]) == (True, None)
    assert [module.num_outputs(name) for name in ("forward", "halves", "name")] == [2, None, 1]
    assert module.method_meta("halves")["operators"] == {"aten::chunk": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("forward",), "takes 3 inputs"),
        (("forward", 1.0), "expected Tensor, got Double"),
        (("forward", ROW, 2.0, np.ones(3, np.float32)), "aten::add.Tensor"),
        (("total", 1), r"numbers is a List\[int\]"),
        (("invert", ROW, True), "aten::linalg_eigvals, which is not supported"),
        (("double", ROW, 60), "more than 16,777,216 items"),
    ],
)
def test_a_call_that_cannot_be_answered_says_why(call, message):
    with pytest.raises(torchless.InvalidArgumentError, match=message):
        load("methods").run(*call)


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr("torchless._script.call.MAX_STEPS", 100_000)
    module = load("methods")
    assert_same(module.run("spin", ROW, 100), [ROW])
    with pytest.raises(torchless.InvalidArgumentError, match="stopped after 100,000 steps"):
        module.run("spin", ROW, -1)


def test_inspect_warns_of_what_a_call_may_meet():
    report = torchless.inspect(MOBILE / "methods.ptl")
    assert report["runnable"]
    assert "aten::linalg_eigvals" in report["methods"]["invert"]["warnings"][0]
    assert "List[int]" in report["methods"]["total"]["uncallable"]


def test_state_is_each_modules_own_and_survives_a_failed_call():
    module = load("counter")
    assert module.method_meta()["stateful"]
    module.forward(ROW)[0][...] = 100
    with pytest.raises(torchless.InvalidArgumentError, match="ValueError: the total is negative"):
        module.forward(ROW * -5)
    assert_same(module.clone().forward(ROW), [ROW, 1])
    assert_same(module.forward(ROW), [ROW * 2, 2])
    assert_same([module.get_attribute("total")], [ROW * 2])
    module.reset()
    assert_same(module.forward(ROW), [ROW, 1])


def test_calls_that_change_state_take_turns():
    module = load("counter")
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: module.forward(ROW)[1], range(40))) == list(range(1, 41))


def test_bundled_inputs_are_listed_and_verified():
    module = load("prepacked")
    first, second = module.bundled_inputs()["forward"]
    assert_same(first.inputs, plain(ANSWERS["prepacked"][0]["inputs"]))
    assert second.inputs[0].shape == (1, 2, 4, 4)
    assert [(r["method"], r["status"]) for r in module.verify()["results"]] == [("forward", "ran")] * 2
    assert_same(module.example_inputs(), [np.ones((2, 2, 4, 4), np.float32)])


def test_a_method_executes_with_its_defaults_and_does_not_step():
    method = load("methods").method()
    method.set_input(ROW, 0)
    method.execute()
    assert_same(method.get_outputs(), [ROW * 2, 1])
    with pytest.raises(torchless.InvalidArgumentError, match="cannot be stepped"):
        method.step()


def test_metal_is_flagged_and_refused_by_name():
    assert [item["name"] for item in torchless.inspect(MOBILE / "metal.ptl")["missing"]] == [
        "metal_prepack::conv2d_run"
    ]
    with pytest.raises(torchless.LoadError, match=r"metal_prepack::conv2d_run .*Metal"):
        load("metal")


@pytest.mark.parametrize(
    ("entry", "change", "message"),
    [
        ("/data.pkl", lambda _: b"cmath\nfloor\n(K\x01tR.", "math.floor"),
        ("/bytecode.pkl", lambda data: data[:-40], "damaged"),
        ("/bytecode.pkl", lambda data: data.replace(b"K\x08", b"K\x0a", 1), "bytecode 10 is not supported"),
        ("/bytecode.pkl", lambda data: data.replace(b"aten::sum", b"aten::soy"), "operator aten::soy"),
        ("/data/0", lambda data: data[:-1], "truncated"),
    ],
)
def test_a_bad_entry_is_refused(entry, change, message, tmp_path):
    with pytest.raises(torchless.LoadError, match=message):
        torchless.load(with_entry("counter", tmp_path / "model.ptl", entry, change))


@pytest.mark.parametrize("name", ["counter", "counter-flatbuffer"])
@settings(max_examples=60)
@given(place=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255))
def test_a_changed_byte_raises_only_our_errors(name, tmp_path_factory, place, byte):
    def change(data):
        at = int(place * len(data))
        return data[:at] + bytes([byte]) + data[at + 1 :]

    path = tmp_path_factory.mktemp("damaged") / "model.ptl"
    if name == "counter":
        with_entry(name, path, "/bytecode.pkl", change)
    else:
        path.write_bytes(change((MOBILE / f"{name}.ptl").read_bytes()))
    with suppress(torchless.Error):
        assert isinstance(torchless.load(path).forward(ROW), list)
