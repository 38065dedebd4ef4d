"""Loading, looking after and watching modules."""

import re

from playwright.sync_api import expect

from tests.programs import FIXTURES, assert_same, calls, program

MARKUP = '<img src=x onerror="alert(1)"><b>&amp;'


def test_a_refused_program_loads_once_its_data_is_dropped(console):
    console.open()
    console.drop({"weighty.pte": program("mlp-ptd").read_bytes()})
    expect(console.card("Load a program").get_by_role("alert")).to_contain_text(".ptd")
    console.drop({"model.ptd": (FIXTURES / "mlp-ptd/model.ptd").read_bytes()})
    expect(console.page.locator("h1")).to_have_text("weighty")
    _, (x,), outputs = calls("mlp-ptd")[0]
    console.card("Inputs").get_by_label("Values").fill(str(x.tolist()))
    console.run()
    assert_same([console.array()], outputs)


def test_an_upload_shows_its_progress_and_replaces_nothing(console, server):
    held = []
    console.page.route("**/v1/modules/digits-2", lambda route: held.append(route))
    console.open()
    with console.page.expect_request("**/v1/modules/digits-2"):
        console.drop({"digits.pt2": program("archive-pt2").read_bytes()})
    expect(console.page.get_by_role("progressbar")).to_be_visible()
    console.page.unroute("**/v1/modules/digits-2")
    expect(console.page.get_by_role("alert")).to_contain_text("several models")
    console.page.get_by_label("Model name").fill("second")
    console.press("Try again")
    expect(console.page.locator("h1")).to_have_text("digits-2")
    expect(console.card("Operators")).to_contain_text("aten::flip")
    assert server.get("/v1/modules/digits/methods/forward").json()["inputs"][0]["name"] == "pixels"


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
    expect(console.page.get_by_role("main")).to_contain_text("no module has the handle")


def test_bundled_sets_and_verification(console, opened):
    opened("bundled-bpte")
    console.run()
    console.page.get_by_label("Fill from").select_option("Bundled set 1")
    console.run()
    assert_same([console.array()], calls("bundled-bpte")[1][2])
    console.press("Verify")
    report = console.card("Verification")
    expect(report.get_by_role("status")).to_have_text("Failed")
    expect(report.get_by_role("row", name="forward")).to_contain_text(["passed", "passed"])
    expect(report.get_by_role("row", name="divide")).to_contain_text("failed")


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


def test_behind_a_path_prefix_and_through_an_outage(console):
    root, is_down = console.url, False

    def proxy(route):
        if is_down or not route.request.url.startswith(f"{root}team/"):
            return route.abort()
        return route.continue_(url=route.request.url.replace("/team/", "/", 1))

    console.page.route("**/*", proxy)
    console.url += "team/"
    console.open(module="digits")
    console.run()
    expect(console.output("digit")).to_contain_text("int64[2]")
    assert f"{root}team/v1/modules/digits/forward" in console.copy("curl")
    is_down = True
    expect(console.page.locator("#connection")).to_have_text("Not answering")
    is_down = False
    expect(console.page.locator("#connection")).to_have_text("Connected")
    expect(console.output("digit")).to_be_visible()
