"""ExecuTorch's `llama::` operators, compared call by call with ExecuTorch's own runtime."""

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401  (registers the operators and their kernels)
import numpy as np
import pytest
import torch
from executorch.extension.pybindings.portable_lib import _load_for_executorch
from torch.export import Dim

import torchless
from conformance.case import floats, ints, uniform
from conformance.exporting import assert_same, copied, export, save_pte, to_values
from tests.compiled import operator_counts

llama = torch.ops.llama
CAPACITY, HEADS, WIDTH = 8, 2, 8
TOKENS = {1: Dim("tokens", max=CAPACITY - 1)}
SPANS = [(0, 3), (3, 1), (4, 2), (2, 1), (6, 2)]
"""The position and the count of each call's tokens: a prefill, decoding, a step back, and the cache's last rows."""


class Layer(torch.nn.Module):
    """Calls `attend(query, key, value, keys, values, start, *rest)` with caches of its own."""

    def __init__(self, attend, batch=1, dtype=torch.float32):
        super().__init__()
        self.attend = attend
        self.register_buffer("keys", torch.zeros(batch, CAPACITY, HEADS, WIDTH, dtype=dtype))
        self.register_buffer("values", torch.zeros(batch, CAPACITY, HEADS, WIDTH, dtype=dtype))

    def forward(self, query, key, value, position, *rest):
        return self.attend(query, key, value, self.keys, self.values, position[0].item(), *rest)


def cached(**options):
    def attend(query, key, value, keys, values, start, mask=None):
        llama.update_cache(key, keys, start)
        llama.update_cache(value, values, start)
        return llama.custom_sdpa(query, keys, values, start, mask, **options)

    return attend


def of_fixed_heads(attend):
    """A .pte lets every size of a dynamic input vary. A real model's heads come from a reshape, as these do."""

    def fixed(*inputs):
        return attend(*(t.flatten(2).sin().reshape(t.shape) for t in inputs[:3]), *inputs[3:])

    return fixed


def call(start, count, batch=1, heads=HEADS, dtype=torch.float32):
    return *(floats(batch, count, n, WIDTH, dtype=dtype) for n in (heads, HEADS, HEADS)), torch.tensor([start])


def window(start, count):
    """An additive mask that admits each token and the two before it."""
    distance = torch.arange(start, start + count)[:, None] - torch.arange(CAPACITY)
    return floats(count, CAPACITY).masked_fill((distance < 0) | (distance > 2), -torch.inf)


@pytest.fixture
def compare(tmp_path):
    def run(function, calls, dynamic=None):
        path = save_pte(export(function, calls[0], dynamic), tmp_path / "model.pte")
        ours, theirs = torchless.load(path, threads=1), _load_for_executorch(str(path))
        for inputs in calls:
            assert_same(ours.forward(*to_values(inputs)), to_values(theirs.forward(copied(inputs))))
        return ours

    return run


@pytest.mark.parametrize(
    ("options", "batch", "heads", "dtype"),
    [
        pytest.param({"is_causal": True}, 2, 6, torch.float32, id="causal-grouped-batch"),
        pytest.param({"scale": 0.2}, 1, 2, torch.float32, id="not-causal"),
        pytest.param({"is_causal": True}, 1, 4, torch.float16, id="float16"),
        pytest.param({"is_causal": True}, 1, 4, torch.bfloat16, id="bfloat16"),
    ],
)
def test_attends_to_the_cache(compare, options, batch, heads, dtype):
    calls = [call(*span, batch, heads, dtype) for span in SPANS]
    compare(Layer(cached(**options), batch, dtype), calls, [TOKENS] * 3 + [None])


@pytest.mark.parametrize(("heads", "options"), [(2, {}), (6, {"scale": 0.2})])
def test_causal_attention_updates_the_cache_in_place(compare, heads, options):
    calls = [call(*span, heads=heads) for span in SPANS]
    module = compare(Layer(of_fixed_heads(cached(is_causal=True, **options))), calls, [TOKENS] * 3 + [None])
    assert operator_counts(module)["GroupQueryAttention"] == 1


def test_so_does_that_of_hugging_faces_models(compare):
    """They have a position for each token, and pass tensors around with heads first."""

    def attend(query, key, value, keys, values, start, positions):
        for rows, cache in ((key, keys), (value, values)):
            llama.update_cache(rows, cache, positions[0].item())
        keys, values = (cache.transpose(1, 2).transpose(1, 2) for cache in (keys, values))
        return llama.custom_sdpa(query, keys, values, positions.unsqueeze(0)[0][0].item(), None, 0.0, True)

    calls = [(*call(start, count), start + torch.arange(count)) for start, count in SPANS]
    module = compare(Layer(of_fixed_heads(attend)), calls, [TOKENS] * 3 + [None, {0: TOKENS[1]}])
    assert operator_counts(module)["GroupQueryAttention"] == 1


@pytest.mark.parametrize("reader", ["attention", "sum"])
def test_a_cache_with_another_reader_is_not_updated_in_place(compare, reader):
    def attend(query, key, value, keys, values, start):
        before = keys.sum(1)
        first = cached(is_causal=True)(query, key, value, keys, values, start)
        return first, before if reader == "sum" else llama.custom_sdpa(first, keys, values, start, None, 0.0, True)

    module = compare(Layer(of_fixed_heads(attend)), [call(*span) for span in SPANS], [TOKENS] * 3 + [None])
    assert operator_counts(module)["GroupQueryAttention"] == 0


def test_a_mask_decides_which_keys_count(compare):
    calls = [(*call(*span, heads=4), window(*span)) for span in SPANS]
    calls.append((*call(0, 2, heads=4), floats(2, CAPACITY)))
    compare(Layer(cached()), calls, [TOKENS] * 3 + [None, {0: TOKENS[1]}])


def test_updates_and_attends_in_one_operator(compare):
    def attend(query, *rest):
        return llama.sdpa_with_kv_cache(query, *rest, query.shape[1], None, 0.0, True)

    compare(Layer(attend), [call(*span, heads=4) for span in SPANS], [TOKENS] * 3 + [None])


@pytest.mark.parametrize("batch", [1, 2])
def test_ring_cache_wraps_around(compare, batch):
    def attend(query, key, value, keys, values, start, rows, mask):
        llama.update_cache_with_indices(key, keys, start, rows)
        llama.update_cache_with_indices(value, values, start, rows)
        return llama.custom_sdpa(query, keys, values, start, mask)

    def rows(start):
        return (start + torch.arange(3) + torch.arange(batch)[:, None]) % CAPACITY

    compare(Layer(attend, batch), [(*call(at, 3, batch), rows(at), floats(3, CAPACITY)) for at in range(0, 15, 3)])


def test_a_position_outside_the_cache_changes_nothing(compare):
    prefill = call(0, 3)
    module = compare(Layer(cached(is_causal=True)), [prefill], [TOKENS] * 3 + [None])
    untouched = module.clone()
    untouched.forward(*to_values(prefill))
    for start, count in [(6, 3), (8, 1), (-1, 2), (2**63 - 1, 2)]:
        with pytest.raises(torchless.InvalidArgumentError, match="position"):
            module.forward(*to_values(call(start, count)))
    last = to_values(call(7, 1))
    np.testing.assert_array_equal(module.forward(*last), untouched.forward(*last))


@pytest.mark.parametrize("sequence_at_2", [False, True])
def test_quantized_attention(compare, sequence_at_2):
    def attend(query, key, value, *parameters):
        return llama.custom_quantized_sdpa(query, key, value, 2, None, 0.0, True, None, *parameters, sequence_at_2)

    shapes = [(2, n, length) if sequence_at_2 else (2, length, n) for length, n in [(3, 4), (8, 2), (8, 2)]]
    levels = [ints(*shape, WIDTH, low=-128, high=128, dtype=torch.int8) for shape in shapes]
    pairs = [(ints(*shape, 1, dtype=torch.int8), uniform(*shape, 1, low=0.005, high=0.02)) for shape in shapes]
    compare(attend, [(*levels, *(tensor for pair in pairs for tensor in pair))])


def test_hadamard_transform(compare):
    compare(lambda *all: [*map(llama.fast_hadamard_transform, all)], [(floats(2, 3, 32), floats(64), floats(3, 2))])


def test_gated_delta_rule(compare):
    def inputs(count):
        query, key, value = floats(2, 2, count, 4), floats(2, 2, count, 4, scale=0.5), floats(2, 2, count, 6)
        return query, key, value, uniform(2, 2, count, 4), uniform(2, 2, count), floats(2, 2, 4, 6)

    compare(llama.channelwise_gated_delta_rule, [inputs(3), inputs(1), inputs(7)], [{2: TOKENS[1]}] * 5 + [None])
