import ast
import os
import re
import subprocess
import sys

import pytest

import torchless
from scripts.list_operators import page
from tests.programs import ROOT, load, program
from torchless_service._cli.serve import serve


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("service", "torch executorch onnx onnx_ir onnxruntime"),
        ("runtime", "torch executorch torchless_service fastapi starlette uvicorn pydantic http"),
        ("runtime/torchless/_graph", "torchless._formats torchless._ops torchless._trace torchless._engine"),
        ("runtime/torchless/_formats", "torchless._ops torchless._trace torchless._compiler torchless._engine"),
        ("runtime/torchless/_trace", "torchless._formats torchless._graph torchless._ops torchless._compiler"),
        ("runtime/torchless/_ops", "torchless._formats torchless._graph torchless._compiler torchless._engine"),
        ("runtime/torchless/_mobile", "onnx onnx_ir torchless._ops torchless._trace torchless._compiler"),
        ("runtime/torchless/_engine", "onnx onnx_ir torchless._graph torchless._ops torchless._compiler"),
    ],
)
def test_dependencies_run_one_way(folder, forbidden):
    assert [name for name in imports(folder) for root in forbidden.split() if f"{name}.".startswith(f"{root}.")] == []


def test_the_service_uses_only_the_public_runtime():
    used = {name.removeprefix("torchless.") for name in imports("service") if name.startswith("torchless.")}
    assert used <= set(torchless.__all__)


def test_a_cached_program_runs_without_the_compiler_and_without_telemetry():
    load("mlp-onnx")
    code = f"""
import os, sys
class Watch:
    def find_spec(self, name, *_):
        assert name != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
sys.meta_path.insert(0, Watch())
import torchless
module = torchless.load({str(program("mlp-onnx"))!r})
module.forward(*module.example_inputs())
print(sorted(sys.modules.keys() & {{"onnx", "onnx_ir", "onnxruntime", "torch"}}))
"""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "['onnxruntime']\n"


def test_the_operator_list_is_current():
    assert (ROOT / "docs/operators.md").read_text() == page(), "run `make operator-list`"


def test_the_manuals_python_runs(monkeypatch):
    monkeypatch.chdir(ROOT / "service/torchless_service/demo")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, names := {})
        assert names["digit"].dtype == "int64"


def test_every_flag_of_serve_is_in_the_manual():
    manual = (ROOT / "docs/configuration.md").read_text()
    flags = [parameter.opts[0] for parameter in serve.params if parameter.opts[0].startswith("--")]
    assert [flag for flag in flags if not re.search(f"`{flag}[` ]", manual)] == []
