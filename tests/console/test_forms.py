"""The form keeps what was typed, and says when its outputs are old."""

import numpy as np
from playwright.sync_api import expect

from tests.console.driving import npy
from tests.programs import FIXTURES


def test_typed_inputs_outlast_another_tab_and_another_page(console, opened):
    opened((FIXTURES / "mobile/methods.ptl").read_bytes(), "tabbed")
    console.type("x", "[3, 4")
    for link in ("halves", "Overview"):
        console.page.get_by_role("link", name=link, exact=True).click()
        expect(console.input("gain")).to_have_count(0)
        console.page.go_back()
        expect(console.values("x")).to_have_value("[3, 4")


def test_a_mistyped_shape_loses_nothing(console, opened, identity):
    opened(identity(["a", "b"]))
    console.type("x", "[[1, 2], [3, 4]]")
    for shape in ("2, 1", "2, two", "0, 2", "2, 2"):
        console.input("x").get_by_label("Shape").fill(shape)
        console.page.keyboard.press("Tab")
    console.run()
    assert console.array().tolist() == [[1, 2], [3, 4]]
    console.type("x", "[[1, 2, 3,]]")
    console.input("x").get_by_label("Shape").fill("1, 3")
    console.run()
    expect(console.values("x")).to_have_value("[[1, 2, 3,]]")


def test_the_first_click_on_run_counts_after_a_shape_that_moves_it(console, opened, identity):
    opened(identity(["a", "b"]))
    for shape in [(7, 3), (500, 400)]:
        console.input("x").get_by_label("Shape").fill(str(shape))
        console.page.get_by_role("button", name="Run").click(delay=50)
        expect(console.output("output_0")).to_contain_text(f"float32{list(shape)}")


def test_the_shortcut_works_outside_the_form(console):
    console.open(module="digits")
    expect(console.input("pixels")).to_be_visible()
    console.title.click()
    console.page.keyboard.press("Control+Enter")
    expect(console.output("digit")).to_be_visible()


def test_a_running_call_can_be_cancelled(console):
    console.page.route("**/execute", lambda route: None, times=1)
    console.open(module="digits")
    console.press("Run")
    with console.page.expect_event("requestfailed"):
        console.press("Cancel")
    expect(console.card("Outputs")).to_contain_text("cancelled")
    console.run()
    expect(console.output("digit")).to_be_visible()


def test_old_outputs_are_marked_and_a_replaced_module_gets_its_own_form(console, opened, server, identity, adder):
    opened(identity(["n"]), "replaced")
    note = console.card("Outputs").locator(".warning")
    console.run()
    expect(note).to_be_hidden()
    console.type("x", "[5, 6]")
    expect(note).to_contain_text("inputs have changed")
    console.run()
    expect(note).to_be_hidden()
    server.put("/v1/modules/replaced", files={"program": identity(["length"])}).raise_for_status()
    expect(note).to_contain_text("the program that was here before")
    expect(console.values("x")).to_have_value("[5, 6]")
    server.put("/v1/modules/replaced", files={"program": adder}).raise_for_status()
    expect(console.input("y")).to_be_visible()
    expect(console.card("Outputs")).to_contain_text("No outputs yet")


def test_a_file_goes_to_the_input_that_it_is_dropped_on(console, opened, adder):
    opened(adder)
    console.drop({"UP.NPY": npy(np.float32([4]))}, on=console.input("y").get_by_role("heading"))
    expect(console.values("y")).to_have_value("[4]")
    console.drop({"other.npy": npy(np.float32([9]))})
    expect(console.page.locator("#toast")).to_contain_text("several inputs")
    for name in ("table.csv", "arrays.npz", "tensor.pt", "notes"):
        console.drop({name: b"1,2"}, on=console.values("x"))
        expect(console.input("x").get_by_role("alert")).to_contain_text(f"{name} is neither")
    expect(console.page.locator("#loading")).to_be_empty()
    console.run()
    assert console.array("total").tolist() == [5]


def test_a_page_that_could_not_be_read_appears_once_the_server_answers(console):
    console.page.route("**/methods/forward", lambda route: route.abort(), times=2)
    console.open(module="digits")
    expect(console.page.get_by_role("alert")).to_contain_text("did not answer")
    expect(console.input("pixels")).to_be_visible()


def test_a_pinned_page_follows_its_own_version(console, server, identity, adder):
    for number in (1, 2):
        server.put(f"/v1/modules/pinned/versions/{number}", files={"program": identity([1])}).raise_for_status()
    console.open(module="pinned", version=1)
    expect(console.input("x")).to_be_visible()
    server.put("/v1/modules/pinned/versions/1", files={"program": adder}).raise_for_status()
    expect(console.input("y")).to_be_visible()
    server.delete("/v1/modules/pinned/versions/1").raise_for_status()
    expect(console.page.get_by_role("main")).to_contain_text("pinned has no version 1")
