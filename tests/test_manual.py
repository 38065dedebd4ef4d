"""The README and the guides, with tiny models in place of those that they download.

conformance/pretrained_manual.py follows them with the real ones.
"""

import json
import re
import shutil
import subprocess
from collections import Counter
from contextlib import closing

import numpy as np
import onnx
import onnx.parser
import pytest

from tests.generation.models import assemble
from tests.manual import Reader
from tests.programs import FIXTURES, ROOT, calls, program
from tests.service.process import BIN
from tests.service.tasks.models import TASKS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
STAND_INS = {
    "sentence-transformers/all-MiniLM-L6-v2": "embedder",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "reranker",
    "microsoft/resnet-50": "convnext",
}
PETS = """<ir_version: 10, opset_import: ["": 21]> pets (float[batch, 3, 224, 224] pixels) => (float[batch, 2] logits)
<int64[2] axes = {2, 3}, float[3, 2] weights = {1, 0, 0, 1, 0, 0}> {
    means = ReduceMean<keepdims = 0>(pixels, axes)
    logits = MatMul(means, weights)
}"""


@pytest.fixture
def reader(tmp_path):
    def export(name, folder):
        if "Instruct" in name:
            assemble(tmp_path / folder, "gpt2", {"generation_config.json": {"max_new_tokens": 16}})
        else:
            shutil.copytree(TASKS / STAND_INS[name], tmp_path / folder)
        (tmp_path / folder / "model.samples").mkdir()

    shutil.copy(TASKS / "images/rotated.jpg", tmp_path / "cat.jpg")
    with closing(Reader(tmp_path, export)) as reader:
        yield reader


def test_the_readme(reader, tmp_path):
    _, (x,), (y,) = calls("mlp-pt2")[0]
    shutil.copy(program("mlp-pt2"), tmp_path / "model.pt2")
    np.save(tmp_path / "x.npy", x)
    answer = json.loads(reader.follow("README.md").strip().splitlines()[-1])
    np.testing.assert_allclose(answer["outputs"][0]["data"], y.ravel(), atol=1e-5)
    assert len(reader.names["vectors"]) == 2


def test_search(reader):
    assert reader.follow("docs/guides/search.md").strip() in reader.names["documents"]


def test_images(reader, tmp_path):
    onnx.save(onnx.parser.parse_model(PETS), tmp_path / "pets.pt2", "protobuf")  # a format is known by its bytes
    assert json.loads(reader.follow("docs/guides/images.md")).keys() == {"cat", "dog"}


def test_chat(reader):
    reader.follow("docs/guides/chat.md")
    assert reader.names["answer"].usage.prompt_tokens_details.cached_tokens > 0


def test_faster(reader, tmp_path):
    shutil.copytree(TASKS / "images", tmp_path / "photos")
    reader.follow("docs/guides/faster.md")
    assert [attempt["precision"] for attempt in reader.names["meta"]["auto"]["tried"]] == ["float32", "int8"]


def test_torchserve(reader, tmp_path):
    (tmp_path / "model_store").mkdir()
    options = "--model-name densenet161 --version 1.0 --handler image_classifier --export-path model_store"
    traced = FIXTURES / "torchscript/traced.pt"
    subprocess.run(
        [BIN / "torch-model-archiver", *options.split(), "--serialized-file", traced], cwd=tmp_path, check=True
    )
    shutil.copy(FIXTURES / "torchscript/waves.png", tmp_path / "cat.jpg")
    answer = json.loads(reader.follow("docs/guides/torchserve.md", num_blocks=1).strip().splitlines()[-1])
    assert answer == pytest.approx(json.loads((FIXTURES / "torchscript/waves.top").read_text()), abs=1e-5)
    assert json.loads(reader.follow("docs/guides/torchserve.md")).keys() == {"class"}


def test_triton(reader):
    reader.follow("docs/guides/triton.md")
    [(shown, printed)] = reader.printed
    assert printed == shown


def test_a_rollout(reader, tmp_path):
    shutil.copytree(ROOT / "service/torchless_service/demo", tmp_path, dirs_exist_ok=True)
    last = json.loads(reader.follow("docs/versions.md", num_blocks=1).strip().splitlines()[-1])
    assert (last["versions"], last["traffic"]) == ([1, 2], {"1": 100})


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_link_is_dead_and_no_row_is_repeated(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
    for table in re.findall(r"(?m)(?:^\|.*\n)+", prose_of(page)):
        assert [row for row, count in Counter(table.splitlines()).items() if count > 1] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []
