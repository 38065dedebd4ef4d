"""A server that needs keys."""

import pytest
from playwright.sync_api import expect

from tests.programs import program
from tests.service.process import ready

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
    console.page.reload()
    listed = console.page.get_by_role("navigation", name="Modules").get_by_role("listitem")
    expect(listed.filter(has_text="clone")).to_have_count(1)
    console.press("Unload")
    console.press("Unload", console.page.get_by_role("dialog"))
    expect(listed.filter(has_text="clone")).to_have_count(0)
