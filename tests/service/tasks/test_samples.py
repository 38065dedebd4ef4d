"""Pictures and texts as the samples of a reduced precision."""

import json

import pytest
from click.testing import CliRunner
from starlette.testclient import TestClient
from tokenizers import Tokenizer

import torchless
from tests.service.tasks.models import TASKS, copy_of
from torchless_service import create_app
from torchless_service._cli import main
from torchless_service._host.settings import Source
from torchless_service._tasks.samples import samples_of


def with_samples(name, tmp_path, files):
    program = copy_of(name, tmp_path / name)
    (program.parent / "model.samples").mkdir()
    for file, content in files.items():
        (program.parent / "model.samples" / file).write_bytes(content)
    return program


def compiled(program):
    result = CliRunner().invoke(main, ["compile", str(program), "--precision=int8", "--min-similarity=0", "--json"])
    return json.loads(result.stdout)["results"][0]


@pytest.mark.parametrize("name", ["embedder", "text-classifier", "reranker"])
def test_each_line_of_a_text_is_a_sample(name, tmp_path):
    text = "\ufeffa cat\tsat on the mat\r\n\r\nthe dog\r\n" + "very long " * 500
    program = with_samples(name, tmp_path, {"texts.TXT": text.encode()})
    found = [
        bundle.inputs[0][0].tolist()
        for bundle in samples_of(Source(program), lambda: torchless.load(program))["forward"]
    ]
    tokenizer = Tokenizer.from_file(str(program.parent / "tokenizer.json"))
    tokenizer.no_padding()
    first = ["a cat", "sat on the mat"] if name == "reranker" else ["a cat\tsat on the mat"]
    assert (len(found), found[0]) == (3, tokenizer.encode(*first).ids)


@pytest.mark.parametrize(
    ("name", "files", "words"),
    [
        ("convnext", {"cat.jpg": b"not a picture"}, "the sample cat.jpg cannot be used"),
        ("embedder", {"texts.txt": "é".encode("utf-16")}, "texts.txt is not UTF-8"),
    ],
)
def test_a_sample_that_cannot_be_read_is_named(name, files, words, tmp_path):
    assert words in compiled(with_samples(name, tmp_path, files))["error"]


def test_uploaded_pictures_calibrate_and_are_kept_with_the_handle(tmp_path):
    pictures = sorted((TASKS / "images").iterdir())
    parts = [("program", TASKS / "convnext/model.pt2"), *(("samples", path) for path in pictures)]
    parts += [("assets", TASKS / "convnext" / name) for name in ("config.json", "preprocessor_config.json")]
    files = [(part, (path.name, path.read_bytes())) for part, path in parts]
    for is_first in (True, False):
        app = create_app(["--state-dir", str(tmp_path / "state"), "--min-similarity=0.9"])
        with TestClient(app, "http://127.0.0.1") as client:
            if is_first:
                client.put("/v1/modules/m", files=files, data={"precision": "int8"}).raise_for_status()
            report = client.get("/v1/modules/m/methods/forward").json()["precision"]
            assert (report["inputs"], report["num_samples"]) == ("supplied", len(pictures))
            assert report["num_calibrated"] > 0
            assert client.post("/predictions/m", content=pictures[0].read_bytes()).status_code == 200
