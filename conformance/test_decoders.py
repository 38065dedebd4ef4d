"""`Module.decoder` on transformers' exports of several families, made in the ways that people make them."""

import random

import numpy as np
import pytest
import torch
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

import torchless
from scripts.make_decoder_fixtures import CONTEXT, VOCABULARY, Uncached, tiny_model, with_static_cache
from torchless import Feed

TEXTS = np.random.default_rng(0).integers(VOCABULARY, size=(3, CONTEXT)).tolist()


@pytest.fixture
def decoder_of(tmp_path):
    def decoder_of(program):
        torch.export.save(program, tmp_path / "model.pt2")
        return torchless.load(tmp_path / "model.pt2", threads=1).decoder()

    return decoder_of


def logits_of(model):
    with torch.no_grad():
        return model(torch.tensor(TEXTS), use_cache=False).logits.numpy()


def exported_with(model, tokens, batch=1):
    """`tokens` is the dimension of the tokens, or None to fix it."""
    model.generation_config.update(use_cache=True, cache_implementation="static")
    exportable = TorchExportableModuleForDecoderOnlyLM(model, batch_size=batch, max_cache_len=CONTEXT)
    sizes = tokens and {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    example = torch.ones(batch, 5, dtype=torch.int64)
    return exportable.export(example, cache_position=torch.arange(5), dynamic_shapes=sizes, strict=False)


@pytest.mark.parametrize("architecture", ["qwen3", "phi3", "gpt_neox", "gemma2"])
def test_conversations_that_join_branch_and_leave_at_random_get_transformers_logits(decoder_of, architecture):
    model = tiny_model(architecture)
    expected = logits_of(model)
    decoder = decoder_of(with_static_cache(model))
    assert bool(decoder.takes_turns) == (architecture == "gemma2")
    draws = random.Random(0)
    texts = {}
    for _ in range(60):
        newcomer = decoder.new_cache()
        texts[newcomer] = draws.randrange(len(TEXTS))
        other = draws.choice(list(texts))
        texts[other.copy(draws.randint(0, len(other)))] = texts[other]
        other.truncate(draws.randint(0, len(other)))
        unfinished = [cache for cache in texts if len(cache) < CONTEXT]
        texts = {cache: texts[cache] for cache in draws.sample(unfinished, min(len(unfinished), 20))}
        feeds = []
        for cache in draws.sample(list(texts), draws.randint(1, len(texts))):
            count = draws.choice([1, 1, 1, 2, 7, 48])
            feeds.append(Feed(cache, TEXTS[texts[cache]][len(cache) : len(cache) + count]))
        for feed, [logits] in zip(feeds, decoder.step(feeds), strict=True):
            np.testing.assert_allclose(logits, expected[texts[feed.cache], len(feed.cache) - 1], rtol=1e-4, atol=1e-4)


def test_a_text_is_padded_to_the_least_length_of_an_export_with_no_cache(decoder_of):
    model = tiny_model("llama")
    example = tuple(torch.ones(1, 8, dtype=torch.int64) for _ in range(2))
    sizes = ({1: Dim("tokens", min=6, max=CONTEXT)},) * 2
    decoder = decoder_of(torch.export.export(Uncached(model), example, dynamic_shapes=sizes))
    cache = decoder.new_cache()
    logits = [decoder.step([Feed(cache, [token])])[0][0] for token in TEXTS[0][:8]]
    np.testing.assert_allclose(logits, logits_of(model)[0, :8], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("tokens", "batch", "remedy"),
    [
        (None, 1, "varies from 1"),
        (Dim("tokens", min=4, max=20), 1, "varies from 1"),
        (Dim("tokens", max=20), 2, "a batch of 1"),
    ],
)
def test_an_export_that_cannot_decode_is_told_what_to_change(decoder_of, tokens, batch, remedy):
    with pytest.raises(torchless.NotFoundError, match=remedy):
        decoder_of(exported_with(tiny_model("llama"), tokens, batch))


def test_an_export_in_bfloat16_is_told_how_to_share_a_pass(decoder_of):
    decoder = decoder_of(with_static_cache(tiny_model("llama").bfloat16()))
    assert "is bfloat16; export the model with dtype=torch.float32" in decoder.takes_turns
