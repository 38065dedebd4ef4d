"""The rewrites that make decoding fast, pinned on real exports. A missed one would show in nothing but time."""

import os
from collections import Counter

import numpy as np
import onnx_ir
import pytest

import torchless
from tests.compiled import operator_counts
from tests.decoders import SHARING, Expected, module_of, path_of
from torchless import Bundle, Feed
from torchless._compiler.decoding import positions, rows
from torchless._compiler.decoding.one_token import TakesTurnsError
from torchless._engine.decoding import slots
from torchless._engine.session import Session


def shared_graph(module):
    executable = module._executable
    return onnx_ir.load(executable.folder / executable.manifest.methods["forward"].decoding.shared.graph.file).graph


@pytest.fixture
def passes(monkeypatch):
    """For each pass over the weights, how many tokens it took and how many rows of logits it computed."""
    seen = []
    run_bound = Session.run_bound

    def watched(self, binding, feed, options):
        results = run_bound(self, binding, feed, options)
        seen.append((len(feed["tokens"]), len(results[0])))
        return results

    monkeypatch.setattr(Session, "run_bound", watched)
    return seen


@pytest.mark.parametrize("name", SHARING)
def test_each_layer_attends_in_place_and_nothing_spans_the_capacity(name):
    module = module_of(name)
    assert module.method_meta()["decoding"] == {"context_length": 256, "takes_turns": None}
    assert "warnings" not in module.method_meta()
    graph = shared_graph(module)
    counts = Counter(node.op_type for node in graph)
    assert counts["GroupQueryAttention"] == 2
    assert counts.keys().isdisjoint({"Attention", "Softmax", "ScatterND", "RotaryEmbedding", "Transpose", "Cos"})
    if name != "gemma3":  # whose queries and keys have norms of their own
        assert counts["Gemm"] == {"gpt2": 9}.get(name, 11)


@pytest.mark.parametrize("name", SHARING)
def test_a_prompt_and_single_tokens_share_one_pass_with_logits_only_where_wanted(name, passes):
    decoder = module_of(name).decoder()
    passes.clear()
    caches = [decoder.new_cache() for _ in range(4)]
    decoder.step([Feed(caches[0], [3] * 20, 0), Feed(caches[1], [4] * 9), Feed(caches[2], [5]), Feed(caches[3], [6])])
    decoder.step([Feed(caches[0], [3] * 20, 0)])
    decoder.step([Feed(caches[3], [7]), Feed(caches[1], [8])])
    assert passes == [(31, 3), (20, 0), (2, 2)]


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3"])
def test_forward_attends_to_the_rows_in_use_and_keeps_its_answers(name):
    expected = Expected(name)
    with module_of(name).clone() as module:
        path = module._executable.folder / module._executable.manifest.methods["forward"].graph.file
        kernels = [node for node in onnx_ir.load(path).graph.all_nodes() if node.op_type == "Attention"]
        assert kernels
        assert all(node.inputs[1].shape[2] != 256 for node in kernels)
        for text, start, stop in [(1, 0, 200), (0, 0, 5), (0, 5, 6), (0, 6, 40), (0, 40, 255), (0, 255, 256)]:
            (logits,) = module.forward(np.array([expected.texts[text][start:stop]]), np.arange(start, stop))
            if text == 0 and stop != 255:
                expected.assert_ends_at(0, stop, logits[0, -1:])


def test_caches_keep_their_rows_when_they_lose_their_slots_or_outgrow_them(monkeypatch):
    monkeypatch.setattr(slots, "_MOST_SPARE_SLOTS", 2)
    monkeypatch.setattr(slots, "_LEAST_CAPACITY", 8)
    decoder = module_of("llama").decoder()
    expected = Expected("llama")
    random = np.random.default_rng(0)
    caches = {index: decoder.new_cache() for index in range(9)}
    for step in range(40):
        chosen = random.choice(9, 1 + step // 10, replace=False).tolist()
        stops = [int(random.choice([3, 7, 12] if step < 20 else [12, 40, 131])) for _ in chosen]
        feeds = []
        for index, stop in zip(chosen, stops, strict=True):
            length = min(len(caches[index]), stop - 1)
            if step % 3:
                caches[index].truncate(length)
            else:
                caches[index] = caches[index].copy(length)
            feeds.append(Feed(caches[index], expected.texts[index % 3][length:stop]))
        for index, stop, logits in zip(chosen, stops, decoder.step(feeds), strict=True):
            expected.assert_ends_at(index % 3, stop, logits)


def test_a_conversation_ends_its_context_beside_a_prompt():
    decoder = module_of("llama").decoder()
    expected = Expected("llama")
    first, second, _ = expected.texts
    cache = decoder.new_cache()
    decoder.step([Feed(cache, first[:255], 0)])
    results = decoder.step([Feed(cache, first[255:]), Feed(decoder.new_cache(), second[:12])])
    expected.assert_ends_at(0, 256, results[0])
    expected.assert_ends_at(1, 12, results[1])


def test_a_cache_takes_memory_for_its_tokens_and_frees_its_slot():
    decoder = module_of("llama").decoder()
    cache = decoder.new_cache()
    assert cache.nbytes == 0
    decoder.step([Feed(cache, [1] * 256)])
    assert cache.nbytes == decoder.cache_bytes(256) == 2 * 2 * 2 * 256 * 16 * 4
    assert decoder.cache_bytes(1) == 2 * 2 * 2 * os.sysconf("SC_PAGESIZE")
    block = cache._memory.slot.block
    del cache
    assert len(block.free) == block.num_slots


def test_the_weights_are_held_once_unless_forward_runs_too():
    module = module_of("gpt2")
    first, second = module.decoder(), module.decoder()
    first.step([Feed(first.new_cache(), [1])])
    module.wake()
    assert first._backend._session is second._backend._session
    assert module.memory().program_bytes == first._backend._session.nbytes


@pytest.mark.parametrize(
    ("rule", "reason"),
    [(None, "Sigmoid is not known to treat each token alone"), ("skipped", "did not give the answers of its own")],
)
@pytest.mark.usefixtures("empty_cache")
def test_a_graph_that_cannot_be_rewritten_rightly_takes_turns_and_says_why(rule, reason, monkeypatch):
    if rule:
        monkeypatch.setitem(rows._RULES, "Sigmoid", lambda tokens, node: [tokens.read(node.inputs[0])])
    else:
        monkeypatch.delitem(rows._RULES, "Sigmoid")
    name = "llama" if rule else "executorch"
    module = torchless.load(path_of(name), threads=1)
    decoder = module.decoder()
    assert reason in decoder.takes_turns
    assert module.method_meta()["decoding"] == {"context_length": 256, "takes_turns": decoder.takes_turns}
    expected = Expected(name)
    first, second, _ = expected.texts
    caches = [decoder.new_cache(), decoder.new_cache()]
    decoder.step([Feed(caches[0], first[:4] + second[:9], 0)])
    caches[0].truncate(4)
    assert caches[0]._memory.length == 4
    results = decoder.step([Feed(caches[0], first[4:12], 3), Feed(caches[1], second)])
    expected.assert_ends_at(0, 12, results[0])
    expected.assert_ends_at(1, 256, results[1])
    expected.assert_ends_at(0, 8, decoder.step([Feed(caches[0].copy(7), first[7:8])])[0])


@pytest.mark.parametrize(
    "mask",
    [[True, True, True, True], [True, False, True, False], [True, True, False, False], [-2.0, -1.0, 0.0, -np.inf]],
)
def test_a_mask_that_is_not_causal_is_found_out(mask):
    with pytest.raises(TakesTurnsError):
        positions._num_admitted(np.array(mask), 2)


def distributions(logits):
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("precision", "bits", "least"), [("int8", {8}, 0.999), ("int4", {4, 8}, 0.95)])
def test_reduced_precision_covers_the_output_layer_and_is_measured_on_text(precision, bits, least):
    expected = Expected("gpt2")
    texts = [Bundle([np.array([text[:40]]), np.arange(40)]) for text in expected.texts]
    samples = {"forward": texts} if precision == "int8" else None
    module = torchless.load(path_of("gpt2"), precision=precision, samples=samples, threads=1)
    meta = module.method_meta()
    assert meta["precision"]["inputs"] == ("supplied" if samples else "generated")
    assert least < meta["precision"]["cosine_similarity"] < 1
    assert meta["decoding"]["perplexity"].keys() == {"float32", precision}
    products = [node.attributes for node in shared_graph(module) if node.op_type == "MatMulNBits"]
    assert {attributes["bits"].value for attributes in products} == bits
    assert products[-1]["N"].value == 512
    assert operator_counts(module)["MatMulNBits"] == len(products)

    decoder = module.decoder()
    (alone,) = decoder.step([Feed(decoder.new_cache(), expected.texts[0][:12], 12)])
    assert np.sqrt(distributions(alone) * distributions(expected.first_logits(0))).sum(axis=1).mean() > least
    together = decoder.step([Feed(decoder.new_cache(), text[:12], 12) for text in expected.texts])
    np.testing.assert_allclose(together[0], alone, atol=1e-4)
    (own,) = module.forward(np.array([expected.texts[0][:12]]), np.arange(12))
    np.testing.assert_allclose(own[0], alone, atol=0.1)


def test_the_guard_refuses_a_precision_that_strays():
    with pytest.raises(torchless.LoadError, match=r"in int4, forward has a cosine similarity of 0\.9.* on generated"):
        torchless.load(path_of("executorch"), precision="int4", min_similarity=0.9999, threads=1)


def test_int4_applies_to_a_model_without_a_cache_too():
    module = torchless.load(path_of("uncached"), precision="int4", threads=1)
    assert operator_counts(module)["MatMulNBits"] == module.method_meta()["precision"]["num_layers"] > 0
    expected = Expected("uncached")
    decoder = module.decoder()
    (logits,) = decoder.step([Feed(decoder.new_cache(), expected.texts[0][:12], 12)])
    assert 0.9 < np.corrcoef(logits.ravel(), expected.first_logits(0).ravel())[0, 1] < 0.9999
