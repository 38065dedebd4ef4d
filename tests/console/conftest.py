import json
import os
import subprocess
from contextlib import chdir
from unittest.mock import patch
from urllib.parse import quote

import pytest
from onnx import TensorProto, helper

from tests.console.driving import CHROMIUM, Console, chromium
from tests.programs import plain, program
from tests.service.process import ready


# Playwright keeps an event loop running in this thread, so it must stop before other packages' tests start.
@pytest.fixture(scope="package")
def browser():
    if not CHROMIUM:
        pytest.skip("there is no chromium on PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def server(browser):
    with ready("--demo") as (_, client):
        yield client


@pytest.fixture(scope="package")
def page(browser):
    """One tab serves every test, since opening one costs more than most tests do."""
    return browser.new_page(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def console(page, server):
    """Every test also checks that no script fails, and that nothing is asked of any other origin."""
    console = Console(page, str(server.base_url.join("/")))
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error.stack),
        "console": lambda message: "Content Security Policy" in message.text and faults.append(message.text),
        "request": lambda request: (
            request.url.removeprefix("blob:").startswith(console.url) or faults.append(request.url)
        ),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.set_viewport_size({"width": 1100, "height": 700})
    yield console
    page.evaluate("sessionStorage.clear()")
    page.goto("about:blank")
    page.unroute_all()
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert faults == []


@pytest.fixture
def opened(console, server):
    """Loads a fixture or a program's bytes, and opens its page."""

    def open_(source, handle="model", **place):
        content = program(source).read_bytes() if isinstance(source, str) else source
        answer = server.put(f"/v1/modules/{quote(handle, safe='')}", files={"program": ("model", content)})
        assert answer.is_success, answer.text
        console.open(module=handle, **place)

    return open_


@pytest.fixture
def identity():
    """Makes an .onnx program that returns its input, and so shows what the console sent."""

    def make(shape, dtype=TensorProto.FLOAT, names=("x", "output_0")):
        given, returned = ([helper.make_tensor_value_info(name, dtype, shape)] for name in names)
        graph = helper.make_graph([helper.make_node("Identity", names[:1], names[1:])], "identity", given, returned)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()

    return make


@pytest.fixture
def adder():
    """An .onnx program of two inputs."""
    x, y, total = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"]) for name in ("x", "y", "total"))
    graph = helper.make_graph([helper.make_node("Add", ["x", "y"], ["total"])], "adder", [x, y], [total])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()


@pytest.fixture
def execute(tmp_path):
    """Runs copied code in `tmp_path`, and gives what curl prints or the `outputs` that the Python leaves."""

    def execute_(language, code, **variables):
        options = {"cwd": tmp_path, "env": os.environ | {"no_proxy": "*"} | variables, "stderr": subprocess.DEVNULL}
        if language == "curl":
            return plain(json.loads(subprocess.check_output(["sh", "-c", code], **options))["outputs"])
        with chdir(tmp_path), patch.dict(os.environ, options["env"]):
            exec(code, names := {})
        return names["outputs"]

    return execute_
