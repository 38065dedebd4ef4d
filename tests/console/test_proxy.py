"""The console behind nginx, under a path prefix."""

import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.generation.models import assemble
from tests.programs import ROOT
from tests.service.process import eventually, free_port, is_listening

NGINX = shutil.which("nginx")
CONFIGURATION = """daemon off; master_process off; pid pid; error_log stderr; events {{}}
http {{
  access_log off;
  client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
  server {{ listen 127.0.0.1:{port}; location / {{ return 404; }} {location} }}
}}"""

pytestmark = pytest.mark.skipif(not NGINX, reason="there is no nginx on PATH")


@pytest.fixture
def proxy(server, tmp_path):
    """Starts nginx with the `location` that the manual shows, and gives the console's address."""
    port = free_port()
    [location] = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/console.md").read_text(), re.DOTALL)
    location = location.replace(":8000", f":{server.base_url.port}")
    (tmp_path / "nginx.conf").write_text(CONFIGURATION.format(port=port, location=location))

    @contextmanager
    def running():
        with subprocess.Popen([NGINX, "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"]) as process:
            try:
                eventually(lambda: is_listening(port))
                yield f"http://127.0.0.1:{port}/torchless/"
            finally:
                process.terminate()

    return running


def test_loading_chatting_and_calling_through_it_and_through_an_outage(console, proxy, execute, tmp_path):
    with proxy() as console.url:
        console.open()
        console.drag(assemble(tmp_path / "proxied", "gpt2").parent)
        console.page.get_by_label("Message").fill("Why?")
        console.run("Send")
        expect(console.page.get_by_role("log")).to_contain_text("tokens a second")
        console.open(module="digits")
        console.run()
        for language in ("curl", "Python"):
            code = console.copy(language)
            assert console.url.removesuffix("/") in code
            assert execute(language, code)[0].tolist() == [3]
        assert "url: 'openapi.json'" in console.page.request.get(f"{console.url}docs").text()
    expect(console.page.locator("#connection")).to_have_text("Not answering")
    with proxy():
        expect(console.page.locator("#connection")).to_have_text("Connected")
        expect(console.output("digit")).to_be_visible()
