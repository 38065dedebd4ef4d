import ast
import functools
import graphlib
import os
import re
import subprocess
import sys

import pytest

import torchless
from scripts.list_operators import page
from tests.programs import ROOT, load, program
from torchless_service._cli.serve import serve

PACKAGES = {"torchless": ROOT / "runtime/torchless", "torchless_service": ROOT / "service/torchless_service"}

LAYERS = {
    "torchless": {
        "_core": "",
        "_graph": "_core",
        "_formats": "_core _graph",
        "_trace": "_core",
        "_ops": "_core _trace",
        "_engine": "_core",
        "_script": "_core _graph _formats _engine",
        "_compiler": "_core _graph _formats _trace _ops _engine _script",
        "_api": "_core _formats _engine _script _compiler",
    },
    "torchless_service": {
        "_errors": "",
        "_wire": "",
        "_host": "_errors",
        "_client": "_wire _host",
        "_models": "_errors _wire _host",
        "_inference": "_errors _host _models",
        "_tasks": "_errors _host _models _inference",
        "_server": "_errors _host _models _inference _tasks",
        "_oip": "_wire _host _models _inference _server",
        "_grpc": "_errors _wire _host _models _inference _server _oip",
        "_http": "_errors _wire _host _models _inference _tasks _server _oip _grpc",
        "_process": "_host _models _tasks _server _grpc _http",
        "_cli": "_wire _host _models _tasks _process",
    },
}
"""What each part of a package may import from the rest of it."""


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts[1:]).removesuffix(".__init__")


MODULES = {module_name(path): path for folder in PACKAGES.values() for path in folder.rglob("*.py")}


@functools.cache
def names_used(path, with_type_checking=True):
    """What a file imports, inside functions too, and the modules that it names in a string."""
    tree = ast.parse(path.read_text())
    if not with_type_checking:
        tree.body = [
            node for node in tree.body if "TYPE_CHECKING" not in ast.unparse(getattr(node, "test", ast.Pass()))
        ]
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names |= set(re.findall(r"^(torchless\w*\._[\w.]+)", node.value))
    return names


def imports(folder):
    return {name for path in (ROOT / folder).rglob("*.py") for name in names_used(path)}


def modules_used(module):
    # A size, a tensor and their builder name one another's types, though at run time they import one way.
    names = names_used(MODULES[module], with_type_checking=not module.startswith("torchless._trace"))
    used = {name if name in MODULES else name.rpartition(".")[0] for name in names}
    return used & MODULES.keys() - {module}


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: modules_used(module) for module in MODULES}).static_order()
    assert len(list(order)) == len(MODULES)


@pytest.mark.parametrize(("package", "part"), [(package, part) for package in LAYERS for part in LAYERS[package]])
def test_a_layer_uses_only_those_below_it(package, part):
    members = [module for module in MODULES if module.split(".")[:2] == [package, part]]
    used = {other for module in members for other in modules_used(module) if other.startswith(f"{package}.")}
    assert members
    assert {other.split(".")[1] for other in used} - {part, *LAYERS[package][part].split()} == set()


def test_the_operators_support_uses_no_family():
    used = {name for name in imports("runtime/torchless/_ops/support") if name.startswith("torchless._ops.")}
    assert {name.split(".")[2] for name in used} == {"support"}


@pytest.mark.parametrize("folder", [*PACKAGES.values(), PACKAGES["torchless"] / "_ops"], ids=lambda path: path.name)
def test_a_root_has_few_loose_modules(folder):
    assert len(list(folder.glob("*.py"))) <= 5


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("service", "executorch onnx onnx_ir onnxruntime"),
        ("runtime", "torch executorch torchless_service fastapi starlette uvicorn pydantic http"),
        *((f"runtime/torchless/{part}", "onnx onnx_ir") for part in ("_core", "_engine", "_script", "_api")),
    ],
)
def test_libraries_stay_where_they_belong(folder, forbidden):
    assert {name.partition(".")[0] for name in imports(folder)} & set(forbidden.split()) == set()


def test_only_the_export_command_imports_torch():
    heavy = {"torch", "transformers", "sentence_transformers", "sklearn"}
    users = [module for module, path in MODULES.items() if heavy & {name.split(".")[0] for name in names_used(path)}]
    assert {tuple(module.split(".")[1:3]) for module in users} == {("_cli", "exporting")}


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
