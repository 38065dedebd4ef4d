import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from tests.programs import assert_same, calls, plain, program, tagged_calls
from torchless_service._cli import main

_, (X,), Y = calls("mlp-pt2")[0]


def torchless(*arguments, **options):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False, **options)


def test_inspect_shows_signatures():
    result = torchless("inspect", program("mlp-pt2"))
    assert result.exit_code == 0
    assert "will run" in result.stdout
    assert "float32[<=8, 3]" in result.stdout
    assert json.loads(torchless("inspect", "--json", program("mlp-xnnpack")).stdout)["format"] == "pte"


def test_inspect_fails_with_everything_that_is_missing():
    result = torchless("inspect", program("custom-pte"))
    assert result.exit_code == 1
    assert len([line for line in result.stdout.splitlines() if line.startswith("  missing")]) == 4


def test_run_takes_inputs_in_each_form(tmp_path):
    np.save(tmp_path / "x.npy", X)
    body = json.dumps({"inputs": tagged_calls("mlp-pt2")[0]["inputs"]})
    (tmp_path / "body.json").write_text(body)
    for argument in (tmp_path / "x.npy", tmp_path / "body.json", json.dumps(X.tolist()), "-"):
        result = torchless("run", program("mlp-pt2"), argument, "--json", input=body)
        assert_same(plain(json.loads(result.stdout)["outputs"]), Y)


def test_run_mixes_files_and_scalars(tmp_path):
    _, (x, n), outputs = calls("sizes-pt2")[0]
    np.save(tmp_path / "x.npy", x)
    result = torchless("run", program("sizes-pt2"), tmp_path / "x.npy", n, "--json")
    assert_same(plain(json.loads(result.stdout)["outputs"]), outputs)


@pytest.mark.parametrize("name", ["model.ptd", "_default_external_constant.ptd"])
def test_a_ptd_beside_the_program_is_found(name, tmp_path):
    shutil.copy(program("mlp-ptd").with_suffix(".ptd"), tmp_path / name)
    (tmp_path / "other.ptd").write_text("version https://git-lfs")
    torchless("run", shutil.copy(program("mlp-ptd"), tmp_path), json.dumps(X.tolist()), "--output", tmp_path / "y.npy")
    assert_same([np.load(tmp_path / "y.npy")], Y)


def test_trace_points_at_the_first_nan():
    lines = torchless("run", program("logarithm-pt2"), "[1, 3]", "--trace").stdout.splitlines()
    assert [line.split()[:2] for line in lines if "<--" in line] == [["1", "aten.log.default"]]
    for values, first in (("[1, 3]", 1), ("[3, 4]", None)):
        report = json.loads(torchless("run", program("logarithm-pt2"), values, "--trace", "--json").stdout)
        assert (len(report["steps"]), report["first_non_finite"]) == (3, first)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", program("mlp-pt2"), "[[1, 2]]"], "dimension 1 must be 3"),
        (["run", program("mlp-pt2"), "absent.npy"], "not an option or a file"),
        (["run", program("methods-pte")], "predict"),
        (["run", program("mlp-pt2"), "--provider", "tpu"], "CPUExecutionProvider"),
        (["inspect", __file__], "not a .pt2"),
        (["serve", program("mlp-pt2"), program("cnn-pt2")], "rename one"),
    ],
)
def test_errors_are_a_message_and_a_status(arguments, message):
    result = torchless(*arguments)
    assert result.exit_code in (1, 2)
    assert message in result.stderr


def test_on_windows_the_command_says_so_in_one_line():
    script = "import sys, click; sys.platform = 'win32'; from torchless_service._cli import main"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n"), "Windows" in result.stderr) == (1, 1, True)
