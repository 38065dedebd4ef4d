"""What a request may say, and how the rest is refused."""

import codecs
import json

import openai
import pytest

from tests.generation.models import ALLOW_COMPLETIONS, CONTEXT, EXPECTED, QUESTIONS, chat, greedy, text_of, user
from torchless_service._tasks.generation.prompts import Prompter
from torchless_service._tasks.generation.requests import CompletionRequest

pytestmark = ALLOW_COMPLETIONS

FIRST = EXPECTED["gpt2"]["chats"][0]["text"]
TOOL = {"type": "function", "function": {"name": "look"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [TOOL]}, "'tools' is not supported"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"n": 2}, "'n' other than 1"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"temprature": 0}, "temprature"),
        ({"messages": user([IMAGE])}, "image_url"),
        ({"messages": user([{"type": "text"}])}, "messages.0.content"),
        ({"messages": [{"role": "tool", "content": "3"}]}, "the role 'tool'"),
        ({"messages": [{"role": "assistant", "tool_calls": [TOOL]}]}, "tool_calls"),
        ({"messages": [{"role": ["user"], "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": []}, "messages"),
        ({"messages": user("\ud83c")}, "surrogate"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logit_bias": {"512": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"chat_template_kwargs": {"messages": "a"}}, "chat_template_kwargs"),
    ],
)
def test_a_chat_is_refused_by_name(http, fields, named):
    body = greedy("gpt2") | {"messages": user("a"), "stream": True} | fields
    answer = http.post("/v1/chat/completions", content=json.dumps(body))
    assert answer.status_code == 400
    assert named in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": ["a", "b"]}, "more than one 'prompt'"),
        ({"prompt": [512]}, "512"),
        ({"prompt": [-1]}, "-1"),
        ({"prompt": None}, "prompt"),
        ({"prompt": [1, "a"]}, "must be text, or a list of token ids"),
        ({"logprobs": True}, "logprobs"),
        ({"echo": True}, "echo"),
        ({"suffix": "."}, "suffix"),
        ({"best_of": 3}, "best_of"),
    ],
)
def test_a_completion_is_refused_by_name(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.completions.create(model="gpt2", **{"prompt": "a"} | fields)


def test_what_cannot_change_the_answer_is_accepted(client):
    harmless = {"user": "ann", "store": False, "metadata": {"a": "b"}, "n": 1, "tools": [], "tool_choice": "none"}
    harmless |= {"response_format": {"type": "text"}, "stop": None, "audio": None, "parallel_tool_calls": True}
    parts = [{"type": "text", "text": QUESTIONS[0], "cache_control": {"type": "ephemeral"}}]
    assert text_of(chat(client, messages=user(parts), max_tokens=24.0, **harmless)) == FIRST
    assert client.completions.create(model="gpt2", prompt="a", logprobs=False).choices[0].logprobs is None


def test_a_body_may_have_a_byte_order_mark_and_be_large(http):
    body = json.dumps(greedy("gpt2") | {"messages": user(QUESTIONS[0])}, indent=1000).replace("\n", "\r\n")
    answer = http.post("/v1/chat/completions", content=codecs.BOM_UTF8 + body.encode())
    assert answer.json()["choices"][0]["message"]["content"] == FIRST


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [CONTEXT, 2000, 10**6])
def test_a_prompt_past_the_context_is_refused(client, length, stream):
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT}") as refusal:
        chat(client, question="~" * length, stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_a_prompt_must_leave_room_for_one_token(client):
    assert client.completions.create(model="gpt2", prompt=[5] * (CONTEXT - 1)).usage.completion_tokens == 1
    with pytest.raises(openai.BadRequestError, match="context"):
        client.completions.create(model="gpt2", prompt=[5] * CONTEXT)


def test_little_of_a_text_that_is_far_too_long_is_tokenised():
    lengths = []

    class TokenForEachCharacter:
        def encode_batch_fast(self, texts, add_special_tokens):
            lengths.append(len(texts[0]))
            return texts

    prompter = Prompter(TokenForEachCharacter(), "none", context_length=10_000, longest_token=200, start_token=None)
    with pytest.raises(Exception, match="over 10,000 tokens"):
        prompter.tokens_of(CompletionRequest(model="a", prompt="a" * 10**6))
    assert sum(lengths) < 10**5
