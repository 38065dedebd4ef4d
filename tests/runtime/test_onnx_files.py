"""A user's `.onnx` goes to onnxruntime nearly as it is, but may not reach outside its folder or end the process."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import torchless
from tests.graphs import FLOAT, constant, in_branch, in_function, model, sampler
from tests.programs import assert_same

SECRET = np.array([1, 2], np.float32)


@pytest.fixture
def load(tmp_path):
    (tmp_path / "inner").mkdir()

    def load_model(proto, **options):
        (tmp_path / "inner/model.onnx").write_bytes(proto.SerializeToString())
        return torchless.load(tmp_path / "inner/model.onnx", **options)

    return load_model


def external(location, dims=(2,), **entries):
    tensor = onnx.TensorProto(name="w", data_type=FLOAT, dims=dims, data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def sparse(values, size=2):
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.arange(2)), [size])


def as_a_functions_default(tensor):
    node = helper.make_node("Constant", [], ["y"])
    node.attribute.add(name="value", ref_attr_name="default", type=onnx.AttributeProto.TENSOR)
    call, function = in_function([node])
    function.attribute_proto.append(helper.make_attribute("default", tensor))
    return model([call], functions=[function])


def as_a_branchs_initializer(tensor):
    nodes = in_branch([COPY])
    for attribute in nodes[-1].attribute:
        attribute.g.initializer.append(tensor)
    return model(nodes)


def inside_a_function(nodes, inputs=(), **options):
    call, function = in_function(nodes, inputs)
    return model([call], inputs, functions=[function], **options)


COPY = helper.make_node("Identity", ["w"], ["y"])
PLACES = {
    "initializer": lambda tensor: model([COPY], initializer=[tensor]),
    "sparse": lambda tensor: model([helper.make_node("Abs", ["w"], ["y"])], sparse_initializer=[sparse(tensor)]),
    "attribute": lambda tensor: model([constant("y", tensor)]),
    "subgraph": as_a_branchs_initializer,
    "subgraph's attribute": lambda tensor: model(in_branch([constant("y", tensor)])),
    "function": lambda tensor: inside_a_function([constant("y", tensor)]),
    "function's default": as_a_functions_default,
}


@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_read_from_the_programs_folder_and_nowhere_else(place, load, tmp_path):
    for path in (tmp_path / "secret", tmp_path / "inner/own"):
        path.write_bytes(SECRET.tobytes())
    (tmp_path / "inner/link").symlink_to(tmp_path / "secret")
    (tmp_path / "inner/folder").symlink_to(tmp_path)
    np.testing.assert_array_equal(load(PLACES[place](external("own"))).forward()[0], SECRET)
    # The last two are a file of the cache entry, and onnxruntime's tag for an address in memory.
    for location in (tmp_path / "secret", "../secret", "link", "folder/secret", "program", "*/_ORT_MEM_ADDR_/*"):
        with pytest.raises(torchless.LoadError, match="missing: data"):
            load(PLACES[place](external(location)))


@pytest.mark.parametrize("entries", [{"offset": 4}, {"offset": -4}, {"length": 4}, {"length": 2**40}, {"offset": "x"}])
def test_external_data_must_be_where_it_is_said_to_be(entries, load, tmp_path):
    (tmp_path / "inner/own").write_bytes(SECRET.tobytes())
    with pytest.raises(torchless.LoadError):
        load(model([COPY], initializer=[external("own", **entries)]))


@pytest.mark.parametrize("wrap", [model, inside_a_function, lambda nodes: model(in_branch(nodes))])
@pytest.mark.parametrize(
    ("operator", "attributes", "reason"),
    [
        ("EPContext", {"domain": "com.microsoft", "embed_mode": 0, "ep_cache_context": "../blob"}, "loads code"),
        ("Snpe", {"domain": "com.microsoft"}, "loads code"),
        ("Conv", {"domain": "com.microsoft.nchwc"}, "one machine"),
        ("StringNormalizer", {"locale": "/locale"}, "plain name"),
        ("PyOp", {"domain": "ai.onnx.contrib"}, "ai.onnx.contrib::PyOp"),
    ],
)
def test_operators_that_read_files_or_load_code_are_refused(operator, attributes, reason, wrap, load):
    with pytest.raises(torchless.LoadError, match=reason):
        load(wrap([helper.make_node(operator, [], ["y"], **attributes)]))


@pytest.mark.parametrize("place", PLACES)
def test_tensors_are_held_to_the_limit(place, load):
    with pytest.raises(torchless.TooLargeError):
        load(PLACES[place](onnx.TensorProto(name="w", data_type=FLOAT, dims=[2**30])), max_bytes=2**20)


def test_a_sparse_tensor_counts_at_its_dense_size(load):
    with pytest.raises(torchless.TooLargeError):
        load(model([COPY], sparse_initializer=[sparse(numpy_helper.from_array(SECRET, "w"), 2**30)]), max_bytes=2**20)


def test_a_name_that_is_not_text_is_refused(tmp_path):
    data = model([constant("name", SECRET)]).SerializeToString()
    (tmp_path / "model").write_bytes(data.replace(b"name", b"nam\xff"))
    with pytest.raises(torchless.LoadError, match="damaged"):
        torchless.load(tmp_path / "model")


def test_deep_subgraphs_are_refused(load):
    graph = (deep := model([COPY])).graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    with pytest.raises(torchless.LoadError, match="nested too deeply"):
        load(deep)


def floats(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def integers(*values, dtype=np.int64):
    return np.array(values, dtype)


MS = {"domain": "com.microsoft"}
GRU, LSTM = [floats(3, 2, 4), floats(1, 15, 4), floats(1, 15, 5)], [floats(3, 2, 4), floats(1, 20, 4), floats(1, 20, 5)]
STFT = [floats(1, 16, 1), np.array(4), floats(8)]
CHANNELS = [floats(2, 2, 3), floats(2), floats(2)]
# An operator, its attributes, inputs that it takes, and changes to them that would end the process.
FATAL = [
    ("GRU", {"hidden_size": 5}, GRU, {0: floats(3, 0, 4)}),
    ("GRU", {"hidden_size": 5}, GRU, {0: floats(0, 2, 4)}),
    ("LSTM", {"hidden_size": 5}, LSTM, {0: floats(3, 0, 4)}),
    ("Div", {}, [integers(7, -(2**63) + 1), integers(-1, -1)], {0: integers(7, -(2**63))}),
    ("Div", {}, [integers(-(2**31), dtype=np.int32), np.array(2, np.int32)], {1: np.array(-1, np.int32)}),
    ("ConvTranspose", {}, [floats(1, 1, 3, 4, 5), floats(1, 2, 3, 3, 3)], {0: floats(1, 1, 0, 4, 5)}),
    ("InstanceNormalization", {}, CHANNELS, {0: floats(2, 2, 0)}),
    ("Unique", {"axis": 1}, [floats(2, 3, 2)], {0: floats(2, 3, 0)}),
    ("STFT", {}, STFT, {2: floats(0)}),
    ("STFT", {}, [*STFT[:2], None, np.array(8)], {3: np.array(0)}),
    ("DFT", {}, [floats(1, 4, 1)], {0: floats()}),
    ("RoiAlign", {}, [floats(1, 1, 4, 4), floats(1, 4), integers(0)], {1: floats(4)}),
    ("Inverse", MS, [floats(2, 3, 3)], {0: floats(2, 3, 1)}),
    ("MultiHeadAttention", MS | {"num_heads": 2}, [floats(2, 3, 4)] * 3, {2: floats(2, 3, 0)}),
    ("SkipLayerNormalization", MS, [floats(2, 3, 4), floats(2, 3, 4), floats(4)], {1: floats(0, 3, 4)}),
]


def single(operator, attributes, inputs, wrap=model, **options):
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    kinds = {n: (helper.np_dtype_to_tensor_dtype(x.dtype), None) for n, x in zip(names, inputs, strict=True) if n}
    return wrap([helper.make_node(operator, names, ["y"], **attributes)], kinds, result_type=kinds["x0"][0], **options)


def given(inputs, changes=None):
    return [value for value in (dict(enumerate(inputs)) | (changes or {})).values() if value is not None]


@pytest.mark.parametrize(("operator", "attributes", "inputs", "changes"), FATAL, ids=[row[0] for row in FATAL])
def test_input_that_would_end_the_process_fails_the_call(operator, attributes, inputs, changes, load):
    module = load(proto := single(operator, attributes, inputs))
    with pytest.raises(torchless.InvalidArgumentError, match=f"inputs: {operator} (cannot|has too few|takes only)"):
        module.forward(*given(inputs, changes))
    plain = onnxruntime.InferenceSession(proto.SerializeToString())
    feed = {value.name: array for value, array in zip(proto.graph.input, given(inputs), strict=True)}
    if operator == "InstanceNormalization":  # which is moved to a kernel with more precise sums
        assert_same(module.forward(*given(inputs))[:1], plain.run(None, feed)[:1])
    else:
        np.testing.assert_array_equal(module.forward(*given(inputs))[0], plain.run(None, feed)[0])


@pytest.mark.parametrize(
    "wrap",
    [
        inside_a_function,
        lambda nodes, inputs, **options: model(in_branch(nodes), inputs, **options),
        lambda nodes, inputs, **options: model(nodes, inputs, opset=7, **options),
    ],
    ids=["function", "subgraph", "opset 7"],
)
def test_guards_reach_every_kind_of_graph(wrap, load):
    module = load(single("GRU", {"hidden_size": 5}, GRU, wrap))
    assert module.forward(*GRU)[0].shape == (3, 1, 2, 5)
    with pytest.raises(torchless.InvalidArgumentError):
        module.forward(*given(GRU, {0: floats(3, 0, 4)}))


def test_what_onnxruntime_can_do_is_not_refused(load):
    assert load(single("InstanceNormalization", {}, CHANNELS)).forward(floats(0, 2, 3), *CHANNELS[1:])[0].size == 0
    division = load(single("Div", {}, [integers(), integers()]))
    assert division.forward(integers(), integers())[0].size == 0
    with pytest.raises(torchless.InvalidArgumentError, match="by zero"):
        division.forward(integers(1), integers(0))


def test_what_is_known_to_be_safe_has_no_guard(load, empty_cache):
    nodes = [
        constant("two", 2),
        helper.make_node("Div", ["n", "two"], ["half"]),
        helper.make_node("Div", ["x", "x"], ["ones"]),
        helper.make_node("InstanceNormalization", ["ones", "w", "w"], ["y"]),
    ]
    load(model(nodes, {"n": (onnx.TensorProto.INT64, [1]), "x": (FLOAT, ["batch", 2, 3]), "w": (FLOAT, [2])}))
    (saved,) = empty_cache.glob("*/*.onnx")
    assert list(onnx.load(saved).graph.node) == nodes


def test_the_sampler_runs(load):
    (result,) = load(sampler()).forward(floats(3, 1, 2), integers(5))
    np.testing.assert_allclose(result, np.broadcast_to([1 / (1 + np.e), np.e / (1 + np.e)], (3, 1, 1, 2)), rtol=1e-5)


@pytest.mark.parametrize("spoil", ["absent", "a number"])
def test_an_if_without_its_branch_is_refused(load, spoil):
    condition, choice = in_branch([helper.make_node("Neg", ["x"], ["y"])])
    others = [attribute for attribute in choice.attribute if attribute.name != "then_branch"]
    del choice.attribute[:]
    choice.attribute.extend(others + [helper.make_attribute("then_branch", 1)] * (spoil == "a number"))
    with pytest.raises(torchless.LoadError, match="then_branch"):
        load(model([condition, choice], {"x": (FLOAT, ["batch", 2])}))


def test_a_refusal_quotes_none_of_onnxruntimes_source(load):
    untyped = model([helper.make_node("Add", ["x", "w"], ["y"])], {"x": (FLOAT, [2])})
    untyped.graph.initializer.add(name="w")
    with pytest.raises(torchless.LoadError, match="cannot load the graph: This is an invalid model"):
        load(untyped)


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]], ids=["flat", "coordinates"])
def test_sparse_weights_survive_the_rewriting_of_a_graph(indices, load):
    values = numpy_helper.from_array(np.array([3, 5], np.float32), "weight")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 2])
    nodes = [
        helper.make_node("Constant", [], ["shift"], sparse_value=sparse),
        helper.make_node("Mul", ["x", "weight"], ["product"]),
        helper.make_node("Add", ["product", "shift"], ["shifted"]),
        helper.make_node("ReduceSum", ["shifted"], ["y"], keepdims=0),  # of unknown length, so it is made more precise
    ]
    module = load(model(nodes, {"x": (FLOAT, ["rows", 2, 2])}, sparse_initializer=[sparse]))
    assert module.forward(np.array([[[1, 10], [100, 1000]]], np.float32))[0] == 3 * 10 + 5 * 100 + 3 + 5
