"""The main jobs once more, in Firefox. Playwright cannot drive a distribution's Firefox, so Mozilla's driver does."""

import json
import shutil
import subprocess

import pytest
from marionette_driver.marionette import Marionette

from tests.console.test_demo import printed
from tests.generation.models import assemble
from tests.service.process import eventually, free_port, is_listening

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
OFFLINE = {"network.dns.disabled": True, "datareporting.policy.dataSubmissionEnabled": False}

pytestmark = pytest.mark.skipif(not FIREFOX, reason="there is no Firefox on PATH")


class Tab:
    def __init__(self, driver, url):
        self.driver = driver
        self.url = url

    def open(self, fragment=""):
        self.driver.navigate(self.url + fragment)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def press(self, name):
        self.driver.find_element("xpath", f"//button[.='{name}']").click()

    def wait_for(self, selector, text):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent).join()"
        eventually(lambda: text in self.driver.execute_script(script, [selector]))


@pytest.fixture(scope="module")
def tab(server, tmp_path_factory):
    profile = tmp_path_factory.mktemp("firefox")
    port = free_port()
    settings = OFFLINE | {"marionette.port": port}
    (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in settings.items()))
    command = [FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: is_listening(port))
            driver = Marionette(port=port)
            driver.start_session({"strictFileInteractability": False})
            driver.timeout.implicit = 30
            yield Tab(driver, str(server.base_url.join("/")))
            driver.delete_session()
        finally:
            process.kill()


def test_the_demo_reads_a_picture_and_a_stroke_and_is_profiled_and_stepped(tab, tmp_path):
    (tmp_path / "five.png").write_bytes(printed(5, "black", "white", 200))
    tab.open("#module=digits")
    tab.find(".field input[type=file]").send_keys(str(tmp_path / "five.png"))
    tab.wait_for(".source", "five.png")
    tab.press("Run")
    tab.wait_for("[aria-label=digit] pre", "[5]")
    pad = tab.find(".pad")
    mouse = tab.driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
    mouse.pointer_move(0, -50, origin=pad).pointer_down().pointer_move(0, 50, origin=pad).pointer_up().perform()
    tab.press("Run")
    tab.wait_for("[aria-label=digit] pre", "[1]")
    tab.press("Profile")
    tab.wait_for(".profile", "layers")
    tab.press("Step")
    tab.press("To the end")
    tab.wait_for("[aria-label=Stepping] [aria-label=digit] pre", "[1]")


def test_a_language_model_is_uploaded_and_chats(tab, tmp_path):
    files = assemble(tmp_path / "model", "gpt2").parent.iterdir()
    tab.open()
    tab.find("input[type=file][multiple]").send_keys("\n".join(map(str, files)))
    tab.wait_for("h1", "gpt2")
    tab.find("form.call textarea").send_keys("Why?")
    tab.press("Send")
    tab.wait_for("[role=log]", "tokens a second")
