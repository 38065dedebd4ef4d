"""Dropping programs and folders. Nothing is replaced unasked."""

import re
import shutil

import onnx
from playwright.sync_api import expect

from tests.programs import FIXTURES, assert_same, calls, program
from tests.service.tasks.models import TASKS, assert_embeds_as


def digest(server, handle):
    return server.get(f"/v1/modules/{handle}").json()["digest"]


def test_a_refused_program_loads_once_its_data_is_dropped(console):
    console.open()
    console.drop({"weighty.pte": program("mlp-ptd").read_bytes()})
    expect(console.card("Not loaded").get_by_role("alert")).to_contain_text("Drop the data file on this page")
    console.drop({"model.ptd": (FIXTURES / "mlp-ptd/model.ptd").read_bytes()})
    expect(console.title).to_have_text("weighty")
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
    expect(console.title).to_have_text("digits-2")
    expect(console.card("Operators")).to_contain_text("aten::flip")
    assert server.get("/v1/modules/digits/methods/forward").json()["inputs"][0]["name"] == "pixels"


def test_a_name_that_someone_takes_meanwhile_is_left_to_them(console, server, identity, adder):
    def take_first(route):
        server.put("/v1/modules/raced", files={"program": adder}).raise_for_status()
        route.continue_()

    console.page.route("**/v1/modules/raced", take_first, times=1)
    console.open()
    console.drop({"raced.onnx": identity([1])})
    expect(console.title).to_have_text("raced-2")
    assert digest(server, "raced") != digest(server, "raced-2")


def test_a_typed_handle_that_is_taken_brings_a_question(console, server, identity):
    first = server.put("/v1/modules/typed", files={"program": identity([1])}).json()["digest"]
    for size, (answer, versions) in enumerate([("Cancel", [1]), ("Add as version 2", [1, 2]), ("Replace", [1])], 2):
        console.open()
        console.page.get_by_label("Handle").fill("typed")
        console.drop({"other.onnx": identity([size])})
        console.answer(answer)
        expect(console.card("Loading")).to_have_count(0)
        described = server.get("/v1/modules/typed/versions/1").json()
        assert (described["versions"], described["digest"] == first) == (versions, answer != "Replace")


def test_clear_forgets_the_handle_of_a_failed_load(console, identity):
    console.open()
    console.page.get_by_label("Handle").fill("left-over")
    console.drop({"broken.pt2": b"no program"})
    console.press("Clear")
    console.drop({"fresh.onnx": identity([1])})
    expect(console.title).to_have_text("fresh")


def test_cancelled_files_are_not_sent_with_the_next_drop(console):
    console.page.route("**/v1/modules/cancelled", lambda route: None)
    console.open()
    with console.page.expect_request("**/v1/modules/cancelled"):
        console.drop({"cancelled.pte": program("mlp-ptd").read_bytes()})
    console.press("Cancel")
    expect(console.card("Loading")).to_have_count(0)
    console.drop({"model.ptd": (FIXTURES / "mlp-ptd/model.ptd").read_bytes()})
    expect(console.card("Not loaded").get_by_role("listitem")).to_have_text([re.compile("^model.ptd")])


def test_a_refusal_is_in_view_on_any_page_with_a_next_step(console):
    console.open(module="digits")
    console.card("Operators").scroll_into_view_if_needed()
    console.drop({"custom.pt2": program("custom-pt2").read_bytes()})
    advice = console.card("Not loaded").get_by_text("Start the server with a --plugin")
    expect(advice).to_be_in_viewport()
    console.page.get_by_role("link", name="Overview").click()
    expect(advice).to_be_in_viewport()


def test_a_folder_loads_with_its_assets_and_without_the_rest(console, server, tmp_path):
    for name in ("embedder", "embedder-onnx"):
        folder = shutil.copytree(TASKS / name, tmp_path / name)
        for stray in ("README.md", "pytorch_model.bin", ".hidden.pt2"):
            (folder / stray).write_text("nothing")
        console.open()
        console.drag(folder)
        expect(console.title).to_have_text(name)
        assert_embeds_as(server, name, name)
    console.drag(tmp_path)
    expect(console.card("Not loaded")).to_contain_text("several programs")


def test_a_folder_can_be_chosen(console, server):
    console.open()
    with console.page.expect_file_chooser() as chooser:
        console.press("Choose a folder")
    chooser.value.set_files(TASKS / "embedder-pte")
    expect(console.title).to_have_text("embedder-pte")
    assert_embeds_as(server, "embedder-pte", "embedder-pte")


def test_a_file_that_has_changed_is_named(console, tmp_path, identity):
    path = tmp_path / "changing.onnx"
    path.write_bytes(b"no program")
    console.open()
    console.drag(path)
    expect(console.card("Not loaded")).to_be_visible()
    path.write_bytes(identity([1]))
    console.press("Try again")
    expect(console.card("Not loaded")).to_contain_text("changing.onnx has changed")
    console.drag(path)
    expect(console.title).to_have_text("changing")


def test_what_is_left_of_a_failed_load_does_not_join_another(console, server, identity, tmp_path):
    console.open()
    console.drop({"tokenizer.json": b"{}"})
    expect(console.card("Not loaded")).to_contain_text("no program")
    console.drag(shutil.copytree(TASKS / "embedder", tmp_path / "whole"))
    expect(console.title).to_have_text("whole")
    assert_embeds_as(server, "whole", "embedder")
    console.open()
    console.page.get_by_label("Handle").fill("unseen")
    console.open(module="digits")
    expect(console.title).to_have_text("digits")
    console.drop({"own-name.onnx": identity([1])})
    expect(console.title).to_have_text("own-name")


def test_missing_data_of_any_name_can_be_added(console, tmp_path):
    path = tmp_path / "net.onnx"
    onnx.save(
        onnx.load(program("mlp-onnx")), path, save_as_external_data=True, location="net.weights", size_threshold=0
    )
    console.open()
    console.drag(path)
    expect(console.card("Not loaded")).to_contain_text("net.weights")
    console.drag(tmp_path / "net.weights")
    expect(console.title).to_have_text("net")
