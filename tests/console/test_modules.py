"""Looking after and watching modules."""

import re

import numpy as np
from playwright.sync_api import expect

from tests.programs import FIXTURES, assert_same, calls
from tests.service.process import metric

MARKUP = '<img src=x onerror="alert(1)"><b>&amp;'


def test_markup_in_names_stays_text(console, identity):
    console.open()
    console.drop({f"{MARKUP}.onnx": identity([2], names=(f"in{MARKUP}", f"out{MARKUP}"))})
    expect(console.page.locator("h1")).to_have_text(MARKUP)
    console.run()
    expect(console.output(f"out{MARKUP}").locator("pre")).to_have_text("[1, 1]")
    console.type(f"in{MARKUP}", "[1]")
    console.run()
    expect(console.card("Outputs").get_by_role("alert")).to_contain_text(f"input 0 (in{MARKUP})")
    console.press("Unload")
    expect(console.page.get_by_role("dialog")).to_contain_text(f"Unload {MARKUP}?")
    console.page.keyboard.press("Escape")
    made = console.page.locator("b, img[onerror]")
    assert made.count() == 0
    console.open()
    expect(console.card("Loaded modules").get_by_role("link", name=MARKUP)).to_be_visible()
    assert made.count() == 0


def test_state_with_clone_reset_and_unload(console, opened, server):
    opened("counter-pt2", "counter")
    first = calls("counter-pt2")[0][2]
    console.run()
    console.run()
    assert console.array()[0] > first[0][0] + 1
    console.press("Reset")
    expect(console.page.locator("#toast")).to_contain_text("back at its start")
    console.run()
    assert_same([console.array()], first)
    console.press("Clone")
    expect(console.page.locator("h1")).not_to_have_text("counter")
    clone = console.page.locator("h1").inner_text()
    console.run()
    assert_same([console.array()], first)
    console.press("Unload")
    console.press("Unload", console.page.get_by_role("dialog"))
    expect(console.page.locator("h1")).to_have_text("Overview")
    assert [server.get(f"/v1/modules/{handle}").status_code for handle in ("counter", clone)] == [200, 404]
    console.open(module=clone)
    expect(console.page.get_by_role("main")).to_contain_text("No module has the handle")


def test_bundled_sets_and_verification(console, opened):
    opened("bundled-bpte")
    console.run()
    console.page.get_by_label("Fill from").select_option("Bundled set 1")
    console.run()
    assert_same([console.array()], calls("bundled-bpte")[1][2])
    console.press("Verify")
    report = console.card("Verification")
    expect(report.get_by_role("status")).to_have_text("Passed")
    expect(report.get_by_role("row", name="forward")).to_contain_text(["passed", "passed"])
    expect(report.get_by_role("row", name="divide")).to_contain_text("does not take made-up ones")
    expect(console.page.locator(".badge.failed")).to_have_count(0)


def test_traffic_is_counted_for_its_own_module(console, opened, identity, server):
    handle = 'busy "one" \\n'
    opened(identity([2]), handle)
    rate, median, _ = (console.card("Traffic").locator("dd").nth(index) for index in range(3))
    expect(rate).to_have_text("0")
    server.post("/v1/modules/digits/forward", json={"inputs": [[[[0] * 8] * 8]]}).raise_for_status()
    for _ in range(3):
        console.run()
    expect(median).to_have_text(re.compile(r"^[\d.]+ [µm]s$"))
    console.open()
    expect(console.page.get_by_role("row", name=handle).get_by_role("cell").nth(3)).to_have_text("3")


def test_looking_around_counts_as_no_error(console, opened, server):
    errors = metric(server, "torchless_errors_total")
    opened((FIXTURES / "mobile/methods.ptl").read_bytes(), "shapeless")
    expect(console.input("x")).to_be_visible()
    server.delete("/v1/modules/shapeless")
    expect(console.page.get_by_role("main")).to_contain_text("No module has the handle shapeless")
    assert metric(server, "torchless_errors_total") == errors


def test_each_module_shows_its_memory(console, server):
    size = server.get("/v1/modules/digits").json()["memory"]["bytes"]
    console.open()
    row = console.page.get_by_role("row", name="digits .pt2")
    expect(row.get_by_role("cell").last).to_have_text(f"{size / 1000:.3g} kB")


def test_focus_stays_on_a_link_when_the_lists_change(console, server, identity):
    console.open()
    for index, place in enumerate([console.card("Loaded modules"), console.page.get_by_role("navigation")]):
        link = place.locator('a[href="#module=digits"]')
        link.focus()
        server.put(f"/v1/modules/newcomer-{index}", files={"program": identity([1])}).raise_for_status()
        expect(place).to_contain_text(f"newcomer-{index}")
        expect(link).to_be_focused()


def test_a_canary_is_tried_promoted_and_rolled_back(console, server, identity, adder, execute):
    for number, content in enumerate([identity([1]), adder], 1):
        server.put(f"/v1/modules/rolled/versions/{number}", files={"program": content}).raise_for_status()
    console.open(module="rolled")
    shares = [console.page.get_by_label(f"Share of version {number}") for number in (1, 2)]
    expect(shares[1]).to_have_value("100")
    shares[0].fill("90")
    console.run("Set traffic")
    expect(console.card("Versions").get_by_role("alert")).to_contain_text("100")
    shares[1].fill("10")
    console.run("Set traffic")
    assert server.get("/v1/modules/rolled/traffic").json() == {"1": 90, "2": 10}

    console.page.get_by_role("link", name="Version 2").click()
    console.type("y", "[4]")
    console.run()
    expect(console.output("total")).to_contain_text("[5]")
    expect(console.card("Outputs").get_by_role("status")).to_contain_text("from version 2")
    expect(console.page.get_by_role("row", name="Version 2").get_by_role("cell").nth(2)).to_have_text("1")
    for language in ("curl", "Python"):
        assert execute(language, console.copy(language))[0].tolist() == [5]
    console.run("Send all to version 1")
    assert server.get("/v1/modules/rolled/traffic").json() == {"1": 100}
    console.run("Follow the highest")
    assert server.get("/v1/modules/rolled/traffic").json() == {}
    console.press("Unload")
    console.answer("Unload")
    expect(console.card("Versions")).to_have_count(0)
    assert server.get("/v1/modules/rolled").json()["versions"] == [1]


def test_the_profile_is_a_picture_of_the_layers(console):
    console.open(module="digits")
    console.run("Profile")
    picture = console.card("Profile").get_by_role("img", name="Time by layer")
    whole, layers, convolution = (
        picture.get_by_title(re.compile(rf"^{name}: ")).bounding_box()["width"]
        for name in ("forward", "layers", "layers.2")
    )
    assert whole > layers > convolution > 0
    assert "traceEvents" in console.save("Save trace").read_text()


def test_stepping_ends_with_pytorchs_answer(console, opened):
    opened("mlp-pt2")
    _, (x,), outputs = calls("mlp-pt2")[0]
    console.type("x", str(x.tolist()))
    console.run("Step")
    console.run("Next step")
    card = console.card("Stepping")
    expect(card.locator("tbody tr")).to_have_text([re.compile(r"aten.*linear.*float32\[")])
    console.run("To the end")
    expect(card.get_by_role("status")).to_contain_text("Finished")
    assert_same([np.load(console.save("Save .npy", card))], outputs)
    console.press("Zeros")
    expect(card).to_contain_text("The inputs have changed")
    console.press("Close")
    expect(console.page.get_by_role("main")).to_be_focused()
