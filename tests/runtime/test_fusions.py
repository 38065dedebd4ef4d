import numpy as np
import pytest

import torchless
from tests.compiled import operator_counts
from tests.programs import assert_same, calls, load
from torchless._compiler import fusions
from torchless._compiler.front_ends import exported

KERNELS = "Attention GroupQueryAttention RotaryEmbedding LayerNormalization RMSNormalization Gelu Softmax".split()


def kernels(module):
    return {name: count for name, count in operator_counts(module).items() if name in KERNELS}


def assert_answers(module, name):
    for method, inputs, outputs in calls(name):
        assert_same(module.run(method, *inputs), outputs)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("transformer-pt2", {"Attention": 1, "LayerNormalization": 2}),
        ("transformer-xnnpack", {"Attention": 1, "LayerNormalization": 2}),
        ("decoder-pte", {"GroupQueryAttention": 1, "RotaryEmbedding": 2, "RMSNormalization": 1, "Gelu": 1}),
    ],
)
def test_kernels_are_found(name, expected):
    assert kernels(load(name)) == expected


@pytest.mark.parametrize("name", ["cnn-pt2", "cnn-pte"])
def test_batch_norm_goes_into_the_convolution(name):
    module = load(name)
    assert "BatchNormalization" not in operator_counts(module)
    assert_answers(module, name)


def test_other_providers_get_only_standard_operators(empty_cache, monkeypatch):
    monkeypatch.setattr(exported, "CPU", "another provider")
    module = load("decoder-pte")
    assert kernels(module) == {"Attention": 1, "RotaryEmbedding": 2, "RMSNormalization": 1, "Gelu": 1}
    assert_answers(module, "decoder-pte")


@pytest.mark.parametrize(
    ("spoil", "warning"),
    [
        (lambda fused: fused * 1.01, "the fusion of gelu is turned off"),
        (lambda fused: fused + fused.flatten().take(0, 10**6), "the fusion of gelu is turned off"),
        (lambda fused: fused.reshape([7, 13]), "it runs without fusions, because one of them failed to compile"),
    ],
    ids=["other-answers", "cannot-run", "cannot-compile"],
)
def test_a_bad_fusion_is_not_kept(empty_cache, monkeypatch, spoil, warning):
    def bad_gelu(result):
        fused = fusions.gelu(result)
        return None if fused is None else spoil(fused)

    monkeypatch.setattr(fusions, "_RECOGNISERS", [("gelu", bad_gelu)])
    module = load("decoder-pte")
    assert kernels(module) == {"Attention": 1}
    assert module.method_meta()["warnings"][0].startswith(warning)
    assert_answers(module, "decoder-pte")


def caches(module):
    return [module.get_attribute(name) for name in ("keys", "values")]


@pytest.mark.parametrize(
    ("tokens", "position", "pick", "message"),
    [
        ([5, 6], 1, 9, "index_select"),
        ([5, 20], 0, 0, "embedding"),
        ([5, 6], 11, 0, "capacity of 12"),
        ([5], -1, 0, "negative"),
        ([5], 2**63 - 1, 0, "capacity of 12"),
        ([], 1, 0, "token"),
    ],
)
def test_a_failed_call_leaves_the_caches_as_they_were(tokens, position, pick, message):
    module, ((_, prompt, _), (_, token, answer), *_) = load("decoder-pte"), calls("decoder-pte")
    module.forward(*prompt)
    before = caches(module)
    assert all(cache.flags.c_contiguous for cache in before)
    assert all(cache[0, :3].all() and not cache[0, 3:].any() for cache in before)
    with pytest.raises(torchless.InvalidArgumentError, match=message):
        module.forward(np.array([tokens], np.int64), np.array([position]), np.array([pick, 0]))
    np.testing.assert_array_equal(caches(module), before)
    assert_same(module.forward(*token), answer)


def test_clones_and_earlier_results_have_memory_of_their_own():
    first = load("decoder-pte")
    second, results = first.clone(), []
    for _, inputs, _ in calls("decoder-pte"):
        results.append(first.forward(*inputs))
        second.forward(inputs[0] // 2, *inputs[1:])
    second.reset()
    assert not np.any(caches(second))
    assert_answers(second, "decoder-pte")
    first.close()
    for found, (_, _, outputs) in zip(results, calls("decoder-pte"), strict=True):
        assert_same(found, outputs)


def test_calls_and_stepped_runs_share_the_caches():
    module = load("decoder-pte")
    for index, (_, inputs, outputs) in enumerate(calls("decoder-pte")[:3]):
        if index != 1:
            assert_same(module.forward(*inputs), outputs)
            continue
        method = module.method()
        method.set_inputs(inputs)
        while method.step():
            pass
        assert_same(method.get_outputs(), outputs)


def test_inputs_that_passed_once_excuse_no_others():
    module, (_, (x,), outputs) = load("mlp-pt2"), calls("mlp-pt2")[0]
    assert_same(module.forward(x), outputs)
    for inputs in ([x.astype(np.float64)], [x.astype(">f4")], [x[:, :2]], [x, x], [], [x.tolist()]):
        with pytest.raises(torchless.InvalidArgumentError):
            module.forward(*inputs)
    assert_same(module.forward(np.asfortranarray(x)), outputs)
