"""Tiny language models with their assets, what transformers generates with them, and a client for them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
from starlette.testclient import TestClient

from tests.programs import FIXTURES
from torchless_service._host.settings import Settings, Source
from torchless_service._http.app import create_app

ASSETS = FIXTURES / "generation"
EXPECTED = json.loads((ASSETS / "expected.json").read_text())
QUESTIONS = EXPECTED["questions"]
LLAMAS = ["llama", "uncached", "executorch", "executorch-one-token"]
"""Exports of one model."""
EXPECTED |= dict.fromkeys(LLAMAS, EXPECTED["llama"])
TOKENIZERS = {"gpt2": "byte_level"} | dict.fromkeys(LLAMAS, "sentencepiece")
CONTEXT = 256
NEW_TOKENS = 24
# OpenAI's client warns of every call of /v1/completions.
ALLOW_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


def assemble(folder, name, changes=None):
    """Puts a program beside its assets, and returns its path. A change is new text, keys to add, or None to delete."""
    shutil.copytree(ASSETS / TOKENIZERS[name], folder)
    for file, change in (changes or {}).items():
        path = folder / file
        if change is None:
            path.unlink()
        else:
            path.write_text(change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change))
    [program] = (FIXTURES / "decoders" / name).glob("model.*")
    return shutil.copyfile(program, folder / f"{name}{program.suffix}")


def openai_client(http, api_key="none"):
    return openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key=api_key, http_client=http, max_retries=0)


@contextmanager
def serving_here(programs, **settings):
    """Gives a client of a server in this process."""
    sources = {handle: {1: Source(path)} for handle, path in programs.items()}
    with TestClient(create_app(Settings(programs=sources, **settings)), "http://127.0.0.1") as http:
        yield http


def user(text):
    return [{"role": "user", "content": text}]


def greedy(name):
    """The settings with which transformers' text was made."""
    bias = dict.fromkeys(map(str, EXPECTED[name]["banned"]), -100)
    return {"model": name, "temperature": 0, "max_tokens": NEW_TOKENS, "logit_bias": bias}


def chat(client, name="gpt2", question=QUESTIONS[0], **settings):
    return client.chat.completions.create(**greedy(name) | {"messages": user(question)} | settings)


def text_of(answer):
    """Of a chat's answer, streamed or not."""
    if isinstance(answer, openai.Stream):
        return "".join(choice.delta.content or "" for chunk in answer for choice in chunk.choices)
    return answer.choices[0].message.content


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))
