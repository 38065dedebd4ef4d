import json
import os
import pty
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress

import onnx
import pytest
from click.testing import CliRunner

import torchless
from tests.programs import program
from torchless._api import entries
from torchless_service._cli import main


def command(*arguments, **options):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False, **options)


def test_compile_fills_what_a_load_looks_for_and_carries_on_past_a_failure(tmp_path, empty_cache, monkeypatch):
    (models := tmp_path / "models").mkdir()
    (models / "broken.pt2").write_text("not a program")
    shutil.copy(program("mlp-ptd"), models / "good.pte")
    shutil.copy(program("mlp-ptd").with_suffix(".ptd"), models / "good.ptd")
    result = command("compile", "--json", env={"TORCHLESS_PROGRAMS": str(models), "TORCHLESS_PRECISION": "int8"})
    broken, good = json.loads(result.stdout)["results"]
    assert (result.exit_code, broken["code"]) == (1, "InvalidProgram")
    monkeypatch.delattr(entries, "Build")  # so the load can only come from the cache
    module = torchless.load(models / "good.pte", [models / "good.ptd"], precision="int8")
    assert module.method_meta()["precision"] == good["methods"]["forward"]["precision"]


def test_bench_names_flags_that_work():
    result = command("bench", program("mlp-pt2"), "--provider=cpu", "--threads=1", "--seconds=0", "--json")
    report = json.loads(result.stdout)
    plain, int8, bf16 = report["results"]
    assert (plain["precision"], plain["calls"], report["best_float32"]) == ("float32", 5, plain)
    assert int8["deviation"]["cosine_similarity"] > 0.99
    assert "has no bf16" in bf16["error"]
    assert report["best"]["median_ms"] <= 1.03 * min(plain["median_ms"], int8["median_ms"])
    assert command("run", program("mlp-pt2"), *shlex.split(report["best"]["flags"])).exit_code == 0


def test_bench_shows_progress_on_a_terminal_and_keeps_it_out_of_the_output():
    ours, theirs = pty.openpty()
    arguments = ["bench", program("mlp-pt2"), "--provider=cpu", "--precision=float32", "--threads=1", "--seconds=0.3"]
    launch = [sys.executable, "-c", "from torchless_service._cli import main; main()", *arguments]
    environment, shown = os.environ | {"TERM": "xterm", "COLUMNS": "120"}, b""
    with subprocess.Popen(launch, stdout=subprocess.PIPE, stderr=theirs, env=environment, text=True) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux's way to say that it has closed
            while chunk := terminal.read(4096):
                shown += chunk
        printed = process.stdout.read()
    assert b"0/1" in shown
    assert printed.splitlines()[-1] == "Best: --provider cpu --precision float32 --threads 1"
    assert "\x1b" not in printed


def test_run_says_what_int8_costs():
    assert "int8 on bundled inputs: cosine similarity" in command("run", program("mlp-pt2"), "--precision=int8").stderr


@pytest.mark.parametrize("verb", ["inspect", "run"])
def test_names_from_files_stay_text(verb, tmp_path):
    name = "[red]y[/bold] :smile: \x1b[2J"
    x, y = (onnx.helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, [1]) for key in ("x", name))
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], [name])], "g", [x], [y])
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)])
    onnx.save(model, tmp_path / "m.onnx")
    assert r"[red]y[/bold] :smile: \x1b[2J" in command(verb, tmp_path / "m.onnx", color=True).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "advice"),
    [
        (["run", program("mlp-pt2"), "[[1, 2]]"], 1, "torchless inspect"),
        (["verify", program("custom-pt2")], 1, "name that with --plugin"),
        (["run", program("mlp-pt2"), "--provider=cuda"], 1, "install onnxruntime-gpu"),
        (["run", program("mlp-pt2"), "--precision=int2"], 2, "run --help"),
        (["compile"], 2, "name a program"),
    ],
)
def test_an_error_is_two_lines_at_most_and_says_what_to_do(arguments, status, advice):
    result = command(*arguments)
    assert (result.exit_code, result.stdout) == (status, "")
    assert advice in result.stderr
    assert len(result.stderr.splitlines()) <= 2


def test_with_json_an_error_is_json_too():
    assert json.loads(command("run", program("custom-pt2"), "--json").stdout)["code"] == "OperatorMissing"


def test_help_imports_nothing_slow():
    code = (
        "import sys; from torchless_service._cli import main; main(['-h'], standalone_mode=False); print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"rich", "onnx", "fastapi", "uvicorn"} & {*imported}


def test_int4_has_a_lower_default_similarity_that_never_replaces_a_given_one():
    assert command("compile", program("mlp-pt2"), "--precision=int4").exit_code == 0
    refused = command("compile", program("mlp-pt2"), "--precision=int4", "--min-similarity=0.99")
    assert "under the least allowed, 0.99;" in refused.output
