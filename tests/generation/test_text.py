"""What OpenAI's client gets, against what transformers generates."""

import json

import numpy as np
import openai
import pytest
from tokenizers import Tokenizer

from tests.generation.models import (
    ALLOW_COMPLETIONS,
    ASSETS,
    CONTEXT,
    EXPECTED,
    NEW_TOKENS,
    QUESTIONS,
    TOKENIZERS,
    at_once,
    chat,
    greedy,
    text_of,
    user,
)

pytestmark = ALLOW_COMPLETIONS

FIRST = EXPECTED["gpt2"]["chats"][0]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_chat_gets_transformers_text(client, name):
    for question, expected in zip(QUESTIONS[:4], EXPECTED[name]["chats"], strict=False):
        answer = chat(client, name, question)
        assert text_of(answer) == expected["text"]
        assert answer.choices[0].finish_reason == "length"
        assert answer.usage.prompt_tokens == expected["prompt_tokens"]
        assert answer.usage.completion_tokens == NEW_TOKENS
        assert answer.usage.total_tokens == expected["prompt_tokens"] + NEW_TOKENS


@pytest.mark.parametrize("name", TOKENIZERS)
def test_eight_streams_at_once_get_transformers_text(client, name):
    texts = at_once(lambda question: text_of(chat(client, name, question, stream=True)), QUESTIONS)
    assert texts == [expected["text"] for expected in EXPECTED[name]["chats"]]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_completion_goes_on_from_its_prompt_and_keeps_its_first_space(client, name):
    for prompt, expected in zip(QUESTIONS, EXPECTED[name]["completions"], strict=True):
        answer = client.completions.create(**greedy(name), prompt=prompt)
        assert answer.choices[0].text == expected["text"]
        assert answer.usage.prompt_tokens == expected["prompt_tokens"]
    chunks = client.completions.create(**greedy(name), prompt=QUESTIONS[0], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == EXPECTED[name]["completions"][0]["text"]


def test_a_prompt_may_be_token_ids_or_a_list_of_one(client):
    ids = Tokenizer.from_file(str(ASSETS / "byte_level/tokenizer.json")).encode(QUESTIONS[0]).ids
    for prompt in (ids, [ids], QUESTIONS[:1]):
        answer = client.completions.create(**greedy("gpt2"), prompt=prompt)
        assert answer.choices[0].text == EXPECTED["gpt2"]["completions"][0]["text"]


def test_a_completion_has_sixteen_tokens_by_default_and_may_start_from_nothing(client):
    usage = client.completions.create(model="gpt2", prompt="", temperature=0).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (1, 16)


@pytest.mark.parametrize("limit", [None, 10**12])
def test_an_answer_ends_with_the_context(client, limit):
    answer = chat(client, max_tokens=limit, extra_body={"ignore_eos": True})
    assert text_of(answer) == EXPECTED["gpt2"]["whole_context"]["text"]
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (CONTEXT, "length")


def test_max_completion_tokens_overrules_max_tokens(client):
    assert chat(client, max_completion_tokens=3).usage.completion_tokens == 3


def test_a_stream_has_openais_events(http):
    body = greedy("gpt2") | {"messages": user(QUESTIONS[0]), "stream": True, "stream_options": {"include_usage": True}}
    answer = http.post("/v1/chat/completions", json=body)
    assert answer.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = answer.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    *chunks, finish, usage = [json.loads(event.removeprefix("data: ")) for event in events]
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert {(chunk["id"], chunk["object"], chunk["usage"]) for chunk in chunks} == {
        (usage["id"], "chat.completion.chunk", None)
    }
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}
    assert finish["choices"] == [{"index": 0, "delta": {}, "logprobs": None, "finish_reason": "length"}]
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], NEW_TOKENS)


def test_answers_fit_the_clients_own_types(client):
    for answer in (
        chat(client, logprobs=True, top_logprobs=2),
        client.completions.create(**greedy("gpt2"), prompt="a", logprobs=2),
        *chat(client, logprobs=True, stream=True, stream_options={"include_usage": True}),
    ):
        type(answer).model_validate(answer.to_dict(), strict=True)
    with client.chat.completions.stream(**greedy("gpt2"), messages=user(QUESTIONS[0]), stop="oks") as stream:
        assert text_of(stream.get_final_completion()) == FIRST["text"].partition("oks")[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", ["oks", "s", "k", "hermenl", ["never", "men", "lher"], "llllX", ""])
def test_text_ends_before_a_stop_string(client, stop, stream):
    stops = [stop] if isinstance(stop, str) else stop
    ends = [FIRST["text"].index(each) for each in stops if each and each in FIRST["text"]]
    answer = chat(client, stop=stop, stream=stream)
    assert text_of(answer) == FIRST["text"][: min(ends, default=None)]
    if not stream:
        assert answer.choices[0].finish_reason == ("stop" if ends else "length")


def test_a_stop_string_may_be_a_special_token(client):
    only_bos = {"logit_bias": {"1": 100}}
    assert chat(client, **only_bos).choices[0].finish_reason == "length"
    answer = chat(client, stop="<s>", **only_bos)
    assert (text_of(answer), answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("", "stop", 1)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_logprobs_are_transformers(client, name):
    expected = EXPECTED[name]
    scored = chat(client, name, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    np.testing.assert_allclose([token.logprob for token in scored], expected["logprobs"], atol=1e-4)
    likeliest = [[other.logprob for other in token.top_logprobs] for token in scored]
    np.testing.assert_allclose(likeliest, expected["top_logprobs"], atol=1e-4)
    assert b"".join(bytes(token.bytes) for token in scored).decode(errors="replace") == expected["chats"][0]["text"]
    chunks = chat(client, name, logprobs=True, stream=True)
    streamed = [token for chunk in chunks if chunk.choices[0].logprobs for token in chunk.choices[0].logprobs.content]
    assert [token.token for token in streamed] == [token.token for token in scored]


def test_logprobs_give_away_no_stop_string(client):
    before = FIRST["text"].partition("hermen")[0]
    chunks = chat(client, logprobs=True, stop="hermen", stream=True)
    scored = [token for chunk in chunks if chunk.choices[0].logprobs for token in chunk.choices[0].logprobs.content]
    assert b"".join(bytes(token.bytes) for token in scored).decode(errors="replace") == before


def test_a_completions_logprobs_say_where_each_token_is(client):
    choice = client.completions.create(**greedy("llama"), prompt=QUESTIONS[0], logprobs=2).choices[0]
    scores = choice.logprobs
    assert "".join(scores.tokens) == choice.text
    assert scores.text_offset == [len("".join(scores.tokens[:index])) for index in range(NEW_TOKENS)]
    assert [top[token] for top, token in zip(scores.top_logprobs, scores.tokens, strict=True)] == scores.token_logprobs


def test_the_repetition_penalty_is_transformers(client):
    assert text_of(chat(client, extra_body={"repetition_penalty": 1.8})) == EXPECTED["gpt2"]["penalised"]["text"]


def test_a_seed_gives_one_text_whatever_the_neighbours(client):
    def sample(seed):
        return text_of(chat(client, temperature=1, top_p=0.95, seed=seed))

    seeds = [0, 1, 2, -1, 2**63, 0, 1, 2]
    alone = [sample(seed) for seed in seeds]
    assert at_once(sample, seeds) == alone
    assert len(set(alone)) == len(set(seeds))
    assert sample(None) != sample(None)


@pytest.mark.parametrize("name", ["gpt2", "llama", "executorch"])
def test_the_next_turn_reuses_its_prefix_though_another_chat_came_between(client, load, name):
    load(name=name)
    first = chat(client, name, model="changed")
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    other = chat(client, name, QUESTIONS[1], model="changed")
    assert text_of(other) == EXPECTED[name]["chats"][1]["text"]
    assert 0 < other.usage.prompt_tokens_details.cached_tokens < other.usage.prompt_tokens
    messages = [*user(QUESTIONS[0]), first.choices[0].message.model_dump(), *user(QUESTIONS[1])]
    second = chat(client, name, model="changed", messages=messages)
    assert text_of(second) == EXPECTED[name]["second_turn"]["text"]
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_a_model_with_no_cache_reports_no_cached_tokens(client):
    assert [chat(client, "uncached").usage.prompt_tokens_details.cached_tokens for _ in range(2)] == [0, 0]


def test_an_unknown_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match="absent"):
        chat(client, model="absent", stream=True)
