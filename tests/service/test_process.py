"""A real `torchless serve`, and the manual's examples against it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import ROOT, program
from tests.service.process import children, eventually, ready, serving, wait_for


@pytest.fixture(scope="module")
def demo():
    with ready("--demo") as (_, client):
        yield client


@pytest.fixture
def own_demo():
    with ready("--demo") as (_, client):
        yield client


@pytest.mark.parametrize("page", ["docs/http.md", "docs/inference-protocol.md"])
def test_the_manuals_calls_give_the_answers_shown(demo, page):
    examples = re.findall(r"```sh\n(curl [^`]*)\n```\n\n```json\n(.*?)\n```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for command, shown in examples:
        script = command.replace("127.0.0.1:8000", f"127.0.0.1:{demo.base_url.port}")
        answer = subprocess.check_output(script, shell=True, env=os.environ | {"NO_PROXY": "127.0.0.1"}, cwd=ROOT)
        assert json.loads(answer) == json.loads(shown)


def test_both_demo_programs_read_a_digit(demo):
    one = [[0, 0, 0, 12, 16, 4, 0, 0]] * 8
    for handle in ("digits", "digits-pte"):
        assert demo.post(f"/v1/modules/{handle}/forward", json={"inputs": [[one]]}).json()["outputs"][0]["data"] == [1]


@pytest.mark.parametrize("flags", [[], ["--header", "Transfer-Encoding: chunked"], ["--expect100-timeout", "60"]])
def test_an_offer_of_http2_is_declined_and_the_body_kept(demo, flags):
    body = json.dumps({"inputs": [[[[0, 0, 0, 12, 16, 4, 0, 0]] * 8]], "outputs": ["digit"]}).ljust(2**21)
    url = str(demo.base_url.join("/v1/modules/digits/forward"))
    command = ["curl", "--silent", "--noproxy", "*", "--http2", "--data", "@-", "--write-out", "\n", *flags, url, url]
    answers = subprocess.check_output(command, input=body, text=True).splitlines()
    assert [json.loads(answer)["outputs"][0]["data"] for answer in answers] == [[1], [1]]


def test_every_openapi_example_works(own_demo):
    tried = 0
    for path, verbs in own_demo.get("/openapi.json").json()["paths"].items():
        for verb, operation in verbs.items():
            in_path = [p for p in operation.get("parameters", []) if p["in"] == "path"]
            needs_a_task = "tasks" in operation.get("tags", [])  # the demo has none
            if needs_a_task or not all("examples" in parameter for parameter in in_path):
                continue
            url = path.format(**{p["name"]: p["examples"]["demo"]["value"] for p in in_path})
            content = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            for body in [example["value"] for example in content.get("examples", {}).values()] or [
                content.get("example")
            ]:
                answer = own_demo.request(verb, url, json=body)
                assert str(answer.status_code) in operation["responses"], (verb, url, answer.text)
                assert answer.is_success
                tried += 1
    assert tried >= 18


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the compiler's process in /proc")
def test_a_slow_load_stalls_nothing_and_keeps_readiness_off(tmp_path, empty_cache):
    for name in ("mlp-pt2", "mlp-ptd"):
        shutil.copytree(program(name).parent, tmp_path / "models", dirs_exist_ok=True)
    with serving(tmp_path / "models") as (process, client):
        compiler = eventually(lambda: children(process, "_compiler.worker"))[0].pid
        os.kill(compiler, signal.SIGSTOP)
        try:
            wait_for(client, process, "live")
            assert [client.get(url).status_code for url in ("/v2/health/ready", "/v1/modules/model.pte")] == [503, 503]
            assert client.post("/v1/modules", json={"path": str(program("mlp-pt2"))}).status_code == 403
        finally:
            os.kill(compiler, signal.SIGCONT)
        wait_for(client, process, "ready")
        assert [module["handle"] for module in client.get("/v1/modules").json()["modules"]] == [
            "model.pt2",
            "model.pte",
        ]
        assert b"onnx_cpp2py_export" not in Path(f"/proc/{process.pid}/maps").read_bytes()
        process.terminate()
        assert process.wait() == 0
        assert f"http://127.0.0.1:{client.base_url.port}" in process.log()
        assert process.log().index('"Ready"') > process.log().rindex('"Loaded"')
    assert not Path(f"/proc/{compiler}").exists()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_program_named_at_start_that_cannot_load_stops_the_server(workers):
    with serving(program("custom-pt2"), "--workers", workers) as (process, _):
        assert process.wait(60) == 1
        log = process.log()
    assert "example.first" in log
    assert "Traceback" not in log
