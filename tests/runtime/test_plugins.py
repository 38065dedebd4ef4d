import re

import pytest

import torchless
from tests.programs import FIXTURES, ROOT, assert_same, assert_stored_answers, stored_calls

PROGRAM = FIXTURES / "torchscript/blending.pt2"
(EXAMPLE,) = re.findall(r"(?s)```python\n(import torchless.*?)```", (ROOT / "docs/custom-operators.md").read_text())


def plugin(folder, source=EXAMPLE, name="blending.py"):
    (folder / name).write_text(source)
    return folder / name


def with_body(folder, body):
    head = 'import torchless\n@torchless.operator("blending::blend")\ndef blend(a, b, share=0.25):\n    '
    return plugin(folder, head + body, "other.py")


@pytest.mark.parametrize("suffix", [".pt2", ".pt"])
def test_the_manuals_example_gives_pytorchs_answers(suffix, tmp_path):
    assert_stored_answers(PROGRAM.with_suffix(suffix), plugins=[plugin(tmp_path)])


@pytest.mark.parametrize("suffix", [".pt2", ".pt"])
def test_operators_reach_the_compilers_process_and_no_other_load(suffix, tmp_path, monkeypatch):
    name = f"blending_{suffix[1:]}"
    plugin(tmp_path, name=f"{name}.py")
    monkeypatch.syspath_prepend(tmp_path)
    with torchless.Compiler() as compiler:
        assert_stored_answers(PROGRAM.with_suffix(suffix), plugins=[name], compiler=compiler)
        with pytest.raises(torchless.LoadError, match=r"blending\W+blend.*torchless\.operator.*--plugin"):
            torchless.load(PROGRAM.with_suffix(suffix), compiler=compiler)


def test_another_definition_is_not_served_from_the_cache(tmp_path):
    assert_stored_answers(PROGRAM, plugins=[plugin(tmp_path)])
    module = torchless.load(PROGRAM, plugins=[with_body(tmp_path, "return b * 1, (a > b).sum(-1)")])
    (a, b), (_, count) = stored_calls(PROGRAM)[0]
    assert_same(module.forward(a, b), [b + 1, count])


def test_a_module_with_a_custom_operator_can_be_stepped_and_inspected(tmp_path):
    plugins = [plugin(tmp_path)]
    assert torchless.inspect(PROGRAM, plugins=plugins)["runnable"]
    inputs, outputs = stored_calls(PROGRAM)[0]
    method = torchless.load(PROGRAM, plugins=plugins).method()
    method.set_inputs(inputs)
    for _ in range(method.method_meta().num_instructions()):
        method.step()
    assert_same(method.get_outputs(), outputs)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r"ZeroDivisionError.*line 4 of .*other\.py"),
        ("return a.add_(b)", "works in place"),
        ("return a if a.sum() else b", "has no value"),
        ("return a.nonsense()", "no operator aten.nonsense"),
        ("return a.reshape(2, 3)", "sizes go in one list"),
        ("return a.sum(), a", "where the file records"),
        ("pass", "returns nothing"),
    ],
)
def test_a_faulty_operator_refuses_the_load_with_the_reason(body, message, tmp_path):
    with pytest.raises(torchless.LoadError, match=message):
        torchless.load(PROGRAM, plugins=[with_body(tmp_path, body)])
