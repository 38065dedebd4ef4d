"""A server that stops, and starts again with what it had stored."""

import shutil

from playwright.sync_api import expect

from tests.programs import program
from tests.service.process import children, eventually, ready, serving, wait_for


def test_a_stored_module_that_fails_is_shown_and_keeps_its_handle(console, tmp_path, identity):
    with ready("--state-dir", tmp_path) as (_, client):
        client.put("/v1/modules/stored", files={"program": ("m.onnx", identity([1]))}).raise_for_status()
    [stored] = tmp_path.rglob("m.onnx")
    stored.unlink()
    stored.write_bytes(b"damaged")
    with ready("--state-dir", tmp_path) as (_, client):
        console.url = str(client.base_url.join("/"))
        console.open()
        expect(console.card("Not serving").get_by_role("row", name="stored")).to_contain_text("failed")
        console.drop({"stored.onnx": identity([2])})
        expect(console.title).to_have_text("stored-2")
        console.open(module="stored")
        console.press("Unload")
        console.answer("Unload")
        expect(console.title).to_have_text("Overview")
        expect(console.card("Not serving")).to_have_count(0)


def test_typed_inputs_outlast_a_slow_restart(console, tmp_path):
    path = shutil.copy(program("mlp-pt2"), tmp_path / "slow.pt2")
    with ready(path) as (process, first):
        console.url = str(first.base_url.join("/"))
        console.open(module="slow")
        console.type("x", "[[7, 8, 9]]")
    expect(console.page.locator("#connection")).to_have_text("Not answering")
    with serving(path, "--port", first.base_url.port, launcher=["env", f"TORCHLESS_CACHE_DIR={tmp_path}/cache"]) as (
        process,
        client,
    ):
        client.base_url = first.base_url
        [compiler] = eventually(lambda: children(process, "_compiler.worker"))
        compiler.suspend()
        try:
            expect(console.page.get_by_role("main")).to_contain_text("slow is loading")
        finally:
            compiler.resume()
        wait_for(client, process, "ready")
        expect(console.values("x")).to_have_value("[[7, 8, 9]]")
