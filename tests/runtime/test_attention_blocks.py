"""Attention in blocks of queries, on real exports and on the operator table's rows."""

from contextlib import suppress

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import torchless
from tests.compiled import operator_counts
from tests.operators import replay, store
from tests.programs import FIXTURES
from torchless._compiler.repairs import attention
from torchless._compiler.repairs.attention import blocks, flash

FOLDER = FIXTURES / "attention"


def stored_call(file, length):
    """The inputs, and a check of the result against PyTorch's."""
    with np.load(FOLDER / f"{file.partition('.')[0]}.npz") as stored:
        ids, mask, positions, expected = (stored[f"{key}{length}"] for key in ("ids", "mask", "positions", "expected"))
    return [ids, mask], lambda result: np.testing.assert_allclose(result[:, positions], expected, rtol=1e-3, atol=2e-4)


@pytest.fixture
def tiny_blocks(monkeypatch, empty_cache):
    monkeypatch.setattr(attention, "MAX_WHOLE_SCORES", 0)
    monkeypatch.setattr(attention, "MAX_WHOLE_QUERIES", 1)
    monkeypatch.setattr(blocks, "SCORES_IN_A_BLOCK", 1)
    monkeypatch.setattr(blocks, "MIN_QUERIES_IN_A_BLOCK", 2)


@pytest.mark.parametrize("file", ["bert.pt2", "llama.pt2", "llama.onnx", "causal.pt2", "causal.pte", "causal.onnx"])
def test_short_and_long_calls_give_pytorchs_answers(file):
    module = torchless.load(FOLDER / file)
    assert operator_counts(module)["Loop"] == (1 if "causal" in file else 2)
    assert not module.method_meta().get("warnings")
    for length in (20, 1201):
        inputs, check = stored_call(file, length)
        check(module.forward(*inputs)[0])


def test_it_stays_batchable():
    assert torchless.load(FOLDER / "bert.pt2").method_meta()["batchable"]


def test_a_fixed_length_is_not_charged_for_a_whole_mask():
    module = torchless.load(FOLDER / "bert.fixed.pt2", max_bytes=2**25)
    assert (operator_counts(module)["Loop"], operator_counts(module)["If"]) == (2, 0)


def test_a_length_that_is_bounded_low_keeps_its_graph():
    counts = operator_counts(torchless.load(FIXTURES / "tasks/embedder/model.pt2"))
    assert counts["Attention"]
    assert not counts["Loop"]


@pytest.mark.usefixtures("tiny_blocks")
def test_the_operator_tables_attention_gives_the_same_answers_in_blocks(tmp_path):
    player = replay._Player(tmp_path)
    in_blocks = 0
    for recording in store.read("attention"):
        faults = [fault for call in (None, *recording.calls) for fault in player.take((recording, call)).faults]
        assert not faults, recording.name
        in_blocks += bool(player._module and operator_counts(player._module)["Loop"])
    assert in_blocks >= 10


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize(
    ("attributes", "kv_heads", "keys", "kernel"),
    [
        ("is_causal = 0", 4, "k", "MultiHeadAttention"),
        ("scale = 0.7", 4, "n", "MultiHeadAttention"),
        ("is_causal = 1", 4, "n", "GroupQueryAttention"),
        ("is_causal = 1, scale = 0.7", 2, "n", "GroupQueryAttention"),
        ("is_causal = 1", 2, "k", "Loop"),
        ("is_causal = 0", 2, "n", "Loop"),
        ("softcap = 1.5", 4, "n", "Loop"),
    ],
)
def test_a_flash_kernel_is_used_only_where_it_gives_the_same(attributes, kv_heads, keys, kernel, is_merged, tmp_path):
    def shape(heads, length):
        return ["b", length, heads * 8] if is_merged else ["b", heads, length, 8]

    shapes = {"q": shape(4, "n"), "key": shape(kv_heads, keys), "v": shape(kv_heads, keys)}
    declared = {name: f"float[{', '.join(map(str, sizes))}]" for name, sizes in shapes.items()}
    attributes += f", q_num_heads = 4, kv_num_heads = {kv_heads}" if is_merged else ""
    text = f"""
        <ir_version: 11, opset_import: ["": 23]>
        attend ({", ".join(f"{kind} {name}" for name, kind in declared.items())}) => ({declared["q"]} y) {{
            y = Attention<{attributes}>(q, key, v)
        }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    module = torchless.load(tmp_path / "model.onnx")
    assert operator_counts(module)[kernel if flash._has_flash_kernels() else "Loop"] == 1
    random = np.random.default_rng(0)
    lengths = {"b": 2, "n": 75, "k": 50}
    feed = {name: random.standard_normal([lengths.get(n, n) for n in sizes], "f") for name, sizes in shapes.items()}
    feed["q"] *= 10
    feed["q"].flat[-1] = np.nan
    (expected,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    np.testing.assert_allclose(module.forward(*feed.values())[0], expected, atol=5e-5)


def spelled_out(path, mask, outputs="float[b, n, 4] y"):
    path.write_bytes(
        onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 14]>
        attend (float[b, n, 4] q, float[b, 4, k] key, float[b, k, 4] v, float[r, k] m) => ({outputs}) {{
            products = MatMul(q, key)
            {mask}
            scores = Add(products, mask)
            weights = Softmax<axis = -1>(scores)
            y = MatMul(weights, v)
        }}""").SerializeToString()
    )
    return path


def operands(mask_rows):
    random = np.random.default_rng(0)
    shapes = {"q": (2, 7, 4), "key": (2, 4, 5), "v": (2, 5, 4), "m": (mask_rows, 5)}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("mask_rows", [1, 7])
@pytest.mark.parametrize(
    ("mask", "outputs", "loops"),
    [
        ("mask = Identity(m)", "", 1),
        ("mask = Trilu(m)", "", 1),  # whose one row, if it has one, is broadcast afterwards
        ("mask = Trilu<upper = 0>(m)", "", 1),
        ("mask = Softmax<axis = 0>(m)", "", 1),
        ("mask = Neg(m)", ", float[r, k] mask", 1),
        ("mask = ReduceMax<axes = [1]>(products)", "", 0),
        ("mask = Identity(m)", ", float[b, n, k] weights", 0),
    ],
)
def test_what_needs_all_the_rows_is_made_whole(mask, outputs, loops, mask_rows, tmp_path):
    path = spelled_out(tmp_path / "model.onnx", mask, f"float[b, n, 4] y{outputs}")
    module = torchless.load(path)
    feed = operands(mask_rows)
    assert operator_counts(module)["Loop"] == loops
    expected = onnxruntime.InferenceSession(path).run(None, feed)
    for found, wanted in zip(module.forward(*feed.values()), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("mask_rows", [6, 8])
def test_a_mask_of_another_length_is_still_refused(mask_rows, tmp_path):
    module = torchless.load(spelled_out(tmp_path / "model.onnx", "mask = Identity(m)"))
    with pytest.raises(torchless.InvalidArgumentError):
        module.forward(*operands(mask_rows).values())


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("length", ["n", 5])
def test_an_empty_batch_is_answered_or_refused(length, tmp_path):
    kind = f"float[b, 2, {length}, 8]"
    text = f"""
        <ir_version: 11, opset_import: ["": 23]>
        attend ({kind} x) => ({kind} y) {{ y = Attention<is_causal = 1>(x, x, x) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    module = torchless.load(tmp_path / "model.onnx")
    with suppress(torchless.InvalidArgumentError):
        assert module.forward(np.zeros((0, 2, 5, 8), np.float32))[0].shape == (0, 2, 5, 8)
    np.testing.assert_allclose(module.forward(np.ones((1, 2, 5, 8), np.float32))[0], 1, rtol=1e-6)
