"""Serves real language models, and holds the greedy text that OpenAI's client gets to transformers' own.

    pytest conformance/pretrained_generation.py

It downloads from Hugging Face and takes minutes, so pytest collects it only by name. If TORCHLESS_EXPORTS names a
folder, the exports are kept there, and those that are there already are used again.
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest
import torch
import transformers

from tests.service.process import BIN, ready

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
NEW_TOKENS = 32
PROMPTS = [
    "What is gravity?",
    "Write a Python function that reverses a string.",
    "Say hello.",
    "Traduis en anglais : « Où est la gare, s'il vous plaît ? »",
    "Repeat these: 🌊🚂🌊 東京 🌊🚂🌊 東京 🌊🚂",
    "List three fruits:\n1.",
    "The tide came in over the flats, and the birds moved up the beach ahead of it. " * 9 + "What did the birds do?",
    "  In 1984,  25 people's 3.14159 +\t2 =",
]


@dataclass
class Reference:
    model: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerBase

    def answer(self, turns):
        """The text, and the numbers of tokens in and out. A model with no chat template continues the turns."""
        if self.tokenizer.chat_template:
            inputs = self.tokenizer.apply_chat_template(as_chat(turns), add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = self.tokenizer("".join(turns), return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        new = self.model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0, length:]
        return self.tokenizer.decode(new, skip_special_tokens=True), length, len(new)


def as_chat(turns):
    return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]


@pytest.fixture
def _own_cache():
    """The usual cache is used, in which each export has left its compiled program."""


@pytest.fixture(scope="module", params=MODELS)
def handle(request):
    return request.param


@pytest.fixture(scope="module")
def reference(handle):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[handle], dtype=torch.float32)
    return Reference(model, transformers.AutoTokenizer.from_pretrained(MODELS[handle]))


@pytest.fixture(scope="module")
def expected(reference):
    return [reference.answer([prompt]) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def repository(handle, tmp_path_factory):
    """A model repository that holds only this model."""
    folder = Path(os.environ.get("TORCHLESS_EXPORTS") or tmp_path_factory.mktemp("exports")).absolute() / handle
    if not folder.exists():
        subprocess.run([BIN / "torchless", "export", MODELS[handle], folder], check=True)
    repository = tmp_path_factory.mktemp("repository")
    (repository / handle).symlink_to(folder)
    return repository


@pytest.fixture
def ask(handle, repository, reference):
    """Each test has a server of its own, so that it finds no prompt cached. Gives the text and the usage."""

    def ask(turns, stream=False):
        settings = {"model": handle, "temperature": 0, "max_tokens": NEW_TOKENS}
        if stream:
            settings |= {"stream": True, "stream_options": {"include_usage": True}}
        if reference.tokenizer.chat_template:
            answer = client.chat.completions.create(messages=as_chat(turns), **settings)
        else:
            answer = client.completions.create(prompt="".join(turns), **settings)
        chunks = list(answer) if stream else [answer]
        return "".join(text_of(choice) for chunk in chunks for choice in chunk.choices), chunks[-1].usage

    with (
        ready("--model-repository", repository) as (_, http),
        openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="unused", max_retries=0) as client,
    ):
        yield ask


def text_of(choice):
    match choice.to_dict():
        case {"text": text} | {"message": {"content": text}} | {"delta": {"content": text}}:
            return text
    return ""


def counted(text, usage):
    return text, usage.prompt_tokens, usage.completion_tokens


def test_alone_and_in_a_second_turn(ask, reference, expected):
    assert [counted(*ask([prompt])) for prompt in PROMPTS] == expected
    # Both models' answers to this prompt split into the same tokens again, which a run of line breaks would not.
    text, prompt_tokens, _ = expected[5]
    turns = [PROMPTS[5], text, " And why?"]
    second, usage = ask(turns)
    assert counted(second, usage) == reference.answer(turns)
    assert usage.prompt_tokens_details.cached_tokens > prompt_tokens


def test_eight_streams_at_once(ask, expected):
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        assert list(threads.map(lambda prompt: counted(*ask([prompt], stream=True)), PROMPTS)) == expected
