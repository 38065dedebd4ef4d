"""A server that needs keys."""

import pytest
from playwright.sync_api import expect

from tests.programs import program
from tests.service.process import metric, ready

API_KEY, ADMIN_KEY = "key-for-calling", "key-for-loading"


@pytest.fixture(scope="module")
def server(browser):
    with ready("--demo", "--api-key", API_KEY, "--admin-key", ADMIN_KEY) as (_, client):
        yield client


def test_it_asks_until_the_key_is_right_and_keeps_it_out_of_copied_code(console, execute):
    console.open(module="digits")
    console.press("Cancel")
    console.press("Enter a key")
    console.enter_key("a guess")
    expect(console.page.get_by_role("dialog")).to_contain_text("refused")
    console.enter_key(API_KEY)
    console.run()
    digits = console.array("digit")
    console.page.reload()
    for language in ("curl", "Python"):
        code = console.copy(language)
        assert API_KEY not in code
        assert execute(language, code, TORCHLESS_API_KEY=API_KEY)[0].tolist() == digits.tolist()


def test_loading_asks_for_the_admin_key(console):
    console.open()
    console.enter_key(API_KEY)
    console.drop(
        {
            "more.onnx": program("mlp-onnx").read_bytes(),
            "model.onnx.data": program("mlp-onnx").with_name("model.onnx.data").read_bytes(),
        }
    )
    expect(console.page.get_by_role("dialog")).to_contain_text("admin")
    console.enter_key(ADMIN_KEY)
    expect(console.page.locator("h1")).to_have_text("more")
    console.run()
    expect(console.card("Outputs")).to_contain_text("float32[")


def test_a_clone_needs_no_admin_key(console):
    console.open(module="digits")
    console.enter_key(API_KEY)
    console.press("Clone")
    expect(console.page.locator("h1")).not_to_have_text("digits")
    console.open()
    console.page.reload()
    listed = console.page.get_by_role("navigation", name="Modules").get_by_role("listitem")
    listed.filter(has_text="clone").click()
    console.press("Unload")
    console.press("Unload", console.page.get_by_role("dialog"))
    expect(listed.filter(has_text="clone")).to_have_count(0)


def test_a_drop_on_the_locked_page_replaces_nothing_and_counts_no_error(console, server, identity):
    server.headers["Authorization"] = f"Bearer {API_KEY}"
    errors = metric(server, "torchless_errors_total")
    console.open()
    console.answer("Cancel")
    console.drop({"digits.onnx": identity([1])})
    console.enter_key(ADMIN_KEY)
    expect(console.title).to_have_text("digits-2")
    assert metric(server, "torchless_errors_total") == errors


def test_the_right_key_unlocks_the_page_even_if_the_load_fails(console):
    console.open()
    console.answer("Cancel")
    console.drop({"broken.pt2": b"no program"})
    console.enter_key(ADMIN_KEY)
    expect(console.card("Not loaded")).to_be_visible()
    expect(console.title).to_have_text("Overview")


def test_a_mistyped_admin_key_costs_neither_the_key_nor_the_inputs(console, identity):
    console.open(module="digits")
    console.enter_key(API_KEY)
    console.type("pixels", "[[1]]")
    console.drop({"wanted.onnx": identity([1])})
    console.page.get_by_role("dialog").get_by_role("textbox").press("Enter")
    for key, words in [("a slip", "refused"), (API_KEY, "not the admin key")]:
        console.enter_key(key)
        expect(console.page.get_by_role("dialog")).to_contain_text(words)
    console.answer("Cancel")
    console.run()
    expect(console.card("Outputs").get_by_role("alert")).to_contain_text("got float32[1, 1]")


def test_the_consoles_own_list_needs_the_key(server):
    assert server.get("/console/modules", headers={"Authorization": ""}).status_code == 401
