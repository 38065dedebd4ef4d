"""Programs that were exported on a GPU, or under autocast. scripts/make_device_fixtures.py stores them."""

import json

import pytest

import torchless
from tests.programs import FIXTURES, assert_same, plain

FOLDER = FIXTURES / "devices"


def stored_call(path):
    stored = json.loads(path.with_suffix(".json").read_text())
    return plain(stored["inputs"]), plain(stored["outputs"])


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pt2")), ids=lambda path: path.stem)
def test_gives_pytorchs_answers(path):
    inputs, outputs = stored_call(path)
    assert_same(torchless.load(path).forward(*inputs), outputs)


def test_sample_inputs_saved_from_a_gpu_are_read():
    inputs, _ = stored_call(FOLDER / "weights.pt2")
    assert_same(torchless.load(FOLDER / "weights.pt2").bundled_inputs()["forward"][0].inputs, inputs)
