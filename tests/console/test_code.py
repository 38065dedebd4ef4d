"""The copied curl and Python give the answers that PyTorch does."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.console.driving import npy
from tests.programs import assert_same, calls

AWKWARD = """it's "$(echo a)" `b` \\ {1,2} [x] 100% #?&+é"""
LANGUAGES = ["curl", "Python"]


@pytest.mark.parametrize("name", ["dtypes-pt2", "scalars-pt2"])
def test_any_value_and_any_handle(console, opened, execute, name):
    opened(name, AWKWARD)
    for language in LANGUAGES:
        assert_same(execute(language, console.copy(language)), calls(name)[0][2])


def test_another_method(console, opened, execute):
    method, (x,), outputs = calls("methods-pte")[0]
    opened("methods-pte", method=method)
    console.card("Inputs").get_by_label("Values").fill(str(x.tolist()))
    for language in LANGUAGES:
        assert_same(execute(language, console.copy(language)), outputs)


def test_a_large_tensor_is_read_from_a_file(console, opened, identity, execute, tmp_path):
    opened(identity(["rows", 100]))
    array = np.random.default_rng(0).random((50, 100), np.float32)
    console.choose_file("x", "x.npy", npy(array))
    expect(console.input("x")).to_contain_text("5,000 elements")
    for language, file in zip(LANGUAGES, ["request.bin", "input_0.npy"], strict=True):
        code = console.copy(language)
        shutil.copy(console.save(f"Save {file}"), tmp_path / file)
        np.testing.assert_array_equal(execute(language, code), [array])
