"""A small file cannot make a load allocate more than `max_bytes`, or recurse until the process dies."""

import copy
import json
import pickle
import struct
import tracemalloc
import zipfile

import pytest

import torchless
from tests.mutations import unzipped, zipped
from tests.programs import FIXTURES, assert_same, calls, load, program

LIMIT = 2**20
GRAPH, WEIGHTS = "model/models/model.json", "model/data/weights/model_weights_config.json"
SAMPLES = "model/data/sample_inputs/model.pt"
COUNTER_PTL = (FIXTURES / "mobile/counter.ptl").read_bytes()


@pytest.fixture
def refused(tmp_path):
    """Loads the bytes, which must be refused without having taken much memory."""
    load("counter-pt2").close()
    torchless.inspect(program("counter-pt2"))  # importing the compiler is not the file's doing

    def refuse(data, error, match):
        (tmp_path / "model").write_bytes(data)
        tracemalloc.start()
        try:
            with pytest.raises(error, match=match):
                torchless.load(tmp_path / "model", max_bytes=LIMIT)
            assert tracemalloc.get_traced_memory()[1] < 16 * LIMIT
        finally:
            tracemalloc.stop()

    return refuse


def entries(name="counter-pt2"):
    return unzipped(program(name).read_bytes())


def deflated(contents):
    return zipped(contents, zipfile.ZIP_DEFLATED)


def with_graph(name, change):
    graph = json.loads((contents := entries(name))[GRAPH])
    change(graph)
    return zipped(contents | {GRAPH: json.dumps(graph)})


def with_pickle(opcodes):
    return zipped(unzipped(COUNTER_PTL) | {"archive/data.pkl": b"\x80\x02" + opcodes + b"."})


@pytest.mark.parametrize("name", ["mlp-pt2", "mlp-pte", "mlp-ptd", "mlp-xnnpack", "mlp-onnx"])
def test_weights_are_held_to_the_limit(name, empty_cache):
    with pytest.raises(torchless.TooLargeError, match="the limit is 4,000"):
        load(name, max_bytes=4000)
    method, inputs, outputs = calls(name)[0]
    assert_same(load(name, max_bytes=LIMIT).run(method, *inputs), outputs)


@pytest.mark.parametrize(
    "bomb",
    [
        lambda: deflated(entries() | {"model/data/weights/weight_0": bytes(32 * LIMIT)}),
        lambda: deflated(entries() | {f"model/extra/{index}": bytes(LIMIT // 4) for index in range(5)}),
        lambda: deflated(unzipped(COUNTER_PTL) | {"archive/data/0": bytes(32 * LIMIT)}),
        lambda: zipped(entries() | {SAMPLES: deflated({"archive/data.pkl": bytes(32 * LIMIT)})}),
        lambda: deflated(entries() | {"x": bytes(LIMIT * 2 // 3), SAMPLES: deflated({"y": bytes(LIMIT * 2 // 3)})}),
    ],
    ids=["one entry", "the sum", "a storage", "nested", "the sum with nested"],
)
def test_a_zip_bomb_is_refused_before_it_is_inflated(bomb, refused):
    refused(bomb(), torchless.TooLargeError, "once inflated")


def test_an_entry_is_not_inflated_past_the_size_that_it_declares(refused):
    data = deflated(entries() | {"model/data/weights/weight_0": bytes(34_567_890)})
    refused(data.replace(struct.pack("<I", 34_567_890), struct.pack("<I", 8)), torchless.LoadError, "not the size")


def test_entries_may_not_overlap(refused):
    data = zipped({"large": bytes(9000), "small": bytes(77)} | entries())
    refused(data.replace(struct.pack("<II", 77, 77), struct.pack("<II", 9000, 9000)), torchless.LoadError, "overlap")


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_only_deflate_is_inflated(method, refused):
    refused(zipped(entries(), method), torchless.LoadError, "zip it with deflate")


def test_json_counts_at_the_size_that_it_parses_to(refused):
    refused(zipped(entries() | {GRAPH: b"[" + b"{}," * LIMIT + b"{}]"}), torchless.TooLargeError, "parsing")


def test_an_expanded_weight_counts_at_its_full_size(refused):
    contents = entries()
    graph, weights = json.loads(contents[GRAPH]), json.loads(contents[WEIGHTS])
    for meta in (graph["graph_module"]["graph"]["tensor_values"]["b_table"], weights["config"]["table"]["tensor_meta"]):
        meta["sizes"][0], meta["strides"][0] = {"as_int": 2**25}, {"as_int": 0}
    data = zipped(contents | {GRAPH: json.dumps(graph), WEIGHTS: json.dumps(weights)})
    refused(data, torchless.TooLargeError, "weights")


def test_an_expanded_mobile_tensor_counts_at_its_full_size(refused):
    contents = unzipped(COUNTER_PTL)
    expanded = contents["archive/data.pkl"].replace(b"(K\x02t(K\x01t", b"(J\0\0\0\x10t(K\0t")  # sizes, then strides
    refused(zipped(contents | {"archive/data.pkl": expanded}), torchless.TooLargeError, "1,073,741,824 bytes")


def test_planned_memory_is_held_to_the_limit(refused):
    (size,) = load("mlp-pte").method_meta()["memory_planned_buffer_sizes"]
    data = program("mlp-pte").read_bytes().replace(struct.pack("<Iqq", 2, 0, size), struct.pack("<Iqq", 2, 0, 2**40))
    refused(data, torchless.TooLargeError, "planned for forward")


def test_a_buffer_with_no_data_is_held_to_the_limit(refused):
    data = program("counter-pte").read_bytes().replace(struct.pack("<3I", 2, 4, 2), struct.pack("<3I", 2, 2**28, 2))
    refused(data, torchless.TooLargeError, "buffers")


def test_fields_that_share_one_long_vector_are_not_read_over_and_over(refused):
    def table(*, vtable_at, at, target):
        return struct.pack("<iI", at - vtable_at, target - at - 4)

    count, length = 1000, 10**5
    vtables = struct.pack("<4H3H2x", 8, 8, 0, 4, 6, 8, 4)  # the root has its methods, and a method has its name
    method = 36 + 4 * count
    methods = struct.pack(f"<{count + 1}I", count, *(method - at for at in range(36, method, 4)))
    data = struct.pack("<I4s", 24, b"ET12") + vtables + table(vtable_at=8, at=24, target=32) + methods
    data += table(vtable_at=16, at=method, target=method + 8) + struct.pack("<I", length) + b"x" * length
    refused(data, torchless.LoadError, "over and over")


@pytest.mark.parametrize(
    ("opcodes", "match"),
    [
        (b"}N" + b"\x85" * 10**6 + b"Ns", "nested more than 128 deep"),
        (b"}Nq\0" + b"h\0\x86q\0" * 60 + b"Ns", "repeat one another"),
        (b"Nr\xff\xff\xff\x7f", "number 2147483647"),
        (b"]q\0h\0a", "contains itself"),
        (b"\x8e" + struct.pack("<Q", 2**40), "damaged"),
        (b"\x82\x01", "EXT1"),
        (pickle.dumps("\ud800", 2)[2:-1], "surrogate"),
    ],
    ids=["a deep key", "a key that doubles", "a far memo", "a cycle", "long bytes", "an extension", "a surrogate"],
)
def test_a_pickle_is_looked_over_before_it_is_loaded(opcodes, match, refused):
    refused(with_pickle(opcodes), torchless.LoadError, match)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_later_pickle_protocols_are_read(protocol, tmp_path):
    saved = zipped({"archive/data.pkl": pickle.dumps((tuple(range(10**5)), {}), protocol)})
    (tmp_path / "model").write_bytes(zipped(entries() | {SAMPLES: saved}))
    assert torchless.inspect(tmp_path / "model")["bundled_inputs"]["forward"] == [{"inputs": ["Int 0", "Int 1"]}]


def test_deep_json_is_refused(refused):
    refused(zipped(entries() | {GRAPH: b"[" * 10**5}), torchless.LoadError, "nested too deeply")


@pytest.mark.parametrize(
    "text", ["-" * 200 + "1", "-" * 10**4 + "1", "(" * 300 + ")" * 300, "1+" * 10**4 + "1"], ids=len
)
def test_a_deep_expression_is_refused(text, refused):
    refused(with_graph("counter-pt2", lambda graph: graph.update(guards_code=[text])), torchless.LoadError, "nested")


def test_deep_subgraphs_are_refused(refused):
    def nest(program):
        (cond,) = (node for node in program["graph_module"]["graph"]["nodes"] if node["target"].endswith("cond"))
        inner = copy.deepcopy(cond)
        inner["inputs"][0]["arg"] = {"as_bool": True}
        for _ in range(40):
            cond["inputs"][1]["arg"]["as_graph"]["graph"]["nodes"].append(cond := copy.deepcopy(inner))

    refused(with_graph("control-pt2", nest), torchless.LoadError, "subgraphs are nested too deeply")


def test_a_deep_mobile_type_is_refused(refused):
    contents, deep = unzipped(COUNTER_PTL), b"Tuple[" * 100 + b"Tensor" + b"]" * 100
    code = contents["archive/bytecode.pkl"].replace(b"X\6\0\0\0Tensor", b"X" + struct.pack("<I", len(deep)) + deep)
    refused(zipped(contents | {"archive/bytecode.pkl": code}), torchless.LoadError, "type is nested")


@pytest.mark.parametrize("name", ["../{}", "{}", "model/../../{}", "model/data/weights/../../../../{}"])
def test_an_entrys_name_is_never_a_path(name, tmp_path, empty_cache):
    (folder := tmp_path / "inner").mkdir()
    outside = tmp_path / "outside"
    outside.write_bytes(entries()["model/data/weights/weight_0"])
    entry = name.format(outside if name == "{}" else outside.name)
    (folder / "model").write_bytes(zipped(entries() | {entry: b"overwritten", f"{entry}-new": b""}))
    torchless.load(folder / "model")
    assert [path.name for path in tmp_path.rglob("outside*")] == ["outside"]
    assert outside.read_bytes() != b"overwritten"
    (folder / "model").write_bytes(
        zipped(entries() | {WEIGHTS: entries()[WEIGHTS].replace(b"weight_0", entry.encode())})
    )
    with pytest.raises(torchless.LoadError, match="has no entry"):
        torchless.load(folder / "model")
