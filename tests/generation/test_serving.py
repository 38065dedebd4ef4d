"""Conversations beside one another, and under the server's limits."""

import asyncio
import json
import runpy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import psutil
import pytest

import torchless
from tests.generation.models import (
    ALLOW_COMPLETIONS,
    EXPECTED,
    NEW_TOKENS,
    QUESTIONS,
    at_once,
    chat,
    greedy,
    openai_client,
    serving_here,
    text_of,
    user,
)
from tests.programs import ROOT
from tests.service.process import children, eventually, metric, ready
from torchless_service._tasks.generation import caches, engine

pytestmark = ALLOW_COMPLETIONS

TEXTS = [expected["text"] for expected in EXPECTED["gpt2"]["chats"]]


class Steps:
    """Watches the decoder. `before` is given each step's feeds, on the thread that steps."""

    def __init__(self):
        self.sizes = []
        """For each step, the number of tokens in each feed."""
        self.before = lambda feeds: None

    @contextmanager
    def held(self, after=0):
        """Holds up the steps that follow the first `after`. Gives a function that waits until one is being held."""
        reached = threading.Event()
        released = threading.Event()
        first = len(self.sizes) + after

        def hold(feeds):
            if len(self.sizes) > first:
                reached.set()
                assert released.wait(60)

        self.before = hold
        try:
            yield lambda: eventually(reached.is_set)
        finally:
            released.set()


@pytest.fixture
def steps(http, monkeypatch):
    steps = Steps()
    step = torchless.Decoder.step

    def watched(decoder, feeds, **options):
        steps.sizes.append([len(feed.tokens) for feed in feeds])
        steps.before(feeds)
        return step(decoder, feeds, **options)

    monkeypatch.setattr(torchless.Decoder, "step", watched)
    return steps


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as threads:
        yield threads.submit


def wait_until_queued(http, count):
    """A prompt is tokenised in a queue too, so this looks for conversations."""
    server = http.app.state.server
    eventually(lambda: sum(len(queue.waiting) for queue in list(server.generation._queues.values())) == count)


class Stream:
    """A streamed chat, driven through ASGI so that its client can stop reading, or leave."""

    def __init__(self, http, reads=True, **fields):
        self.messages = []
        self._http = http
        self._reads = reads
        self._has_left = asyncio.Event()
        self._body = json.dumps(greedy("gpt2") | {"messages": user(QUESTIONS[0]), "stream": True} | fields).encode()
        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}
        self.answered = http.portal.start_task_soon(http.app, scope, self._receive, self._send)

    def leave(self):
        self._http.portal.call(self._has_left.set)

    async def _receive(self):
        if self._body is None:
            await self._has_left.wait()
            return {"type": "http.disconnect"}
        body = self._body
        self._body = None
        return {"type": "http.request", "body": body}

    async def _send(self, message):
        self.messages.append(message)
        if not self._reads:
            await self._has_left.wait()


def test_newcomers_join_between_steps(http, client, steps, background):
    with steps.held(after=2) as wait:
        answers = [background(chat, client)]
        wait()
        answers += [background(chat, client, "gpt2", question) for question in QUESTIONS[1:]]
        wait_until_queued(http, 7)
    assert [text_of(answer.result()) for answer in answers] == TEXTS
    assert len(steps.sizes[3]) > 1
    assert max(map(len, steps.sizes)) == 8


def test_a_long_prompt_goes_in_chunks_and_holds_up_no_one(http, client, load, steps, background):
    load()
    with steps.held(after=2) as wait:
        first = background(chat, client, model="changed")
        wait()
        start = len(steps.sizes)
        long = background(client.completions.create, model="changed", prompt=[9] * 250, max_tokens=1)
        wait_until_queued(http, 1)
        short = background(client.completions.create, model="changed", prompt=[8] * 10, max_tokens=1)
        wait_until_queued(http, 2)
    assert text_of(first.result()) == TEXTS[0]
    assert [long.result().usage.total_tokens, short.result().usage.total_tokens] == [251, 11]
    assert steps.sizes[start : start + 2] == [[1, 10, 38], [1, 48]]


def test_conversations_that_take_turns_reuse_only_their_own_caches(client, load, monkeypatch):
    make = torchless.Module.decoder

    def taking_turns(module):
        decoder = make(module)
        decoder.takes_turns = "it is told to"
        return decoder

    monkeypatch.setattr(torchless.Module, "decoder", taking_turns)
    load()
    usages = [chat(client, question=QUESTIONS[index], model="changed").usage for index in (0, 1, 0)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 0, usages[0].prompt_tokens - 1]


def test_only_the_latest_idle_caches_are_kept(client, load, monkeypatch):
    def cached(token):
        usage = client.completions.create(model="changed", prompt=[token] * 5, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    monkeypatch.setattr(caches, "_MAX_IDLE", 2)
    load()
    assert [cached(token) for token in (7, 8, 7, 9, 7, 8)] == [0, 0, 4, 0, 4, 0]


def test_one_conversations_failure_fails_no_other(http, client, steps, background):
    def fail_on_a_token(feeds):
        if any(feed.cache.tokens[:2] == (499, 499) for feed in feeds):
            raise torchless.Error("a kernel failed")

    with steps.held() as wait:
        good = background(chat, client)
        wait()
        bad = background(client.completions.create, model="gpt2", prompt=[499, 499], temperature=0, stream=True)
        wait_until_queued(http, 1)
        steps.before = fail_on_a_token
    assert text_of(good.result()) == TEXTS[0]
    with pytest.raises(openai.APIError, match="a kernel failed"):
        list(bad.result())


def test_a_client_that_leaves_stops_its_work_and_keeps_its_cache(http, client, load, steps):
    load()
    steps.sizes.clear()
    cancelled = metric(http, "torchless_errors_total", code="Cancelled")
    with steps.held(after=3) as wait:
        stream = Stream(http, model="changed")
        wait()
        stream.leave()
        stream.answered.result(60)
    again = chat(client, model="changed")
    assert text_of(again) == TEXTS[0]
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1
    assert sum(map(len, steps.sizes)) == 4 + NEW_TOKENS
    assert metric(http, "torchless_errors_total", code="Cancelled") == cancelled + 1


def test_a_client_that_does_not_read_holds_up_no_one_and_no_unload(http, client, load):
    load()
    stream = Stream(http, reads=False, model="changed")
    eventually(lambda: stream.messages)
    assert text_of(chat(client, model="changed")) == TEXTS[0]
    assert http.delete("/v1/modules/changed").is_success
    stream.leave()
    stream.answered.result(60)
    assert b"".join(message.get("body", b"") for message in stream.messages).endswith(b"data: [DONE]\n\n")


def test_a_conversation_ends_on_the_module_that_it_began_on(http, client, load, steps, background):
    load()
    with steps.held(after=2) as wait:
        answer = background(chat, client, model="changed")
        wait()
        steps.before = lambda feeds: None
        registry = http.app.state.server.registry
        old = weakref.ref(registry.peek("changed"))
        reloaded = background(load, name="llama")
        eventually(lambda: registry.peek("changed") is not old())
        assert text_of(chat(client, "llama", model="changed")) == EXPECTED["llama"]["chats"][0]["text"]
    assert text_of(answer.result()) == TEXTS[0]
    assert reloaded.result()["tasks"] == ["generate"]


def test_a_clone_generates_after_its_original_has_gone_and_then_leaves_nothing(http, client, load, steps):
    others = children(psutil.Process(), "template_worker")
    load()
    clone = http.post("/v1/modules/changed/clone").json()["handle"]
    http.delete("/v1/modules/changed")
    caches = weakref.WeakSet()
    steps.before = lambda feeds: caches.update(feed.cache for feed in feeds)
    assert text_of(chat(client, model=clone)) == TEXTS[0]
    assert len(caches) == 1
    http.delete(f"/v1/modules/{clone}")
    eventually(lambda: not caches and set(children(psutil.Process(), "template_worker")) <= set(others))


def test_the_modules_own_state_is_left_alone(http, client, load):
    def forward(token, position):
        return http.post(
            "/v1/modules/changed/forward", json={"inputs": [[[token] * 2], [position, position + 1]]}
        ).json()

    load()
    forward(5, 0)
    expected = forward(6, 2)["outputs"]
    load()
    forward(5, 0)
    assert text_of(chat(client, model="changed")) == TEXTS[0]
    assert forward(6, 2)["outputs"] == expected


def test_metrics_count_tokens_and_the_wait_for_the_first(http, client):
    def read():
        tokens = [metric(http, "torchless_tokens_total", module="gpt2", kind=kind) for kind in kinds]
        firsts = metric(http, "torchless_first_token_seconds_count", module="gpt2")
        return [*tokens, firsts, metric(http, "torchless_calls_total", module="gpt2", method="generate")]

    kinds = ("prompt", "cached", "completion")
    chat(client)
    before = read()
    prompt = chat(client).usage.prompt_tokens
    assert [now - then for now, then in zip(read(), before, strict=True)] == [prompt, prompt - 1, NEW_TOKENS, 1, 1]


def test_keys_the_queues_bound_and_the_deadline_apply(programs, steps, background):
    with serving_here({"gpt2": programs["gpt2"]}, api_key="key", max_queue=1, call_timeout_s=2) as http:
        client = openai_client(http, "key")
        with pytest.raises(openai.AuthenticationError):
            chat(openai_client(http, "other"))
        with steps.held(after=2) as wait:
            begun = background(chat, client, stream=True)
            wait()
            waiting = background(chat, client, stream=True)
            wait_until_queued(http, 1)
            with pytest.raises(openai.InternalServerError, match="max-queue") as refusal:
                chat(client)
            assert refusal.value.status_code == 503
            with pytest.raises(openai.APIError, match="call-timeout"):
                list(begun.result())
            assert waiting.exception().status_code == 504


def test_conversations_wait_for_memory_and_give_way_when_it_runs_out(programs, steps, monkeypatch):
    monkeypatch.setattr(engine, "_TOKENS_RESERVED_AHEAD", 4)
    monkeypatch.setattr(torchless.Decoder, "cache_bytes", lambda _, length: length * 10**8)
    questions = QUESTIONS[:5]
    with serving_here({"gpt2": programs["gpt2"]}, memory_budget_mb=10_000) as http:
        client = openai_client(http)
        held = []
        steps.before = lambda feeds: held.append(sum(len(feed.cache) + len(feed.tokens) for feed in feeds))
        assert at_once(lambda question: text_of(chat(client, question=question)), questions) == TEXTS[:5]
        assert max(held) <= 100
        with pytest.raises(openai.APIStatusError, match="memory-budget") as refusal:
            chat(client, question="~" * 150)
        assert refusal.value.status_code == 413


def test_workers_generate_and_finish_their_streams_before_they_stop(programs, monkeypatch, capsys):
    with ready(programs["gpt2"], "--workers", 2) as (process, http):
        client = openai_client(http)
        assert at_once(lambda question: text_of(chat(client, question=question, stream=True)), QUESTIONS) == TEXTS
        assert http.post("/v1/modules/gpt2/forward", json={"inputs": [[[5, 5]], [0, 1]]}).status_code == 409
        url = str(http.base_url).rstrip("/")
        monkeypatch.setattr("sys.argv", ["", "gpt2", QUESTIONS[0], f"--max-tokens={NEW_TOKENS}", f"--url={url}"])
        runpy.run_path(str(ROOT / "examples/generate.py"))["client"].close()
        assert capsys.readouterr().out == TEXTS[0] + "\n"
        stream = chat(client, max_tokens=None, stream=True, extra_body={"ignore_eos": True})
        process.terminate()
        assert text_of(stream) == EXPECTED["gpt2"]["whole_context"]["text"]
        assert process.wait(60) == 0
