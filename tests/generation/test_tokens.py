"""Choosing tokens, and turning them into text."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import torchless
from tests.generation.models import ASSETS, EXPECTED
from torchless_service._tasks.generation.answers import Answer
from torchless_service._tasks.generation.detokenizing import Detokenizer, StopStrings
from torchless_service._tasks.generation.requests import CompletionRequest
from torchless_service._tasks.generation.sampling import Sampler, Sampling, log_probabilities

LOGITS = np.array(EXPECTED["distributions"]["logits"], np.float32)
BYTE_LEVEL = Tokenizer.from_file(str(ASSETS / "byte_level/tokenizer.json"))
SENTENCEPIECE = Tokenizer.from_file(str(ASSETS / "sentencepiece/tokenizer.json"))


def draw(logits, count, prompt=(0,), **settings):
    sampler = Sampler(Sampling(**{"seed": 0} | settings), prompt, len(logits))
    return [sampler.choose(np.array(logits, np.float32)) for _ in range(count)]


@pytest.mark.parametrize("case", EXPECTED["distributions"]["cases"], ids=lambda case: str(case["settings"]))
def test_tokens_are_drawn_with_transformers_probabilities(case):
    count = 2000
    expected = {int(token): probability for token, probability in case["probabilities"].items()}
    drawn = Counter(draw(LOGITS, count, **case["settings"]))
    assert drawn.keys() <= expected.keys()
    for token, probability in expected.items():
        mean = count * probability
        assert abs(drawn[token] - mean) <= 4 * mean**0.5 + 2


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-4}])
def test_the_narrowest_settings_leave_the_likeliest_token(settings):
    assert set(draw(LOGITS, 20, **settings)) == {LOGITS.argmax()}


def test_the_last_bits_of_logits_do_not_change_a_seeds_tokens():
    random = np.random.default_rng(0)
    logits = 2 * random.standard_normal(49152)
    assert draw(logits + 1e-4 * random.standard_normal(49152), 300) == draw(logits, 300)


def test_openais_penalties_count_only_the_answer():
    logits = [3, 2.2, 0.5]
    assert draw(logits, 6, temperature=0, frequency_penalty=1) == [0, 1, 0, 1, 0, 2]
    assert draw(logits, 4, temperature=0, presence_penalty=1) == [0, 1, 0, 0]


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_an_error(fault):
    with pytest.raises(torchless.Error, match="logit"):
        draw([0, fault, 1], 1)


def test_a_token_that_cannot_occur_has_a_logprob_that_json_can_hold():
    assert log_probabilities(np.array([-np.inf, 5], np.float32), 1, 5) == [(1, 0), (1, 0), (0, -9999)]


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, SENTENCEPIECE], ids=["byte-level", "sentencepiece"])
@given(words=st.lists(st.sampled_from([" ", "river", " the", "\n", "é", "🌊", "河", "<s>", "<0x41>", "\ufffd", "Ġ"])))
def test_no_character_is_split(tokenizer, words):
    tokens = tokenizer.encode("a" + "".join(words)).ids
    detokenizer = Detokenizer(tokenizer)
    assert "".join(map(detokenizer.add, tokens)) == tokenizer.decode(tokens)
    assert detokenizer.flush() == ""


@given(st.lists(st.integers(0, 520)))
def test_any_byte_level_tokens_give_the_tokenizers_own_text(tokens):
    detokenizer = Detokenizer(BYTE_LEVEL)
    assert "".join(map(detokenizer.add, tokens)) + detokenizer.flush() == BYTE_LEVEL.decode(tokens)


def test_a_character_that_is_cut_short_spoils_no_other():
    detokenizer = Detokenizer(SENTENCEPIECE)
    tokens = SENTENCEPIECE.encode("a🌊🌊").ids[:-1]
    assert "".join(map(detokenizer.add, tokens)) + detokenizer.flush() == "a🌊\ufffd"


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_no_part_of_a_stop_string_is_let_out(pieces, stops):
    strings = StopStrings(stops)
    text = ""
    released = ""
    for piece in pieces:
        text += piece
        released += strings.add(piece)
        starts = [text.index(stop) for stop in stops if stop in text]
        assert strings.found == bool(starts)
        if starts:
            assert released == text[: min(starts)]
            return
        undecided = [start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops)]
        assert released == text[: min(undecided, default=None)]
    assert released + strings.flush() == text


def test_an_event_is_one_line_for_any_reader():
    answer = Answer(CompletionRequest(model="a", prompt="a", stream=True))
    answer.add("a\n\r\x0b\x1c\x85\u2028\u2029", ())
    assert len(answer.take().decode().strip().splitlines()) == 1
