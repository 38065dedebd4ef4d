import json
import shutil
import zipfile

import numpy as np
import pytest
from starlette.testclient import TestClient

import torchless
from tests.programs import FIXTURES, assert_same, program, stored_calls
from tests.runtime.test_plugins import PROGRAM, plugin
from torchless_service import create_app

SCRIPTS = FIXTURES / "torchscript"
IMAGE = (SCRIPTS / "waves.png").read_bytes()
TOP = json.loads((SCRIPTS / "waves.top").read_text())
LABELS = {str(index): [f"n{index}", f"class {index}"] for index in range(7)}


def archive(path, handler="image_classifier", extra=(), **model):
    """Laid out as `torch-model-archiver` does it."""
    model = {"modelName": path.stem, "serializedFile": "traced.pt", "handler": handler, "modelVersion": "1.0"} | model
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.write(SCRIPTS / "traced.pt", "traced.pt")
        for name, content in dict(extra).items():
            file.writestr(name, content)
        file.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))
    return path


def serving(*arguments):
    return TestClient(create_app(list(map(str, arguments))), "http://127.0.0.1")


def described(client):
    return {module["handle"]: module for module in client.get("/v1/modules").json()["modules"]}


def test_the_image_classifier_gives_torchserves_answers(tmp_path):
    archive(tmp_path / "named.mar", extra={"index_to_name.json": json.dumps(LABELS)})
    archive(tmp_path / "numbered.mar")
    with serving("--model-repository", tmp_path) as client:
        named = client.post("/predictions/named", content=IMAGE).json()
        numbered = client.post("/predictions/numbered", content=IMAGE).json()
    assert (list(numbered), list(named)) == (list(TOP), [f"class {index}" for index in TOP])
    np.testing.assert_allclose(list(named.values()), list(TOP.values()), atol=1e-5)


def test_an_uploaded_archive_keeps_its_task_across_a_restart(tmp_path):
    content = archive(tmp_path / "model.mar", extra={"index_to_name.json": json.dumps(LABELS)}).read_bytes()
    with serving("--state-dir", tmp_path / "state") as client:
        assert client.put("/v1/modules/waves", files={"program": ("model.mar", content)}).is_success
    with serving("--state-dir", tmp_path / "state") as client:
        assert list(client.post("/predictions/waves", content=IMAGE).json()) == [f"class {index}" for index in TOP]


def test_a_custom_handler_is_never_run_and_the_tensors_are_served(tmp_path):
    marker = tmp_path / "ran"
    path = archive(tmp_path / "own.mar", "mine.py", {"mine.py": f"open({str(marker)!r}, 'w')"})
    with serving(path) as client:
        module = described(client)["own"]
    assert module["tasks"] == []
    assert "'mine.py' is never run" in module["warnings"][0]
    assert "--plugin" in module["warnings"][0]
    inputs, outputs = stored_calls(SCRIPTS / "traced.pt")[0]
    assert_same(torchless.load(path).forward(*inputs), outputs)
    assert torchless.inspect(path)["runnable"]
    assert not marker.exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"modelFile": "model.py"}, r"load_state_dict.*torch\.export\.save"),
        ({"serializedFile": None}, r"only its handler.*torch\.export\.save"),
        ({"serializedFile": "other.pt"}, "no entry 'other.pt'"),
        ({"serializedFile": 3}, "manifest is damaged"),
    ],
)
def test_an_archive_with_no_graph_is_refused_with_the_next_step(model, message, tmp_path):
    with pytest.raises(torchless.LoadError, match=message):
        torchless.load(archive(tmp_path / "eager.mar", **model))


def test_torchscript_is_found_in_a_repository_but_gives_way_to_an_export(tmp_path):
    for name in ("alone.pt", "both.pt", "triton/1/model.pt", "converted/source.pt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SCRIPTS / "traced.pt", tmp_path / name)
    for name in ("both.pt2", "converted/model.pt2"):
        shutil.copy(program("mlp-pt2"), tmp_path / name)
    with zipfile.ZipFile(tmp_path / "checkpoint.pt", "w") as checkpoint:
        checkpoint.writestr("checkpoint/data.pkl", b"}.")
    with serving("--model-repository", tmp_path) as client:
        formats = {handle: module["format"] for handle, module in described(client).items()}
    assert formats == {"alone": "torchscript", "triton": "torchscript", "both": "pt2", "converted": "pt2"}


def test_a_plugin_with_only_operators_serves_a_program_that_needs_them(tmp_path):
    inputs, (mixed, _) = stored_calls(PROGRAM)[0]
    with serving(PROGRAM, "--plugin", plugin(tmp_path)) as client:
        answer = client.post("/v1/modules/blending/forward", json={"inputs": [each.tolist() for each in inputs]})
    np.testing.assert_allclose(answer.json()["outputs"][0]["data"], mixed.ravel(), atol=1e-5)
