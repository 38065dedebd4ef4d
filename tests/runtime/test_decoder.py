"""`Module.decoder` on real exports, against transformers' logits."""

import numpy as np
import pytest

import torchless
from tests.decoders import NAMES, Expected, module_of
from tests.programs import load
from torchless import Feed, InvalidArgumentError


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def decoder(name):
    return module_of(name).decoder()


@pytest.fixture
def expected(name):
    return Expected(name)


def test_prompts_and_single_tokens_of_several_conversations_share_steps(decoder, expected):
    caches = [decoder.new_cache() for _ in expected.texts]
    steps = [{0: 5}, {0: 6, 1: 1}, {2: 9, 0: 7, 1: 2}, {0: 8, 2: 10}, {0: 9, 1: 40, 2: 11}, {1: 131, 2: 256}]
    for stops in steps:
        feeds = [Feed(caches[text], expected.texts[text][len(caches[text]) : stop]) for text, stop in stops.items()]
        for (text, stop), logits in zip(stops.items(), decoder.step(feeds), strict=True):
            expected.assert_ends_at(text, stop, logits)
            assert caches[text].tokens == tuple(expected.texts[text][:stop])


def test_logits_come_for_the_positions_that_are_asked_for(decoder, expected):
    counts = [0, 3, 12]
    feeds = [Feed(decoder.new_cache(), text[:12], count) for text, count in zip(expected.texts, counts, strict=True)]
    results = decoder.step(feeds)
    assert [(logits.dtype, logits.shape) for logits in results] == [(np.float32, (count, 512)) for count in counts]
    expected.assert_ends_at(1, 12, results[1])
    expected.assert_ends_at(2, 12, results[2])


def test_a_prefix_can_be_kept_or_copied(decoder, expected):
    first, second, _ = expected.texts
    cache = decoder.new_cache()
    decoder.step([Feed(cache, first[:6] + second[:30], 0)])
    copy = cache.copy(5)
    cache.truncate(6)
    results = decoder.step([Feed(cache, first[6:7]), Feed(copy, first[5:40])])
    expected.assert_ends_at(0, 7, results[0])
    expected.assert_ends_at(0, 40, results[1])
    with pytest.raises(InvalidArgumentError, match="7 tokens has no prefix of 8"):
        cache.truncate(8)


@pytest.mark.parametrize(
    ("tokens", "num_logits", "message"),
    [
        ([512], 1, "512 is not in the vocabulary"),
        ([-1], 1, "-1 is not in the vocabulary"),
        ([1.0], 1, "must be integers"),
        ([], 0, "at least one token"),
        ([1], 2, "cannot give 2 rows"),
        ([1] * 257, 1, "exceed the context of 256"),
    ],
)
def test_a_bad_feed_changes_no_cache(tokens, num_logits, message):
    decoder = module_of("llama").decoder()
    good = decoder.new_cache()
    with pytest.raises(InvalidArgumentError, match=message):
        decoder.step([Feed(good, [1]), Feed(decoder.new_cache(), tokens, num_logits)])
    assert len(good) == 0


def test_a_cache_is_fed_once_a_step_and_by_its_own_decoder():
    decoder = module_of("llama").decoder()
    feed = Feed(decoder.new_cache(), [1])
    with pytest.raises(InvalidArgumentError, match="only once"):
        decoder.step([feed, feed])
    with pytest.raises(InvalidArgumentError, match="another decoder"):
        module_of("gpt2").decoder().step([feed])


def test_a_step_that_fails_after_it_has_run_leaves_the_caches_as_they_were(decoder, expected, monkeypatch):
    first, second, _ = expected.texts
    cache = decoder.new_cache()
    decoder.step([Feed(cache, first[:4])])
    run = decoder._backend.run

    def failing(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(decoder._backend, "run", failing)
    with pytest.raises(KeyboardInterrupt):
        decoder.step([Feed(cache, second[:20])])
    monkeypatch.undo()
    stop = torchless.Stop()
    stop.set()
    with pytest.raises(InvalidArgumentError, match="stopped"):
        decoder.step([Feed(cache, second[:20])], stop=stop)
    expected.assert_ends_at(0, 5, decoder.step([Feed(cache, first[4:5])])[0])


@pytest.mark.parametrize(("fixture", "reason"), [("mlp-pt2", "is not token ids"), ("transformer-pt2", "not token ids")])
def test_other_programs_have_no_decoder(fixture, reason):
    with pytest.raises(torchless.NotFoundError, match=reason):
        load(fixture).decoder()
