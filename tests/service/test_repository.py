import shutil
from contextlib import contextmanager

import pytest
from click.testing import CliRunner
from starlette.testclient import TestClient

from tests.programs import FIXTURES, program
from tests.service.process import assert_answers_as, ready, records
from torchless_service import create_app
from torchless_service._cli import main
from torchless_service._cli.serve import parse_settings


def put(root, place, fixture="mlp-pt2"):
    (root / place).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(program(fixture), root / place)


def found(*arguments):
    settings = parse_settings(list(map(str, arguments)))
    programs = {handle: str(versions[max(versions)].path) for handle, versions in settings.programs.items()}
    return programs, {str(path): reason for path, reason in settings.passed_over.items()}


@contextmanager
def serving(*arguments):
    with TestClient(create_app(list(map(str, arguments))), "http://127.0.0.1") as client:
        yield client


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def test_each_layout_is_found(here):
    expected = {
        "plain": "plain/anything.pt2",
        "loose": "loose.pte",
        "SHOUTED": "SHOUTED.PT2",
        "with space é": "with space é/model.pt2",
        "v1.5": "v1.5/model.pt2",
        "versions": "versions/10/model.pt2",
        "hub": "hub/onnx/model.onnx",
        "hub-versions": "hub-versions/1/onnx/model.onnx",
        "both": "both/model.pt2",
        "plain.pt2": "plain.pt2",
    }
    others = "versions/9/model.pt2 versions/model.pt2 hub/onnx/model_quantized.onnx both/onnx/model.onnx plain/.old.pt2"
    for place in (*expected.values(), *others.split()):
        put(here, place)
    (here / "versions/11").mkdir()
    assert found("--model-repository", ".") == (expected, {})


def test_the_rest_of_a_working_directory_is_left_alone_and_what_is_unclear_is_reported(here):
    for place in (
        "good/model.pt2",
        ".git/model.pt2",
        ".hidden.pt2",
        "venv/lib/onnx/data/model.onnx",
        "new\nline/a.pt2",
    ):
        put(here, place)
    put(here, "two/model.pt2")
    put(here, "two/model.pte")
    (here / "empty").mkdir()
    (here / "notes.txt").write_text("")
    (here / "nowhere").symlink_to("missing")
    (here / "circle").symlink_to("circle")
    (here / "dangling.pt2").symlink_to("missing.pt2")
    programs, passed_over = found("--model-repository", ".")
    assert programs == {"good": "good/model.pt2"}
    assert passed_over.keys() == {"two", "dangling.pt2", "new\nline"}
    assert "model.pt2, model.pte" in passed_over["two"]


def test_a_named_program_keeps_its_handle(here):
    put(here, "models/mlp/model.pt2")
    put(here, "mlp.pt2")
    programs, passed_over = found("mlp.pt2", "--model-repository", "models")
    assert programs == {"mlp": "mlp.pt2"}
    assert "has the handle 'mlp'" in passed_over["models/mlp"]


def test_a_folder_with_nothing_to_serve_is_warned_of(here, caplog):
    put(here, "models/mlp/model.pt2")
    with serving("models") as client:
        assert client.get("/v2/health/ready").status_code == 200
    [warning] = [record for record in caplog.records if record.levelname == "WARNING"]
    assert warning.fields["path"] == "models"
    assert "--model-repository" in warning.fields["reason"]
    assert "has a model" in found("--model-repository", ".")[1]["."]


def test_data_files_are_found_beside_a_program_and_behind_a_snapshots_links(here):
    shutil.copytree(FIXTURES / "mlp-ptd", here / "split")
    (here / "hub/onnx").mkdir(parents=True)
    for number, path in enumerate((FIXTURES / "mlp-onnx").glob("model.*")):
        blob = shutil.copy(path, here.parent / f"blob{number}")
        (here / "hub/onnx" / path.name).symlink_to(blob)
    with serving("--model-repository", ".") as client:
        assert_answers_as(client, "/v1/modules/split", "mlp-ptd")
        assert_answers_as(client, "/v1/modules/hub", "mlp-onnx")


@pytest.mark.parametrize("flags", [[], ["--state-dir", ".state"]])
def test_a_damaged_model_costs_only_itself_and_can_be_loaded_once_it_is_mended(here, flags):
    put(here, "good/model.pt2")
    put(here, "bad/1/model.pt2")
    (here / "bad/1/model.pt2").write_bytes(b"half a download")
    with serving("--model-repository", ".", *flags) as client:
        assert client.get("/v2/health/ready").status_code == 200
        assert_answers_as(client, "/v1/modules/good", "mlp-pt2")
        states = {item["name"]: item["state"] for item in client.post("/v2/repository/index").json()}
        assert states == {"good": "READY", "bad": "UNAVAILABLE"}
        assert "could not be loaded" in client.get("/v1/modules/bad").json()["error"]

        put(here, "bad/2/model.pt2")
        put(here, "new/model.pt2")
        for name in ("bad", "new"):
            assert client.post(f"/v2/repository/models/{name}/load").status_code == 200
            assert_answers_as(client, f"/v1/modules/{name}", "mlp-pt2")


def test_workers_start_without_the_models_that_they_cannot_serve(here):
    put(here, "good/model.pt2")
    (here / "junk.onnx").write_bytes(b"\x08\x07\x12\xff\xff")
    with ready("--model-repository", ".", "--workers", "2") as (process, client):
        assert_answers_as(client, "/v1/modules/good", "mlp-pt2")
        assert {record["handle"] for record in records(process) if record["level"].lower() == "error"} == {"junk"}


def test_compile_takes_a_repository(here):
    put(here, "good/model.pt2")
    result = CliRunner().invoke(main, ["compile", "--model-repository", "."])
    assert result.exit_code == 0
    assert "good/model.pt2" in result.stdout
