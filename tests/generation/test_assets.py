"""What a model's files decide: its template, its defaults and where its text ends."""

import json

import openai
import pytest

import torchless
from tests.generation.models import (
    ALLOW_COMPLETIONS,
    ASSETS,
    EXPECTED,
    NEW_TOKENS,
    QUESTIONS,
    chat,
    greedy,
    text_of,
    user,
)
from torchless_service._tasks.generation import templates
from torchless_service._tasks.generation.requests import Message
from torchless_service._tasks.generation.templates import ChatTemplate, TemplateError

pytestmark = ALLOW_COMPLETIONS

FIRST = EXPECTED["gpt2"]["chats"][0]
TEMPLATE = (ASSETS / "byte_level/chat_template.jinja").read_text()
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@pytest.mark.parametrize("name", EXPECTED["templates"])
def test_a_template_renders_as_in_transformers(name):
    case = EXPECTED["templates"][name]
    messages = [Message.model_validate(message).for_template() for message in EXPECTED["messages"]]
    assert ChatTemplate(case["source"], SPECIAL).render(messages, {}, 1000) == case["text"]


def test_a_template_is_held_to_its_limits_and_then_serves_again(monkeypatch):
    monkeypatch.setattr(templates, "_MAX_CPU_S", 0.3)
    forever = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
    bodies = {
        "time": forever.replace("BODY", ""),
        "memory": "{{ does.center(10 ** 10) }}",
        "internals": "{{ does.__class__.__mro__ }}",
        "change": "{{ messages.append(1) }}",
        "files": "{% include 'config.json' %}",
        "output": forever.replace("BODY", "a"),
        "refusal": "{{ raise_exception('Roles must alternate') }}",
    }
    source = "".join(f"{{% if does == '{name}' %}}{body}{{% endif %}}" for name, body in bodies.items())
    template = ChatTemplate(source + "fine", {})
    reasons = {"time": "0.3 s", "memory": "memory", "internals": "unsafe", "change": "unsafe", "files": "no loader"}
    for does, reason in reasons.items():
        with pytest.raises(TemplateError, match=reason):
            template.render([], {"does": does}, 100)
        assert template.render([], {}, 100) == "fine"
    assert template.render([], {"does": "output"}, 100) == "a" * 101
    with pytest.raises(torchless.InvalidArgumentError, match="Roles must alternate"):
        template.render([], {"does": "refusal"}, 100)


def test_the_template_and_special_tokens_may_be_in_the_older_files(client, load):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    load(
        {
            "chat_template.jinja": None,
            "tokenizer_config.json": {"chat_template": named, "bos_token": "wrong"},
            "special_tokens_map.json": json.dumps({"bos_token": {"content": "<s>"}}),
        }
    )
    assert text_of(chat(client, model="changed")) == FIRST["text"]


@pytest.mark.parametrize(("template", "reason"), [(None, "no chat_template"), ("{% if %}", "TemplateSyntaxError")])
def test_without_a_sound_template_only_chat_is_refused(client, load, template, reason):
    description = load({"chat_template.jinja": template})
    assert (reason in str(description["warnings"])) == (template is not None)
    with pytest.raises(openai.BadRequestError, match=reason):
        chat(client, model="changed")
    answer = client.completions.create(**greedy("gpt2") | {"model": "changed"}, prompt=QUESTIONS[0])
    assert answer.choices[0].text == EXPECTED["gpt2"]["completions"][0]["text"]


def test_a_template_that_gives_no_text_is_not_answered_from_nothing(client, load):
    load({"chat_template.jinja": "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"})
    with pytest.raises(openai.UnprocessableEntityError, match="gave no text"):
        chat(client, model="changed")


def test_text_ends_at_any_end_token_unless_that_is_ignored(client, load):
    end = FIRST["tokens"][2]
    load({"generation_config.json": {"eos_token_id": [7, end]}})
    answer = chat(client, model="changed")
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 3)
    assert text_of(answer) == text_of(chat(client, max_tokens=2))
    assert text_of(chat(client, model="changed", extra_body={"ignore_eos": True})) == FIRST["text"]
    named_by_the_tokenizer = chat(client, model="changed", logit_bias={"2": 100})
    assert (text_of(named_by_the_tokenizer), named_by_the_tokenizer.choices[0].finish_reason) == ("", "stop")


def test_a_pte_needs_only_its_tokenizer_and_knows_its_own_end_tokens(client, load):
    load(dict.fromkeys(["config.json", "generation_config.json", "tokenizer_config.json"]), "executorch")
    answer = client.completions.create(model="changed", prompt="a", logit_bias={"2": 100})
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 1)


def test_defaults_come_from_the_model_and_a_request_overrules_them(client, load):
    settings = {"do_sample": False, "repetition_penalty": 1.8, "max_new_tokens": NEW_TOKENS, "num_beams": 4}
    assert "not applied: num_beams" in str(load({"generation_config.json": settings})["warnings"])
    answer = client.chat.completions.create(model="changed", messages=user(QUESTIONS[0]))
    assert text_of(answer) == EXPECTED["gpt2"]["penalised"]["text"]
    assert text_of(chat(client, model="changed", extra_body={"repetition_penalty": 1})) == FIRST["text"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"tokenizer.json": None}, "tokenizer.json is missing"),
        ({"generation_config.json": {"top_p": 7}}, "generation_config.json"),
        ({"tokenizer.json": {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}}, "another model's"),
    ],
)
def test_an_asset_that_does_not_fit_costs_the_task_and_not_the_load(client, load, changes, reason):
    description = load(changes)
    assert description["tasks"] == []
    assert reason in str(description["warnings"])
    with pytest.raises(openai.BadRequestError, match=reason):
        chat(client, model="changed")


def test_a_cache_shows_a_language_model_and_otherwise_only_its_configuration_does(load):
    assert load({"config.json": None})["tasks"] == ["generate"]
    assert "generate" not in load({"config.json": {"architectures": ["BertForMaskedLM"]}}, "uncached")["tasks"]


def test_the_description_says_why_conversations_take_turns(http):
    assert "conversations take turns: the model has no cache" in http.get("/v1/modules/uncached").json()["warnings"]
    assert http.get("/v1/modules/llama").json()["warnings"] == []
