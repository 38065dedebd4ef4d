"""The tiny stored models, and copies of them with other assets."""

import json
import shutil
from pathlib import Path

import numpy as np

TASKS = Path(__file__).parents[2] / "fixtures/tasks"
EMBEDDERS = ["embedder", "embedder-as-is", "embedder-pooled", "embedder-fixed", "embedder-onnx", "embedder-pte"]


def expected(name):
    return json.loads((TASKS / name / "expected.json").read_text())


def program_of(folder):
    return next(folder.rglob("model.*"))


def copy_of(name, folder, changes=None):
    """`changes` has, for each file, its new bytes, the keys to change in it, or None to remove it."""
    shutil.copytree(TASKS / name, folder)
    for file, change in (changes or {}).items():
        path = folder / file
        if change is None:
            path.unlink()
        elif isinstance(change, bytes):
            path.write_bytes(change)
        else:
            old = json.loads(path.read_text()) if path.exists() and isinstance(change, dict) else None
            path.write_text(json.dumps(old | change if old else change))
    return program_of(folder)


def embed(client, model, texts, **fields):
    answer = client.post("/v1/embeddings", json={"model": model, "input": texts, **fields})
    assert answer.status_code == 200, answer.text
    return np.array([item["embedding"] for item in answer.json()["data"]])


def assert_vectors(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)


def assert_embeds_as(client, model, name):
    assert_vectors(embed(client, model, expected(name)["texts"]), expected(name)["embeddings"])


def assert_labels(answer, wanted):
    assert answer.status_code == 200, answer.text
    assert list(answer.json()) == list(wanted)
    np.testing.assert_allclose(list(answer.json().values()), list(wanted.values()), rtol=0, atol=1e-5)
