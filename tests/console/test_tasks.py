"""Each task's panel shows the answers of transformers."""

import json
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.generation.models import EXPECTED, NEW_TOKENS, QUESTIONS, assemble
from tests.service.process import ready
from tests.service.tasks.models import TASKS, expected


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for name in ("embedder", "reranker", "text-classifier", "convnext"):
        (models / name).symlink_to(TASKS / name)
    assemble(models / "chatty", "gpt2")
    assemble(models / "plain", "gpt2", {"chat_template.jinja": None})
    with ready("--model-repository", models) as (_, client):
        yield client


def assert_ranked(console, scores):
    ranking = console.card("Outputs")
    expect(ranking.locator(".name")).to_have_text(sorted(scores, key=scores.get, reverse=True))
    shown = [float(text) for text in ranking.locator(".number").all_inner_texts()]
    np.testing.assert_allclose(shown, sorted(scores.values(), reverse=True), atol=1e-4)


def test_two_texts_are_compared_and_the_copied_call_works(console):
    texts = expected("embedder")["texts"][:2]
    first, second = np.array(expected("embedder")["embeddings"][:2])
    console.open(module="embedder")
    console.page.get_by_label("First text").fill(texts[0])
    console.page.get_by_label("Second text").fill(texts[1])
    console.run("Compare")
    similarity = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    expect(console.card("Outputs").locator("dd")).to_have_text(f"{similarity:.3f}")
    answer = json.loads(subprocess.check_output(f"{console.copy('curl')} --silent --noproxy '*'", shell=True))
    np.testing.assert_allclose(answer["data"][0]["embedding"], first, atol=1e-5)
    console.page.get_by_label("First text").fill("long " * 1000)
    console.run("Compare")
    expect(console.card("Outputs").get_by_role("alert")).to_contain_text("tokens")


def test_documents_are_ranked(console):
    wanted = expected("reranker")
    scores = dict(zip(wanted["documents"][:3], wanted["scores"], strict=False))
    console.open(module="reranker")
    console.page.get_by_label("Query").fill(wanted["query"])
    console.page.get_by_label("Documents").fill("\n\n".join(scores) + "\n")
    console.run("Rank")
    assert_ranked(console, scores)


def test_a_text_gets_its_labels(console):
    console.open(module="text-classifier")
    console.page.get_by_label("Text", exact=True).fill(expected("text-classifier")["texts"][0])
    console.run("Classify")
    assert_ranked(console, expected("text-classifier")["answers"][0])


def test_a_dropped_picture_gets_its_labels(console):
    console.open(module="convnext")
    expect(console.card("Inputs")).to_be_visible()
    console.page.route("**/predictions/*", lambda route: None, times=1)
    with console.page.expect_request("**/predictions/*"):
        console.drag(TASKS / "images/alpha.png")  # its call never ends, and the next picture takes its place
    console.drag(TASKS / "images/grey.jpg")
    assert_ranked(console, expected("convnext")["grey.jpg"])
    console.drop({"broken.png": b"no picture"})
    expect(console.card("Outputs").get_by_role("alert")).to_contain_text("image")


def say(console, text):
    console.page.get_by_label("Temperature").fill("0")
    console.page.get_by_label("Most tokens").fill(str(NEW_TOKENS))
    console.page.get_by_label("Message").fill(text)
    console.page.get_by_label("Message").press("Enter")


def test_a_chat_is_streamed_with_its_speed_and_goes_on(console):
    wanted = EXPECTED["gpt2"]["chats"][0]["text"]
    console.open(module="chatty")
    say(console, QUESTIONS[0])
    log = console.page.get_by_role("log")
    expect(log.get_by_role("status")).to_contain_text("tokens a second")
    assert log.locator(".said p").nth(1).text_content() == wanted
    with console.page.expect_request("**/chat/completions") as second:
        say(console, QUESTIONS[1])
    assert [each["content"] for each in second.value.post_data_json["messages"]] == [QUESTIONS[0], wanted, QUESTIONS[1]]


def test_a_refused_message_is_given_back_and_a_plain_model_continues_it(console):
    console.open(module="plain")
    say(console, "Once")
    expect(console.card("Chat").get_by_role("alert")).to_contain_text("template")
    expect(console.page.get_by_label("Message")).to_have_value("Once")
    console.press("Continue a text")
    console.run("Send")
    expect(console.page.get_by_role("log").get_by_role("status")).to_contain_text("tokens a second")
