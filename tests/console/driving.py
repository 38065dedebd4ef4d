"""Drives the console in Chromium, as a person would."""

import base64
import io
import shutil
from contextlib import contextmanager
from urllib.parse import urlencode

import numpy as np
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
TIMEOUT_MS = 30_000

expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET.split())


class Console:
    def __init__(self, page, url):
        self.page, self.url = page, url
        page.set_default_timeout(TIMEOUT_MS)

    def open(self, **place):
        self.page.goto(f"{self.url}#{urlencode(place)}")

    @property
    def title(self):
        return self.page.locator("h1")

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def input(self, name):
        return self.card("Inputs").get_by_role("group", name=name, exact=True)

    def output(self, name):
        return self.card("Outputs").get_by_role("group", name=name, exact=True)

    def press(self, name, within=None):
        (within or self.page).get_by_role("button", name=name, exact=True).click()

    def type(self, name, text):
        self.input(name).get_by_label(f"of {name}").fill(text)

    def choose_file(self, name, file_name, content):
        with self.page.expect_file_chooser() as chooser:
            self.press("File…", self.input(name))
        chooser.value.set_files({"name": file_name, "mimeType": "application/octet-stream", "buffer": content})
        expect(self.input(name).locator(".source p, .fault:not(:empty)").first).to_be_visible()

    def drop(self, files, on=None):
        """`files` maps a name to its bytes."""
        script = """(target, files) => {
            const dataTransfer = new DataTransfer();
            for (const [name, text] of files) {
                dataTransfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], name));
            }
            target.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
        }"""
        encoded = [[name, base64.b64encode(content).decode()] for name, content in files.items()]
        expect(self.page.locator("#connection")).not_to_have_text("Connecting")
        (on or self.page.locator("main")).evaluate(script, encoded)

    def drag(self, path):
        """Drops a file or a folder of the disk, as the desktop does."""
        expect(self.page.locator("h1")).to_be_visible()
        data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
        session = self.page.context.new_cdp_session(self.page)
        for kind in ("dragEnter", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": kind, "x": 600, "y": 30, "data": data})
        session.detach()

    def draw(self, strokes):
        """A stroke is a list of points, in hundredths of the pad."""
        pad = self.page.get_by_role("img", name="Drawing pad").bounding_box()
        for stroke in strokes:
            first, *rest = ((pad["x"] + x * pad["width"] / 100, pad["y"] + y * pad["height"] / 100) for x, y in stroke)
            self.page.mouse.move(*first)
            self.page.mouse.down()
            for point in rest:
                self.page.mouse.move(*point)
            self.page.mouse.up()

    def answer(self, name):
        self.press(name, self.page.get_by_role("dialog"))

    def values(self, name):
        return self.input(name).get_by_label(f"Values of {name}")

    def run(self, verb="Run"):
        self.press(verb)
        expect(self.page.locator("[aria-busy]")).to_have_count(0)

    def save(self, button, within=None):
        """The path of the file that the button downloads."""
        with self.page.expect_download() as download:
            self.press(button, within)
        return download.value.path()

    def array(self, name="output_0"):
        return np.load(self.save("Save .npy", self.output(name)))

    def copy(self, language):
        self.press(language)
        self.press("Copy")
        return self.page.evaluate("navigator.clipboard.readText()")

    def enter_key(self, key):
        self.page.get_by_role("dialog").get_by_role("textbox").fill(key)
        with self.page.expect_response("**/console/modules"):
            self.page.keyboard.press("Enter")


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()
