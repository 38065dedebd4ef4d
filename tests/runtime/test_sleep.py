"""What a module takes in memory, and giving that up between calls."""

import json
import shutil

import numpy as np
import psutil
import pytest

import torchless
from tests.large_programs import WIDTH, rolling_program
from tests.programs import FIXTURES, assert_same, calls, load


@pytest.mark.parametrize("name", ["mlp-pt2", "mlp-ptd", "mlp-onnx", "methods-pte", "counter-pt2", "decoder-pte"])
def test_answers_and_state_survive_a_sleep_before_every_call(name):
    module = load(name)
    for method, inputs, outputs in calls(name):
        module.sleep()
        assert not module.memory().is_awake
        assert_same(module.run(method, *inputs), outputs)


def test_sleep_frees_the_weights_of_a_program_and_its_clones(tmp_path):
    module = torchless.load(rolling_program(tmp_path / "roll.onnx", megabytes=8, shift=3))
    clone = module.clone()
    memory = module.memory()
    assert memory == clone.memory()
    assert (memory.program_bytes, memory.state_bytes) == (pytest.approx(8e6, rel=0.05), 0)
    assert memory.program_id != load("mlp-pt2").memory().program_id
    module.sleep()
    assert not clone.memory().is_awake
    clone.wake()
    assert module.memory() == memory
    row = np.arange(WIDTH, dtype=np.float32)[None]
    assert_same(module.forward(row), [np.roll(row, 3)])


def test_a_program_that_has_left_the_cache_stays_awake(empty_cache):
    module = load("mlp-onnx")
    shutil.rmtree(empty_cache)
    module.sleep()
    [(_, inputs, outputs), *_] = calls("mlp-onnx")
    assert_same(module.forward(*inputs), outputs)


@pytest.mark.parametrize("wake", [torchless.Module.wake, lambda module: module.forward(*module.example_inputs())])
def test_weights_that_changed_during_a_sleep_are_refused(empty_cache, wake):
    module = load("mlp-onnx")
    module.sleep()
    [weights] = empty_cache.glob("*/data-0")
    weights.write_bytes(bytes(weights.stat().st_size))
    with pytest.raises(torchless.InvalidStateError, match="have changed"):
        wake(module)


@pytest.mark.parametrize("name", ["counter-pt2", "decoder-pte"])
def test_a_check_that_refuses_leaves_state_as_it_was(name):
    def refuse(_):
        raise KeyError

    module = load(name)
    for method, inputs, outputs in calls(name):
        with pytest.raises(KeyError):
            module.run(method, *inputs, check=refuse)
        assert_same(module.run(method, *inputs, check=len), outputs)


def test_a_mobile_program_keeps_no_peak_for_each_shape():
    module = torchless.load(FIXTURES / "memory/wide.ptl")
    resident = []
    for height, expected in json.loads((FIXTURES / "memory/answers.json").read_text())["wide"].items():
        image = np.arange(int(height) * 256, dtype=np.float32).reshape(1, 1, -1, 256) / 2**14
        np.testing.assert_allclose(module.forward(image)[0][0], expected, rtol=1e-5)
        resident.append(psutil.Process().memory_info().rss)
    one_tensor = image.nbytes * 128
    assert resident[-1] - resident[1] < 4 * one_tensor
