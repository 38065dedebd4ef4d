import gzip
import io
import json
import re
import shutil
import sys
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from click.testing import CliRunner
from starlette.testclient import TestClient

import torchless
from examples.transcribe import read_wav
from tests.programs import FIXTURES, ROOT, calls, program
from tests.service import plugin
from tests.service.process import eventually, metric, ready
from torchless_service import create_app
from torchless_service._cli import main
from torchless_service._tasks.handlers.serving import THREADS

_, (X,), (Y,) = calls("mlp-pt2")[0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("mlp", "pair"):
        shutil.copy(program(f"{name}-pt2"), folder / f"{name}.pt2")
    return folder


@contextmanager
def serving(*arguments):
    with TestClient(create_app(["--plugin", plugin.__name__, *map(str, arguments)]), "http://127.0.0.1") as client:
        yield client


@pytest.fixture(scope="module")
def client(models):
    with serving(models) as client:
        yield client


@pytest.fixture
def lingering():
    plugin.may_go_on.clear()
    yield
    plugin.may_go_on.set()


def test_a_handler_calls_the_module_whose_name_it_has_and_both_are_counted(client):
    labels = [{"module": "mlp", "method": method} for method in ("handler", "forward")]
    before = [metric(client, "torchless_calls_total", **each) for each in labels]
    np.testing.assert_allclose(client.post("/predictions/mlp", json=X.tolist()).json(), Y, atol=1e-5)
    assert [metric(client, "torchless_calls_total", **each) - 1 for each in labels] == before


def test_a_handler_chains_calls_with_inputs_by_name(client):
    _, (left, right), (total, _) = calls("pair-pt2")[0]
    answer = client.post("/predictions/chain", json=[left.tolist(), right.tolist()])
    assert answer.json() == (total + right).tolist()
    assert "['left', 'rite'] by name" in client.post("/predictions/misnamed").json()["message"]


def test_a_handler_uses_tasks_and_the_manuals_example_runs(tmp_path):
    folders = {name: FIXTURES / "tasks" / name for name in ("embedder", "reranker", "text-classifier")}
    for name, folder in (folders | {"minilm": folders["embedder"], "msmarco": folders["reranker"]}).items():
        (tmp_path / name).symlink_to(folder)
    embedder, reranker, classifier = (json.loads((path / "expected.json").read_text()) for path in folders.values())
    (tmp_path / "search.py").write_text(
        re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/handlers.md").read_text())[0]
    )
    body = {"texts": embedder["texts"][:3], "query": reranker["query"], "documents": reranker["documents"][:3]}
    with serving("--model-repository", tmp_path, "--plugin", tmp_path / "search.py") as client:
        answer = client.post("/predictions/with_tasks", json=body).json()
        best = client.post("/predictions/search", json=body).json()
    np.testing.assert_allclose(answer["vectors"], embedder["embeddings"][:3], atol=1e-5)
    assert answer["scores"] == pytest.approx(reranker["scores"][:3], abs=1e-5)
    assert answer["labels"] == pytest.approx(classifier["answers"][0], abs=1e-5)
    assert best == {"best": reranker["documents"][np.argmax(reranker["scores"][:3])]}


@pytest.mark.parametrize(
    "sent",
    [
        {"content": b"\xff=%20+"},
        {"content": b"\xff=%20+", "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"content": gzip.compress(b"\xff=%20+"), "headers": {"Content-Encoding": "gzip"}},
        {"files": {"data": ("sound.wav", b"\xff=%20+")}},
    ],
)
def test_the_body_arrives_as_it_was_meant(client, sent):
    assert client.post("/predictions/echo", **sent).json()["body"] == b"\xff=%20+".hex()


def test_a_handler_gets_every_field_of_a_form(client):
    answer = client.post("/predictions/echo", data={"language": "français"}, files={"file": ("a.txt", b"oui")})
    assert answer.json() == {"language": "français", "file": "oui"}


def test_a_handler_gets_the_query_and_the_headers(client):
    answer = client.post("/predictions/echo/1.0?language=fran%C3%A7ais&raw", headers={"X-Tag": "7"}).json()
    assert (answer["body"], answer["query"], answer["tag"]) == ("", {"language": "français", "raw": ""}, "7")


@pytest.mark.parametrize(
    ("kind", "status", "media_type", "content"),
    [
        ("bytes", 200, "application/octet-stream", b"\xff\x00"),
        ("text", 200, "text/plain; charset=utf-8", "déjà".encode()),
        ("numbers", 200, "application/json", b'{"3":[0.5,[["NaN",2.0],[1.0,3.0]]],"none":null}'),
        ("response", 201, "text/csv; charset=utf-8", b"a,b"),
    ],
)
def test_what_a_handler_returns_is_encoded_by_its_type(client, kind, status, media_type, content):
    answer = client.post(f"/predictions/answer?with={kind}")
    assert (answer.status_code, answer.headers["content-type"], answer.content) == (status, media_type, content)


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("fail?with=refusal", "", 400, "too quiet"),
        ("fail?with=bug", "", 500, "the log has the details"),
        ("fail?with=exit", "", 500, "the log has the details"),
        ("fail?with=exhausted", "", 500, "the log has the details"),
        ("answer?with=unknown", "", 500, "the log has the details"),
        ("mlp", "[[1,", 400, "not valid JSON"),
        ("mlp", "[[1, 2]]", 400, "dimension 1"),
        ("absent", "", 404, "absent"),
    ],
)
def test_a_failure_has_a_status_and_only_the_log_has_its_traceback(client, caplog, route, body, status, message):
    answer = client.post(f"/predictions/{route}", content=body)
    assert answer.status_code == status
    assert message in answer.json()["message"]
    assert "secret" not in answer.text
    assert ("Traceback" in caplog.text) == (status == 500)


def test_keys_and_the_limit_on_bodies_apply():
    with serving("--api-key", "k", "--max-body-mb", "0.001") as client:
        assert client.post("/predictions/echo").status_code == 401
        client.headers["Authorization"] = "Bearer k"
        assert client.post("/predictions/echo").status_code == 200
        assert client.post("/predictions/echo", content=bytes(1001)).status_code == 413


def test_a_full_handler_refuses_more_and_blocks_neither_its_module_nor_itself(models, lingering):
    with serving(models, "--max-queue", 2) as client, ThreadPoolExecutor(THREADS + 2) as callers:
        answers = []
        for number in range(THREADS + 2):
            answers.append(callers.submit(client.post, "/predictions/linger", json=X.tolist()))
            assert number >= THREADS or plugin.started.acquire(timeout=60)
        eventually(lambda: metric(client, "torchless_queued_calls") == 2)
        assert client.post("/predictions/linger").status_code == 503
        assert client.post("/predictions/mlp", json=X.tolist()).status_code == 200
        plugin.may_go_on.set()
        outcomes = [plugin.late_outcomes.get(timeout=60) for _ in answers]
    for outcome in outcomes:  # the module's own queue is as short, so it may refuse some
        assert "--max-queue" in str(outcome) or np.allclose(outcome, Y, atol=1e-5)


def test_past_the_deadline_the_caller_is_answered_and_the_handlers_calls_fail(models, lingering):
    with serving(models, "--call-timeout", 0.2) as client:
        assert client.post("/predictions/linger", json=X.tolist()).status_code == 504
        plugin.may_go_on.set()
        assert "the request is over" in str(plugin.late_outcomes.get(timeout=60))


def test_workers_import_a_plugin_from_the_working_directory_and_exit_though_it_hangs(models, tmp_path, monkeypatch):
    shutil.copy(plugin.__file__, tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    with ready(models, "--plugin", "mine", "--workers", 2, "--call-timeout", 2) as (process, client):
        np.testing.assert_allclose(client.post("/predictions/mlp", json=X.tolist()).json(), Y, atol=1e-5)
        assert client.post("/predictions/echo").json()["pid"] != process.pid
        assert client.post("/predictions/hang").status_code == 504
        process.terminate()
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "FileNotFoundError"),
        ("def broken(:", "SyntaxError"),
        ("import absent_library", "bad.py, line 2"),
        ("def unmarked(request): ...", "no function marked"),
        ("@handler\nasync def f(request): ...", "a plain function"),
        ("@handler\ndef f(data, context): ...", "one argument"),
        ("@handler('a/b')\ndef f(request): ...", "not 'a/b'"),
        ("@handler('f')\ndef g(request): ...\n@handler\ndef f(request): ...", "two handlers have the name 'f'"),
    ],
)
def test_a_faulty_plugin_stops_the_start_with_the_reason(tmp_path, code, message):
    if code:
        (tmp_path / "bad.py").write_text(f"from torchless_service import handler\n{code}")
    path_before = list(sys.path)
    result = CliRunner().invoke(main, ["serve", "--plugin", str(tmp_path / "bad.py")], catch_exceptions=False)
    assert result.exit_code == 1
    assert message in result.stderr
    assert sys.path == path_before


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 1), (44_100, 2), (8_000, 1)])
def test_the_example_reads_a_wav_at_the_models_rate(rate, channels):
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes((tone(rate).repeat(channels) * 2**15).astype("<i2").tobytes())
    np.testing.assert_allclose(read_wav(content.getvalue()), tone(16_000), atol=1e-4)
    for cut in (0, 20, 50):
        with pytest.raises(torchless.InvalidArgumentError):
            read_wav(content.getvalue()[:cut])
